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
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxQueuedSteps bounds how long a server can keep a client waiting for its turn.
const maxQueuedSteps = int(5 * time.Minute / queueInterval)

// firstRead has room for a greeting and most hellos.
const firstRead = 1 << 10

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

	socket   net.Conn
	conn     net.Conn     // socket, or TLS over it
	unsent   []byte       // waits for the next write
	unread   []byte       // came in the same read as the greeting
	version  wire.Version // set once the greetings agree
	permits  []*permit    // those that a server loses if its client stalls
	turnAway *atomic.Bool // if it is set and true, nothing more is written
	broken   error        // why no more steps can be exchanged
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
	if len(c.unread) > 0 {
		return wire.Violation("it spoke out of turn in the handshake")
	}
	if !c.stopClosing() {
		return context.Cause(c.ctx)
	}
	_ = c.socket.SetDeadline(time.Time{}) // one that refuses has none, or is closed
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
	if c.socket.SetDeadline(time.Now().Add(limit)) != nil { // a caller's own connection may have no deadlines
		defer time.AfterFunc(limit, func() { c.cancel(stalledFor(limit)) }).Stop()
	}
	err := transfer()
	switch {
	case err == nil:
		return nil
	case c.ctx.Err() != nil:
		return context.Cause(c.ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return stalledFor(limit)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w: %w", ErrHungUp, syscall.ECONNRESET)
	case errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return fmt.Errorf("%w: %w", ErrHungUp, err)
	}
	return err
}

func stalledFor(limit time.Duration) error {
	return wire.Timeout(fmt.Sprintf("the peer stalled for %v in the handshake", limit), os.ErrDeadlineExceeded)
}

// describeSocket gives what the peer's would, if the two are joined by TCP with nothing between.
func (c *conversation) describeSocket() string {
	ours, _ := c.socket.LocalAddr().(*net.TCPAddr)
	theirs, _ := c.socket.RemoteAddr().(*net.TCPAddr)
	if ours == nil || theirs == nil {
		return fmt.Sprint("unknown to ", c.role)
	}
	if c.role == server {
		ours, theirs = theirs, ours
	}
	return fmt.Sprint(ours.IP, ours.Port, theirs.IP, theirs.Port)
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

func (c *conversation) queueGreeting(magic string) { c.unsent = c.greeting().Append(c.unsent, magic) }

// readGreeting gives up at the first byte that no greeting has. If it fails, unread has all that it read.
// Without TLS it takes the hello too, if that has come: the peer says nothing more before our answer.
func (c *conversation) readGreeting(magic string, limit time.Duration) (wire.Greeting, error) {
	if c.unread = make([]byte, 0, firstRead); c.config.TLS != nil {
		c.unread = c.unread[:0:wire.GreetingSize]
	}
	err := c.awaitPeer(limit, func() error {
		for len(c.unread) < wire.GreetingSize && wire.MayBeGreeting(c.unread, magic) {
			n, err := c.socket.Read(c.unread[len(c.unread):cap(c.unread)])
			c.unread = c.unread[:len(c.unread)+n]
			if err != nil && len(c.unread) < wire.GreetingSize {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return wire.Greeting{}, err
	}
	g, err := wire.ParseGreeting(c.unread[:min(len(c.unread), wire.GreetingSize)], magic)
	if err == nil {
		c.unread = c.unread[wire.GreetingSize:]
	}
	return g, err
}

// Read gives the bytes of the steps.
func (c *conversation) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.conn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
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

// queue has a step leave with the next write.
func (c *conversation) queue(step wire.Step) error {
	data, err := step.Marshal()
	c.unsent = append(c.unsent, data...)
	return err
}

func (c *conversation) flush() error {
	if len(c.unsent) == 0 {
		return nil
	}
	if c.turnAway != nil && c.turnAway.Load() {
		return ErrTurnedAway
	}
	data := c.unsent
	c.unsent = data[:0]
	return c.awaitPeer(c.config.Timeout, func() error {
		_, err := c.conn.Write(data)
		return err
	})
}

func (c *conversation) write(step wire.Step) error { return cmp.Or(c.queue(step), c.flush()) }

// read returns the peer's next step. A client skips those that only ask it to wait.
func (c *conversation) read() (step wire.Step, err error) {
	for range maxQueuedSteps {
		err = c.awaitPeer(c.config.Timeout, func() (err error) {
			step, err = wire.ReadStep(c, c.version)
			return err
		})
		if err != nil || !step.Queued || c.role == server {
			return step, err
		}
	}
	return step, wire.Timeout("the server never got round to the handshake", os.ErrDeadlineExceeded)
}
