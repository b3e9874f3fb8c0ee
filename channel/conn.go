package channel

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/session"
	"github.com/verbena-rdma/verbena/internal/transport/bond"
)

// A Conn carries messages both ways, each whole, once and in order. An idle one has no goroutine.
type Conn struct {
	// The handshake sets these, and they do not change after it.
	ep      *Endpoint
	session *session.Session
	id      identity
	bond    *bond.Bond // nil unless the connection is on NICs, and the peer knows of rails

	established atomic.Bool // its failure is worth reporting
	unattended  atomic.Bool // its Close has returned before its end
}

// An identity is what the handshake has settled about a connection.
type identity struct {
	local, remote net.Addr
	choice        Choice
	tls           *tls.ConnectionState
}

// choiceWith keeps the caller from changing our reasons.
func (id *identity) choiceWith(rails []Rail) Choice {
	choice := id.choice
	choice.Rails, choice.PassedOver = rails, slices.Clone(choice.PassedOver)
	return choice
}

// Transport is what carries the connection.
func (c *Conn) Transport() Transport { return c.id.choice.Transport }

// Choice says what carries the connection, why each better transport was passed over, and how its rails are now.
func (c *Conn) Choice() Choice { return c.id.choiceWith(c.rails()) }

// LocalAddr is the local address of the socket that the handshake ran on.
func (c *Conn) LocalAddr() net.Addr { return c.id.local }

// RemoteAddr is the peer's address on that socket.
func (c *Conn) RemoteAddr() net.Addr { return c.id.remote }

// TLS describes the handshake's TLS session, with the peer's certificates. It is nil without TLS.
func (c *Conn) TLS() *tls.ConnectionState { return c.id.tls }

// Alloc returns a buffer of n bytes, from 0 to MaxMessageSize, which the caller sends or releases.
// It holds whatever this process left there. One of 4 KiB or more is aligned to 4 KiB. Alloc does
// not wait: when no more memory can be pinned, it returns memory that will be copied.
func (c *Conn) Alloc(ctx context.Context, n int) (buffer.Buffer, error) {
	if err := ctx.Err(); err != nil {
		return buffer.Buffer{}, err
	}
	b, err := c.session.Buffers.Alloc(n)
	return buffer.Buffer(b), c.opError("alloc", err)
}
