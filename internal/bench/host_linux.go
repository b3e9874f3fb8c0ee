package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unsafe"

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

// heldMemory counts every page of a shared mapping that exists. The peer may have allocated it, without
// its ever becoming resident in this process.
func heldMemory() (int64, error) {
	smaps, err := os.ReadFile("/proc/self/smaps")
	var held, start, end int64
	for line := range strings.Lines(string(smaps)) {
		key, value, _ := strings.Cut(line, ":")
		switch {
		case key == "Anonymous":
			kib, _ := strconv.ParseInt(strings.Trim(value, " kB\n"), 10, 64) // the kernel's own format
			held += kib << 10
		case key == "VmFlags" && strings.Contains(value, " ms"): // may share
			held += existingBytes(start, end)
		case strings.Contains(key, "-"):
			_, _ = fmt.Sscanf(key, "%x-%x", &start, &end) // likewise
		}
	}
	return held, err
}

// existingBytes is zero for a range that has been unmapped meanwhile.
func existingBytes(start, end int64) (n int64) {
	pageSize := int64(os.Getpagesize())
	pages := make([]byte, (end-start)/pageSize)
	_, _, _ = unix.Syscall(unix.SYS_MINCORE, uintptr(start), uintptr(end-start), uintptr(unsafe.Pointer(unsafe.SliceData(pages))))
	for _, page := range pages {
		n += int64(page&1) * pageSize
	}
	return n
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
