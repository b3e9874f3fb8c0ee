package handshake

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// exchange sends ours, or failure if that is not nil, and returns the peer's step. It fails if
// either side did. If the steps could not be exchanged, it also sets c.broken.
func (c *conversation) exchange(ours wire.Step, failure error) (wire.Step, error) {
	return c.exchangeBy(c.read, ours, failure)
}

// exchangeAfter is exchange for the outcome of work that waits for the peer by another route. It listens
// meanwhile, and stops the work if the peer hangs up.
func (c *conversation) exchangeAfter(work func(context.Context) error) (wire.Step, error) {
	ctx, cancel := context.WithCancelCause(c.ctx)
	defer cancel(nil)
	_ = c.socket.SetDeadline(time.Time{}) // the next write or read sets one
	var theirs wire.Step
	heard := make(chan error, 1)
	go func() { // if nobody waits for it, the handshake has failed and the socket is about to close
		var err error
		if theirs, err = wire.ReadStep(c, c.version); err != nil {
			cancel(errStoppedListening)
		}
		heard <- err
	}()
	failure := work(ctx)
	read := func() (wire.Step, error) {
		if err := c.awaitPeer(c.config.Timeout, func() error { return <-heard }); err != nil {
			return wire.Step{}, err
		}
		return theirs, nil
	}
	if errors.Is(failure, errStoppedListening) {
		_, c.broken = read()
		return wire.Step{}, c.broken
	}
	return c.exchangeBy(read, wire.Step{}, failure)
}

var errStoppedListening = errors.New("the handshake's socket has failed")

func (c *conversation) exchangeBy(read func() (wire.Step, error), ours wire.Step, failure error) (wire.Step, error) {
	if failure != nil {
		ours = wire.Step{Failure: wire.Reason(failure.Error())}
	}
	theirs, err := c.roundTrip(read, ours)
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

func (c *conversation) roundTrip(read func() (wire.Step, error), ours wire.Step) (wire.Step, error) {
	if c.role == client {
		if err := c.write(ours); err != nil {
			return wire.Step{}, err
		}
		return read()
	}
	theirs, err := read()
	if err != nil {
		return wire.Step{}, err
	}
	return theirs, c.write(ours)
}
