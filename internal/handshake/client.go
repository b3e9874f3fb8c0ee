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
	if err := greetServer(c); err != nil {
		return nil, err
	}
	n := newNegotiation(c, backend)
	answer, err := c.exchange(wire.Step{Hello: n.ours}, nil)
	if err != nil {
		return nil, err
	}
	if answer.Hello == nil {
		return nil, errNoHello
	}
	return n.run(answer.Hello)
}

func greetServer(c *conversation) error {
	config := c.config
	// Plain TCP never replaces TLS, or a transport that the user has named.
	mayBePlain := config.Stream && config.PlainTCP && config.TLS == nil && config.allows(wire.TCP)
	limit := config.Timeout
	if mayBePlain {
		limit = min(limit, plainServerWait)
	}
	var theirs wire.Greeting
	err := c.writeGreeting(wire.ClientMagic)
	if err == nil {
		theirs, _, err = c.readGreeting(wire.ServerMagic, limit)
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
