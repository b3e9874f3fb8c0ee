package tcp

import (
	"io"
	"net"
	"sync/atomic"
	"time"
)

// A Socket is a *net.TCPConn or a *net.UnixConn.
type Socket interface {
	net.Conn
	CloseRead() error
	CloseWrite() error
}

// A Stream is a socket that counts its traffic, and finds a peer that has gone silent.
type Stream struct {
	Socket
	sent, received counter
	watchdog       watchdog
}

// A counter counts the calls that moved bytes one way.
type counter struct{ calls, bytes atomic.Uint64 }

func (c *counter) add(n int64) {
	if n > 0 {
		c.calls.Add(1)
		c.bytes.Add(uint64(n))
	}
}

// Counts gives the writes and the reads that have moved bytes, and those bytes.
func (s *Stream) Counts() (writes, reads, sent, received uint64) {
	return s.sent.calls.Load(), s.received.calls.Load(), s.sent.bytes.Load(), s.received.bytes.Load()
}

func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.Socket.Read(p)
	s.received.add(int64(n))
	return n, err
}

func (s *Stream) Write(p []byte) (int, error) {
	n, err := s.Socket.Write(p)
	s.sent.add(int64(n))
	return n, err
}

// Copy is io.Copy, where either side may be a Stream. Package net then sees the sockets themselves, and
// can use sendfile or splice.
func Copy(dst io.Writer, src io.Reader) (n int64, err error) {
	if s, ok := dst.(*Stream); ok {
		dst = s.Socket
		defer func() { s.sent.add(n) }()
	}
	if s, ok := src.(*Stream); ok {
		src = s.Socket
		defer func() { s.received.add(n) }()
	}
	return io.Copy(dst, src)
}

// Reset closes the socket so that the peer gets an error. A Unix socket can only be closed.
func (s *Stream) Reset() error {
	if socket, ok := s.Socket.(*net.TCPConn); ok {
		_ = socket.SetLinger(0) // only a closed socket refuses, which Close reports
	}
	return s.Close()
}

// Tick is the janitor's visit, which comes several times within timeout. It has the kernel end a TCP
// connection whose peer has been silent for that long.
func (s *Stream) Tick(timeout time.Duration) {
	if socket, ok := s.Socket.(*net.TCPConn); ok {
		s.watchdog.tick(socket, timeout)
	}
}
