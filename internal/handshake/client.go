package handshake

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// plainServerWait is how long a client with Config.PlainTCP waits for a greeting.
const plainServerWait = time.Second

// Client runs the client's side of the handshake. It takes the socket, and closes it if the
// handshake fails or ctx ends first.
func Client(ctx context.Context, socket net.Conn, config Config, backend Backend) (*Result, error) {
	c := newConversation(ctx, socket, client, &config)
	defer c.close()
	// Plain TCP never replaces TLS, or a transport that the user has named.
	mayBePlain := config.Stream && config.PlainTCP && config.TLS == nil && config.allows(wire.TCP)
	c.queueGreeting(wire.ClientMagic)
	// A server of version 1 answers the greeting first. So the hello goes along only if a buffer can take it.
	var n *negotiation
	if config.TLS == nil && !mayBePlain && isSocket(socket) {
		n = newNegotiation(c, backend, nil)
		if err := c.queue(wire.Step{Hello: n.ours}); err != nil {
			return nil, err
		}
	}
	if err := greetServer(c, mayBePlain); err != nil {
		return nil, err
	}
	if n == nil {
		n = newNegotiation(c, backend, nil)
		if err := c.write(wire.Step{Hello: n.ours}); err != nil {
			return nil, err
		}
	}
	answer, err := c.read()
	switch {
	case err != nil:
		return nil, err
	case answer.Full:
		return nil, fmt.Errorf("%w: %w", ErrTooManyConns, peerSays(answer.Failure))
	case answer.Failure != "":
		return nil, peerSays(answer.Failure)
	case answer.Hello == nil:
		return nil, errNoHello
	}
	return n.run(answer.Hello)
}

// isSocket reports whether conn is a socket of the kernel with nothing round it.
func isSocket(conn net.Conn) bool {
	switch conn.(type) {
	case *net.TCPConn, *net.UnixConn:
		return true
	}
	return false
}

func greetServer(c *conversation, mayBePlain bool) error {
	limit := c.config.Timeout
	if mayBePlain {
		limit = min(limit, plainServerWait)
	}
	var theirs wire.Greeting
	err := c.flush()
	if err == nil {
		theirs, err = c.readGreeting(wire.ServerMagic, limit)
	}
	switch {
	case err == nil:
		return c.begin(c.greeting(), theirs)
	case mayBePlain:
		return fmt.Errorf("%w: %w", ErrPlainServer, err)
	case errors.Is(err, syscall.ECONNRESET):
		return fmt.Errorf("%w: %w", wire.ErrNotVerbena, err)
	}
	return err
}
