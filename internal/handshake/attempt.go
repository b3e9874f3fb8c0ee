package handshake

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// probeTimeout is how long an RDMA path has to show that it works, if another attempt follows.
const probeTimeout = time.Second

// fullProbeWait is how long full packets have, on a path that passes short ones and may get a lower MTU. It
// outlasts one retransmission at the default timeout.
const fullProbeWait = 1500 * time.Millisecond

// runAttempt prepares, connects and probes one path. Each step ends with the two sides telling each
// other how it went, so they give up together, and neither sends before the other is ready. Last
// says that no attempt follows.
func runAttempt(c *conversation, backend Backend, path Path, last bool) (_ Attempt, err error) {
	if c.broken = c.flush(); c.broken != nil { // the proposal, so that the two sides prepare at the same time
		return nil, c.broken
	}
	attempt, err := backend.Prepare(path)
	if err != nil {
		return nil, refuseAttempt(c, err)
	}
	defer func() {
		if err != nil {
			attempt.Discard(err)
		}
	}()

	theirs, err := c.exchange(wire.Step{Attach: attempt.Attach()}, nil)
	if err != nil {
		return nil, err
	}
	if theirs.Attach == nil {
		c.broken = wire.Violation("its handshake lacks a queue pair")
		return nil, c.broken
	}
	if _, err := c.exchange(wire.Step{}, attempt.Connect(theirs.Attach)); err != nil {
		return nil, err
	}
	if path.Transport == wire.TCP {
		return attempt, nil // the handshake itself has shown that the socket works
	}

	limit := c.config.Timeout / 2 // the peer's wait for the outcome must not expire first
	if path.Transport == wire.RDMA && !last {
		limit = min(limit, probeTimeout)
	}
	var fullWait time.Duration
	if path.mayStepDown() {
		fullWait = fullProbeWait
	}
	if _, err := c.exchangeAfter(func(ctx context.Context) error { return probe(ctx, attempt, limit, fullWait) }); err != nil {
		return nil, err
	}
	return attempt, nil
}

// refuseAttempt fails an attempt at its first step, and returns the reasons of both sides.
func refuseAttempt(c *conversation, reason error) error {
	_, err := c.exchange(wire.Step{}, reason)
	return err
}

func probe(ctx context.Context, attempt Attempt, limit, fullWait time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit,
		wire.Timeout(fmt.Sprintf("a probe message got no answer within %v", limit), syscall.ETIMEDOUT))
	defer cancel()
	err := attempt.Probe(ctx, fullWait)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return context.Cause(ctx)
	}
	return err
}
