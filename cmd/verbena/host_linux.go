package main

import (
	"os"

	"golang.org/x/sys/unix"
)

func hasTermios(file *os.File) bool {
	_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
	return err == nil
}

// memlockLimit gives the bytes that this process may lock, if there is a limit.
func memlockLimit() (limit uint64, limited bool) {
	var rlimit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &rlimit); err != nil || rlimit.Cur == unix.RLIM_INFINITY {
		return 0, false
	}
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return rlimit.Cur, err != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0
}
