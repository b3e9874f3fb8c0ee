package handshake

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxQueuedSteps bounds how long a server can keep a client waiting for its turn.
const maxQueuedSteps = int(5 * time.Minute / queueInterval)

// A role is the side of the handshake that this process plays.
type role uint8

const (
	client role = iota
	server
)

// A conversation does the I/O of one handshake. It owns the socket until handOver, and closes the
// socket when its context ends.
type conversation struct {
	role   role
	config *Config

	ctx         context.Context
	cancel      context.CancelCauseFunc
	stopClosing func() bool // detaches the socket from ctx, and reports whether that was in time

	socket  net.Conn
	conn    net.Conn     // socket, or TLS over it
	version wire.Version // set once the greetings agree
	permits []*permit    // those that a server loses if its client stalls
	broken  error        // why no more steps can be exchanged
}

func newConversation(ctx context.Context, socket net.Conn, side role, config *Config) *conversation {
	c := &conversation{role: side, config: config, socket: socket, conn: socket}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	c.stopClosing = context.AfterFunc(c.ctx, func() { _ = socket.Close() })
	return c
}

// close closes the socket, unless it was handed over.
func (c *conversation) close() {
	if c.stopClosing() {
		_ = c.socket.Close() // the handshake has already failed
	}
	c.cancel(net.ErrClosed)
}

// handOver makes the socket the caller's, unless the context has ended.
func (c *conversation) handOver() error {
	if !c.stopClosing() {
		return context.Cause(c.ctx)
	}
	_ = c.socket.SetDeadline(time.Time{}) // only a closed socket refuses, which its next user finds out
	return nil
}

// awaitPeer runs I/O that only the peer can hold up, within a time limit.
func (c *conversation) awaitPeer(limit time.Duration, transfer func() error) error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx) // the socket is closed by another goroutine, which may not have run yet
	}
	for _, p := range c.permits {
		p.setAwaitingPeer(true)
		defer p.setAwaitingPeer(false)
	}
	err := c.socket.SetDeadline(time.Now().Add(limit))
	if err == nil {
		err = transfer()
	}
	switch {
	case err == nil:
		return nil
	case c.ctx.Err() != nil:
		return context.Cause(c.ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return wire.Timeout(fmt.Sprintf("the peer stalled for %v in the handshake", limit), os.ErrDeadlineExceeded)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("the peer hung up in the handshake: %w", syscall.ECONNRESET)
	}
	return err
}

// greeting is this side's own.
func (c *conversation) greeting() wire.Greeting {
	g := wire.Greeting{MinVersion: wire.MinVersion, MaxVersion: cmp.Or(c.config.MaxVersion, wire.MaxVersion)}
	if c.config.Stream {
		g.Mode |= wire.ModeStream
	}
	if c.config.TLS != nil {
		g.Mode |= wire.ModeTLS
	}
	return g
}

func (c *conversation) writeGreeting(magic string) error {
	return c.awaitPeer(c.config.Timeout, func() error {
		_, err := c.socket.Write(c.greeting().Append(nil, magic))
		return err
	})
}

// readGreeting gives up at the first byte that no greeting has. It also returns the bytes it read.
func (c *conversation) readGreeting(magic string, limit time.Duration) (wire.Greeting, []byte, error) {
	data := make([]byte, 0, wire.GreetingSize)
	err := c.awaitPeer(limit, func() error {
		for len(data) < cap(data) && wire.MayBeGreeting(data, magic) {
			n, err := c.socket.Read(data[len(data):cap(data)])
			data = data[:len(data)+n]
			if err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return wire.Greeting{}, data, err
	}
	g, err := wire.ParseGreeting(data, magic)
	return g, data, err
}

// begin settles the version from the two greetings, and runs the TLS handshake if there is one.
func (c *conversation) begin(fromClient, fromServer wire.Greeting) (err error) {
	c.version, err = wire.Agree(fromClient, fromServer)
	if err != nil || c.config.TLS == nil {
		return err
	}
	secure := tls.Server
	if c.role == client {
		secure = tls.Client
	}
	conn := secure(c.socket, c.config.TLS)
	c.conn = conn
	return c.awaitPeer(c.config.Timeout, conn.Handshake)
}

func (c *conversation) write(step wire.Step) error {
	data, err := step.Marshal()
	if err != nil {
		return err
	}
	return c.awaitPeer(c.config.Timeout, func() error {
		_, err := c.conn.Write(data)
		return err
	})
}

// read returns the peer's next step. A client skips those that only ask it to wait.
func (c *conversation) read() (step wire.Step, err error) {
	for range maxQueuedSteps {
		err = c.awaitPeer(c.config.Timeout, func() (err error) {
			step, err = wire.ReadStep(c.conn, c.version)
			return err
		})
		if err != nil || !step.Queued || c.role == server {
			return step, err
		}
	}
	return step, wire.Timeout("the server never got round to the handshake", os.ErrDeadlineExceeded)
}

// exchange sends ours, or failure if that is not nil, and returns the peer's step. It fails if
// either side did. If the steps could not be exchanged, it also sets c.broken.
func (c *conversation) exchange(ours wire.Step, failure error) (wire.Step, error) {
	if failure != nil {
		ours = wire.Step{Failure: wire.Reason(failure.Error())}
	}
	theirs, err := c.roundTrip(ours)
	switch {
	case err != nil && failure != nil:
		c.broken = fmt.Errorf("%w; then %w", failure, err)
		return theirs, c.broken
	case err != nil:
		c.broken = err
		return theirs, c.broken
	case failure == nil && theirs.Failure != "":
		return theirs, peerSays(theirs.Failure)
	case theirs.Failure != "" && theirs.Failure != ours.Failure:
		return theirs, fmt.Errorf("%w; %w", failure, peerSays(theirs.Failure))
	}
	return theirs, failure
}

func (c *conversation) roundTrip(ours wire.Step) (wire.Step, error) {
	if c.role == client {
		if err := c.write(ours); err != nil {
			return wire.Step{}, err
		}
		return c.read()
	}
	theirs, err := c.read()
	if err != nil {
		return wire.Step{}, err
	}
	return theirs, c.write(ours)
}
