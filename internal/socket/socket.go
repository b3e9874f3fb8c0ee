// Package socket takes the descriptor out of a net.Conn whose handshake is over, so that an idle
// connection costs one descriptor and no goroutine.
package socket

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// bridgeLinger bounds the time that a closed bridge spends on its last bytes.
const bridgeLinger = time.Second

// A Socket is a connected, non-blocking stream socket that Go's netpoller does not know.
type Socket struct {
	fd     int
	remote net.Conn // the far side of a bridge, if there is one
	copies sync.WaitGroup
}

// Detach takes over conn, which has no deadline, even if it fails. A conn that is more than a socket, such as a TLS one,
// is bridged to a socket pair by two goroutines.
func Detach(conn net.Conn) (*Socket, error) {
	// A type that embeds one of these may buffer or change the bytes, so no interface will do.
	switch conn := conn.(type) {
	case *net.TCPConn:
		return detach(conn)
	case *net.UnixConn:
		return detach(conn)
	}
	fd, local, err := pair()
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	s := &Socket{fd: fd, remote: conn}
	var inbound sync.WaitGroup
	inbound.Go(func() {
		relay(local, conn)
		_ = local.CloseWrite() // the owner learns of any failure as an end of stream
	})
	s.copies.Go(func() {
		relay(conn, local)
		_, _ = conn.Close(), local.Close()
		inbound.Wait()
	})
	return s, nil
}

// relay hides the ReadFrom and WriteTo that a wrapper may have inherited, which would bypass it.
func relay(dst io.Writer, src io.Reader) {
	_, _ = io.Copy(struct{ io.Writer }{dst}, struct{ io.Reader }{src})
}

// FD is the descriptor, which stays the Socket's.
func (s *Socket) FD() int { return s.fd }

// TakeFD gives the descriptor to the caller, who closes it before closing the Socket.
func (s *Socket) TakeFD() int {
	fd := s.fd
	s.fd = -1
	return fd
}

// Close closes the descriptor, and waits for a bridge to end.
func (s *Socket) Close() error {
	var err error
	if s.fd >= 0 {
		err = closeFD(s.TakeFD())
	}
	if s.remote != nil {
		abort := time.AfterFunc(bridgeLinger, func() { _ = s.remote.Close() })
		s.copies.Wait()
		abort.Stop()
	}
	return err
}
