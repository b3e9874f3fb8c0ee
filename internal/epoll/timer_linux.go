package epoll

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Timer is a non-blocking timerfd. Unlike Go's timers, it is exact well below a millisecond in a
// process that is idle.
type Timer int

// NewTimer creates a timer that is not set.
func NewTimer() (Timer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	return Timer(fd), os.NewSyscallError("timerfd_create", err)
}

// Set makes the timer readable after a positive time, and not before. It cannot fail for an open timer.
func (t Timer) Set(after time.Duration) {
	_ = unix.TimerfdSettime(int(t), 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(after))}, nil)
}

// Expired reports whether the timer is readable, and clears it.
func (t Timer) Expired() bool {
	var count uint64
	_, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(t), uintptr(unsafe.Pointer(&count)), 8)
	return errno == 0
}

// Close closes the descriptor.
func (t Timer) Close() error { return os.NewSyscallError("close", unix.Close(int(t))) }
