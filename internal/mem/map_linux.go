package mem

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

func mapAnonymous(size int) ([]byte, error) {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err == nil && size >= hugePage {
		_ = unix.Madvise(data, unix.MADV_HUGEPAGE) // only a hint, which saves page faults
	}
	return data, err
}

func unmap(data []byte) error { return unix.Munmap(data) }

// inUserNamespace reports whether this process's capabilities are only those of a container.
func inUserNamespace() bool {
	mapping, err := os.ReadFile("/proc/self/uid_map")
	return err == nil && strings.Join(strings.Fields(string(mapping)), " ") != "0 0 4294967295"
}

// MemlockLimit is how many bytes this process may pin. It is not ok if there is no limit.
func MemlockLimit() (limit uint64, ok bool) {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && !inUserNamespace() {
		return 0, false
	}
	var rlimit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &rlimit) != nil {
		return 0, false
	}
	return rlimit.Cur, rlimit.Cur != unix.RLIM_INFINITY
}
