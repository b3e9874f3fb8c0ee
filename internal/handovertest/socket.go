//go:build linux

package handovertest

import (
	"errors"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A Socket listens on loopback until its test ends, whichever servers come and go.
type Socket struct {
	Address string
	// Not from TCPListener.File. net.FileListener puts such a file's socket in blocking mode for a moment, and a
	// server that calls Accept just then cannot be closed until another client arrives.
	file *os.File
}

// Listen returns a Socket that no server has yet.
func Listen(t testing.TB) Socket {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IP{127, 0, 0, 1}})
	require.NoError(t, err)
	defer ln.Close()
	raw, err := ln.SyscallConn()
	require.NoError(t, err)
	var duplicate int
	var dupErr error
	err = raw.Control(func(fd uintptr) { duplicate, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	require.NoError(t, errors.Join(err, dupErr))
	s := Socket{Address: ln.Addr().String(), file: os.NewFile(uintptr(duplicate), "listener")}
	t.Cleanup(func() { require.NoError(t, s.file.Close()) })
	return s
}

// Inherit returns a listener for one more server.
func (s Socket) Inherit(t testing.TB) net.Listener {
	ln, err := net.FileListener(s.file)
	require.NoError(t, err)
	return ln
}
