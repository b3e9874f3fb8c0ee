package socket

import (
	"io"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// None of the calls in this file blocks, so the scheduler is not told of them. They return EAGAIN in place
// of waiting.
const noWait = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL

// Send writes p to a socket.
func Send(fd int, p []byte) (int, syscall.Errno) { return transfer(unix.SYS_SENDTO, fd, p) }

// Receive reads from a socket into p.
func Receive(fd int, p []byte) (int, syscall.Errno) { return transfer(unix.SYS_RECVFROM, fd, p) }

func transfer(call uintptr, fd int, p []byte) (int, syscall.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), noWait, 0, 0)
	return int(n), errno
}

// Vectors is scratch space for calls that move one or more ranges of bytes.
type Vectors []unix.Iovec

// Send writes parts to a socket.
func (v *Vectors) Send(fd int, parts [][]byte) (int, syscall.Errno) {
	if len(parts) == 1 { // the calls that take no vector are cheaper
		return Send(fd, parts[0])
	}
	return v.transfer(unix.SYS_SENDMSG, fd, parts)
}

// Receive reads from a socket into parts.
func (v *Vectors) Receive(fd int, parts [][]byte) (int, syscall.Errno) {
	if len(parts) == 1 {
		return Receive(fd, parts[0])
	}
	return v.transfer(unix.SYS_RECVMSG, fd, parts)
}

func (v *Vectors) transfer(call uintptr, fd int, parts [][]byte) (int, syscall.Errno) {
	*v = slices.Grow((*v)[:0], len(parts))[:len(parts)]
	for i, part := range parts {
		(*v)[i].Base = unsafe.SliceData(part)
		(*v)[i].SetLen(len(part))
	}
	message := unix.Msghdr{Iov: &(*v)[0]}
	message.SetIovlen(len(parts))
	n, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&message)), noWait)
	return int(n), errno
}

// Peek copies the next bytes of a Unix socket into p, leaves them there, and reports whether descriptors
// come with them.
func Peek(fd int, p []byte) (n int, hasFiles bool, errno syscall.Errno) {
	vector := unix.Iovec{Base: unsafe.SliceData(p)}
	vector.SetLen(len(p))
	message := unix.Msghdr{Iov: &vector, Iovlen: 1}
	count, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&message)), noWait|unix.MSG_PEEK)
	return int(count), message.Flags&unix.MSG_CTRUNC != 0, errno
}

// sendByte takes a socket that is full for a success.
func sendByte(fd int) error {
	if _, errno := Send(fd, []byte{0}); errno != 0 && errno != unix.EAGAIN {
		return errno
	}
	return nil
}

// discardBytes reads some of what has arrived.
func discardBytes(fd int) (int, error) {
	switch n, errno := Receive(fd, make([]byte, 256)); {
	case errno == unix.EAGAIN:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	default:
		return n, nil
	}
}
