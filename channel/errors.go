package channel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	// ErrNotVerbena means that the peer speaks another protocol.
	ErrNotVerbena = wire.ErrNotVerbena
	// ErrProtocol means that the peer broke the protocol, which ends its connection.
	ErrProtocol = wire.ErrProtocol
	// ErrTooLarge means that a message or its header is over a limit, which the error states.
	// Only that message fails.
	ErrTooLarge = errors.New("message too large")
	// ErrRevoked means that the peer has revoked a grant.
	ErrRevoked = errors.New("the grant was revoked")
)

var (
	errWriteClosed = fmt.Errorf("sending was ended by CloseWrite: %w", syscall.EPIPE)
	errPeerClosed  = fmt.Errorf("the peer has closed the connection: %w", syscall.EPIPE)
	errPeerLost    = fmt.Errorf("the peer vanished without closing the connection: %w", syscall.ECONNRESET)
)

// A timeoutError says what did not happen in time. It is a net.Error by itself, since net.OpError
// and net/http look no deeper.
type timeoutError struct {
	text    string
	matches error
}

func (e *timeoutError) Error() string   { return e.text }
func (e *timeoutError) Unwrap() error   { return e.matches }
func (e *timeoutError) Timeout() bool   { return true }
func (e *timeoutError) Temporary() bool { return false }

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
	return &net.OpError{Op: op, Net: string(c.choice.Transport), Source: c.local, Addr: c.remote, Err: err}
}
