package handshake

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// plainClientWait is how long a server with Config.PlainTCP waits for a greeting.
const plainClientWait = 250 * time.Millisecond

// A Server runs the server's side of the handshakes of one listener. Its first three fields must be set,
// and must not change after the first Admit.
//
// If a client stalls while others wait, its handshake first loses its permit from Running and goes
// on without it. Only later does it lose its permit from Sockets, which cuts the client off.
type Server struct {
	Config Config
	// Sockets bounds the sockets between Admit and Incoming.Close.
	Sockets *Limiter
	// Running bounds the handshakes that are past the client's hello, and so use devices. Servers
	// may share one.
	Running *Limiter
	// AcceptsPlain, unless it is nil, says whether to let in a client whose first bytes are not a greeting.
	AcceptsPlain func() bool

	stopping atomic.Bool
}

// TurnAway has the server hang up, from now on, wherever it would answer a client that then dials again. Such a
// client is waiting for that answer, so its dial cannot have succeeded.
func (s *Server) TurnAway() { s.stopping.Store(true) }

// An Incoming is an accepted socket that holds a permit from Server.Sockets.
type Incoming struct {
	conversation *conversation
	permit       *permit
	server       *Server
}

// Admit takes a socket, and waits until the server has room for it. It fails only if ctx ends,
// which also ends the handshake later on. The caller calls Run on the result, and then Close.
func (s *Server) Admit(ctx context.Context, socket net.Conn) (*Incoming, error) {
	c := newConversation(ctx, socket, server, &s.Config)
	p, err := s.Sockets.acquire(c.ctx, func() { c.cancel(errEvicted) }, nil)
	if err != nil {
		c.close()
		return nil, err
	}
	c.permits = append(c.permits, p)
	return &Incoming{conversation: c, permit: p, server: s}, nil
}

// Close makes room for another socket. It closes this one, unless Run has returned it.
func (in *Incoming) Close() {
	in.permit.release()
	in.conversation.close()
}

// Run runs the handshake. It calls reserve at most once, after the client's hello and before it
// uses the backend. An error from reserve refuses the client, which is told why.
func (in *Incoming) Run(backend Backend, reserve func() error) (*Result, error) {
	c := in.conversation
	mayBePlain := c.config.Stream && c.config.PlainTCP
	limit := c.config.Timeout
	if mayBePlain {
		limit = min(limit, plainClientWait)
	}
	greeting, err := c.readGreeting(wire.ClientMagic, limit)
	switch {
	case err == nil:
		return in.serve(greeting, backend, reserve)
	case mayBePlain && (len(c.unread) > 0 || errors.Is(err, os.ErrDeadlineExceeded)),
		!wire.MayBeGreeting(c.unread, wire.ClientMagic) && in.server.AcceptsPlain != nil && in.server.AcceptsPlain():
		seen := c.unread
		c.unread = nil
		if err := c.handOver(); err != nil {
			return nil, err
		}
		return &Result{Socket: replay(c.socket, seen), Plain: true}, nil
	case len(c.unread) == 0 && errors.Is(err, ErrHungUp):
		return nil, ErrSaidNothing
	}
	return nil, err
}

// serve runs the rest of the handshake, once the client's greeting has arrived.
func (in *Incoming) serve(greeting wire.Greeting, backend Backend, reserve func() error) (*Result, error) {
	c := in.conversation
	// If the hello has come too, the greeting waits for ours. It still leaves if we fail before that.
	defer c.flush()
	if c.queueGreeting(wire.ServerMagic); len(c.unread) == 0 {
		if err := c.flush(); err != nil {
			return nil, err
		}
	}
	if err := c.begin(greeting, c.greeting()); err != nil {
		return nil, err
	}
	first, err := c.read()
	if err != nil {
		return nil, err
	}
	if first.Hello == nil {
		return nil, errNoHello
	}

	if first.Hello.Socket != "" { // the releases that send it also dial again
		c.turnAway = &in.server.stopping
	}
	in.permit.grace = helloGrace
	running, err := in.server.Running.acquire(c.ctx, nil, func() error { return c.write(wire.Step{Queued: true}) })
	if err != nil {
		return nil, err
	}
	defer running.release()
	c.permits = append(c.permits, running)

	if err := reserve(); err != nil {
		return nil, errors.Join(err, c.write(wire.Step{Failure: err.Error(), Full: errors.Is(err, ErrTooManyConns)}))
	}
	n := newNegotiation(c, backend, first.Hello)
	if err := c.write(wire.Step{Hello: n.ours}); err != nil {
		return nil, err
	}
	return n.run(first.Hello)
}
