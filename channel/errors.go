package channel

import (
	"context"
	"io"
	"net"

	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	// ErrNotVerbena means that the peer speaks another protocol.
	ErrNotVerbena = wire.ErrNotVerbena
	// ErrMismatch means that the two ends cannot be joined as they are set up: only one has TLS, only one wants
	// a stream, or they share no version of the protocol.
	ErrMismatch = wire.ErrMismatch
	// ErrNoTransport means that the peer answered, but no transport that is allowed works. The error also
	// matches the reason against each.
	ErrNoTransport = handshake.ErrNoTransport
	// ErrTooManyConns means that this endpoint, or the peer's, is at its Config.MaxConns.
	ErrTooManyConns = handshake.ErrTooManyConns
	// ErrTooManyGrants means that this side of the connection has MaxGrants open.
	ErrTooManyGrants = proto.ErrTooManyGrants
	// ErrPeerOutOfMemory means that the peer could not allocate a long message. Only that message fails.
	ErrPeerOutOfMemory = proto.ErrPeerOutOfMemory
	// ErrProtocol means that the peer broke the protocol, which ends its connection.
	ErrProtocol = wire.ErrProtocol
	// ErrTooLarge means that a message or its header is over a limit, which the error states.
	// Only that message fails.
	ErrTooLarge = proto.ErrTooLarge
	// ErrRevoked means that the peer has revoked a grant.
	ErrRevoked = proto.ErrRevoked
	// ErrOutcomeUnknown means that an atomic operation was in flight on a rail that failed. It has taken effect
	// once or not at all, and the connection goes on.
	ErrOutcomeUnknown = transport.ErrOutcomeUnknown
)

// opError puts an error in the form that the package documents.
func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return c.wrapError(op, err)
}

func (c *Conn) wrapError(op string, err error) error {
	//nolint:errorlint // only the bare values pass through
	if err == io.EOF || err == context.Canceled || err == context.DeadlineExceeded {
		return err
	}
	return &net.OpError{Op: op, Net: string(c.id.choice.Transport), Source: c.id.local, Addr: c.id.remote, Err: err}
}
