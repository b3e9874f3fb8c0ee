package channel

import (
	"context"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/session"
)

// Rights say what a peer may do with granted memory.
type Rights uint8

// The rights, which may be combined.
const (
	AllowRead   = Rights(proto.AllowRead)
	AllowWrite  = Rights(proto.AllowWrite)
	AllowAtomic = Rights(proto.AllowAtomic)
)

// MaxGrants is how many grants each side of a connection may have open.
const MaxGrants = proto.MaxGrants

// TokenSize is the length of a grant's token.
const TokenSize = proto.TokenSize

// A Grant opens memory to the peer of one connection, until it is revoked or the connection ends.
type Grant struct {
	conn  *Conn
	grant *session.Grant
}

// Grant lets the peer reach the bytes of b, however many, and none beside them. The grant keeps the memory
// from being reused, and b stays the caller's. Pass the grant's Token to the peer in a message.
//
// Beyond MaxGrants the error matches ErrTooManyGrants. If the memory has to be pinned and cannot be, the error
// is a *device.MemlockError. A peer of the first release can be granted only writable memory, up to 2 GiB, on
// a device with memory windows; otherwise the error matches errors.ErrUnsupported.
func (c *Conn) Grant(ctx context.Context, b buffer.Buffer, rights Rights) (*Grant, error) {
	view := mem.Buffer(b).Share("Grant")
	defer view.Block.Unref()
	g, err := c.session.Remote.Grant(ctx, view, proto.Rights(rights))
	if err != nil {
		return nil, c.opError("grant", err)
	}
	return &Grant{c, g}, nil
}

// SendGrant is Grant, and then sends the token as a message of its own, for the peer's RecvGrant. If that
// fails, it revokes the grant. A peer that does not answer within 100 ms is left to the background, and b's
// memory stays in use for up to Config.Linger.
func (c *Conn) SendGrant(ctx context.Context, b buffer.Buffer, rights Rights) (*Grant, error) {
	g, err := c.Grant(ctx, b, rights)
	if err != nil {
		return nil, err
	}
	if err := c.SendBytes(ctx, g.Token()); err != nil {
		revoked := make(chan error, 1)
		go func() { revoked <- g.Revoke() }()
		select {
		case <-revoked: // it can only fail by ending the connection, which later calls report
		case <-time.After(impatientWait):
		}
		return nil, err
	}
	return g, nil
}

// Token names the grant to the peer, which passes it to OpenGrant. It has TokenSize bytes, and is
// of no use on any other connection.
func (g *Grant) Token() []byte { return g.grant.Token() }

// Revoke ends the grant. Whatever it returns, the peer cannot reach the memory afterwards.
// Operations that the peer had posted finish first. Its later ones, and the rest of its block lists, fail
// with ErrRevoked. A peer that does not answer within Config.Linger is cut off, which is the only error. It
// is safe to call twice, and after the connection has ended.
func (g *Grant) Revoke() error { return g.RevokeContext(context.Background()) }

// RevokeContext is Revoke, but also cuts the peer off if ctx ends before its answer.
func (g *Grant) RevokeContext(ctx context.Context) error {
	return g.conn.opError("revoke", g.grant.Revoke(ctx))
}

// A Remote is a range of memory that the peer has granted. It is a small value with nothing to
// release.
type Remote struct{ part session.Range }

// OpenGrant returns the range that the peer's token names. If the token came by another route than
// this connection, it may have to wait for the grant itself to arrive.
func (c *Conn) OpenGrant(ctx context.Context, token []byte) (Remote, error) {
	whole, err := c.session.Remote.Open(ctx, token)
	return Remote{whole}, c.opError("open grant", err)
}

// RecvGrant receives the next message, and opens the grant whose token it is.
func (c *Conn) RecvGrant(ctx context.Context) (Remote, error) {
	token, err := c.Recv(ctx)
	if err != nil {
		return Remote{}, err
	}
	defer token.Release()
	return c.OpenGrant(ctx, token.Bytes())
}

// Err says why the range cannot be used, as after a Slice that was out of bounds, or is nil.
func (r Remote) Err() error {
	switch {
	case r.part.Owner == nil:
		return errors.New("the Remote is not from OpenGrant")
	case r.part.Size < 0:
		return errors.New("the range lies outside its grant")
	}
	return nil
}

// Len is the size of the range in bytes, or -1 if it lies outside its grant.
func (r Remote) Len() int { return r.part.Size }

// Slice returns the part of the range from one offset up to another. Unlike a Buffer's, the result needs
// no release. It does not panic: an operation on a part that lies outside the grant fails, and the connection
// stays usable.
func (r Remote) Slice(from, to int) Remote {
	if from < 0 || from > to || to > r.part.Size {
		r.part.Size = -1
		return r
	}
	r.part.Offset, r.part.Size = r.part.Offset+from, to-from
	return r
}
