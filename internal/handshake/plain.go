package handshake

import (
	"errors"
	"net"
	"sync"
)

// replay returns a connection that yields seen, and then what conn does.
func replay(conn net.Conn, seen []byte) net.Conn {
	if len(seen) == 0 {
		return conn
	}
	return &replayConn{Conn: conn, seen: seen}
}

// A replayConn reads again what was read to tell what kind of client it is.
type replayConn struct {
	net.Conn
	mu   sync.Mutex
	seen []byte
}

func (c *replayConn) Read(p []byte) (int, error) {
	c.mu.Lock()
	n := copy(p, c.seen)
	c.seen = c.seen[n:]
	c.mu.Unlock()
	if n > 0 {
		return n, nil
	}
	return c.Conn.Read(p)
}

// CloseWrite is for net/http and proxies, which look for it.
func (c *replayConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
