package epoll

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Set is an epoll instance. Its methods, except Close, are safe from many goroutines.
type Set struct{ fd int }

// New creates an empty set.
func New() (*Set, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(fd))
	}
	return &Set{fd}, nil
}

// FD is readable while a member of the set is ready.
func (s *Set) FD() int { return s.fd }

// Add watches fd, which Poll will report by token.
func (s *Set) Add(fd int, events Events, token uint64) error {
	return s.control(unix.EPOLL_CTL_ADD, fd, events, token)
}

// Modify changes what is watched on fd.
func (s *Set) Modify(fd int, events Events, token uint64) error {
	return s.control(unix.EPOLL_CTL_MOD, fd, events, token)
}

// Remove stops watching fd. Call it before closing fd: a duplicate would keep it in the set.
func (s *Set) Remove(fd int) error { return s.control(unix.EPOLL_CTL_DEL, fd, 0, 0) }

func (s *Set) control(op, fd int, events Events, token uint64) error {
	event := unix.EpollEvent{Events: uint32(events), Fd: int32(token), Pad: int32(token >> 32)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(s.fd, op, fd, &event))
}

// Poll stores the members that are ready, and never blocks. Ready must not be empty.
func (s *Set) Poll(ready []Ready) (int, error) {
	var events [MaxReady]unix.EpollEvent
	// With no timeout the call neither blocks nor is interrupted, so the scheduler need not know.
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.fd),
		uintptr(unsafe.Pointer(&events)), uintptr(min(len(ready), MaxReady)), 0, 0, 0)
	if errno != 0 {
		return 0, os.NewSyscallError("epoll_pwait", errno)
	}
	for i, event := range events[:n] {
		ready[i] = Ready{uint64(uint32(event.Fd)) | uint64(uint32(event.Pad))<<32, Events(event.Events)}
	}
	return int(n), nil
}

// Close closes the set, and none of its members.
func (s *Set) Close() error { return os.NewSyscallError("close", unix.Close(s.fd)) }

// A Bell is a non-blocking eventfd.
type Bell int

// NewBell creates a silent bell.
func NewBell() (Bell, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return Bell(fd), os.NewSyscallError("eventfd", err)
}

// Ring makes the bell readable. The only failure, a full counter, leaves it readable too.
func (b Bell) Ring() {
	one := uint64(1)
	_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(b), uintptr(unsafe.Pointer(&one)), 8)
}

// Clear silences the bell.
func (b Bell) Clear() {
	var count uint64
	_, _, _ = unix.RawSyscall(unix.SYS_READ, uintptr(b), uintptr(unsafe.Pointer(&count)), 8)
}

// Close closes the descriptor.
func (b Bell) Close() error { return os.NewSyscallError("close", unix.Close(int(b))) }

// YieldThread lets the kernel run another thread on this core, if one is waiting for it.
func YieldThread() { _, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func duplicate(fd int) (int, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	return dup, os.NewSyscallError("fcntl", err)
}
