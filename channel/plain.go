package channel

import (
	"errors"
	"net"
	"sync"
	"time"
)

// takePlain gives up the socket to an ordinary TCP client, with the bytes that were read from it.
func (h *handshake) takePlain(seen []byte) (net.Conn, error) {
	if err := h.raw.SetDeadline(time.Time{}); err != nil {
		return nil, err
	}
	if err := h.take(); err != nil {
		return nil, err
	}
	if len(seen) == 0 {
		return h.raw, nil
	}
	return &replayConn{Conn: h.raw, seen: seen}, nil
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
