package bench

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func cpuTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // every kernel has this clock
	return time.Duration(now.Nano())
}

// nap sleeps for about d, in the kernel: Go's timers may round a sleep up to a millisecond.
func nap(d time.Duration) {
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, 1, 0, 0, 0) // of this thread; the default adds 50 µs
	length := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&length, nil) // a signal only shortens it
}

func residentAndFDs() (resident, fds int64, err error) {
	statm, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return 0, 0, err
	}
	var mapped int64
	if _, err := fmt.Sscan(string(statm), &mapped, &resident); err != nil {
		return 0, 0, fmt.Errorf("read /proc/self/statm: %w", err)
	}
	open, err := os.ReadDir("/proc/self/fd")
	return resident * int64(os.Getpagesize()), int64(len(open)), err
}

// heldMemory counts a shared mapping at its full size. Its pages may have been allocated, by
// fallocate or by the peer, without ever becoming resident in this process.
func heldMemory() (int64, error) {
	smaps, err := os.Open("/proc/self/smaps")
	if err != nil {
		return 0, err
	}
	defer smaps.Close()
	var held, size int64
	lines := bufio.NewScanner(smaps)
	for lines.Scan() {
		key, value, _ := strings.Cut(lines.Text(), ":")
		kib, _ := strconv.ParseInt(strings.Trim(value, " kB"), 10, 64) // not every line has a size
		switch {
		case key == "Size":
			size = kib
		case key == "Anonymous":
			held += kib
		case key == "VmFlags" && strings.Contains(value, " ms"): // may share
			held += size
		}
	}
	return held << 10, lines.Err()
}

func mapMemory(n int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", n, err)
	}
	touch(memory)
	return memory, nil
}

func unmapMemory(memory []byte) error { return unix.Munmap(memory) }
