package socket

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

func detach[C interface {
	syscall.Conn
	io.Closer
}](conn C) (*Socket, error) {
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var s Socket
	var dupErr error
	err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, os.NewSyscallError("fcntl", dupErr)); err != nil {
		return nil, err
	}
	return &s, nil
}

func pair() (int, *net.UnixConn, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, nil, os.NewSyscallError("socketpair", err)
	}
	file := os.NewFile(uintptr(fds[1]), "verbena bridge")
	defer file.Close()
	conn, err := net.FileConn(file)
	local, ok := conn.(*net.UnixConn)
	if !ok {
		return -1, nil, errors.Join(fmt.Errorf("wrap a socket pair: %w", err), closeFD(fds[0]))
	}
	return fds[0], local, nil
}

func closeFD(fd int) error { return os.NewSyscallError("close", unix.Close(fd)) }
