package channel

import (
	"context"
	"sync/atomic"
	"time"
)

// A listener that closes waits 250 ms for clients, and as long for calls of Accept. It counts ticks and not
// time, so that no client is lost because this process was not running.
const settleTicks, settleTick = 25, 10 * time.Millisecond

// arrivals are the clients that a listener has taken from its socket, and that Accept has yet to return.
type arrivals struct {
	count atomic.Int64  // the socket counts as one while it is open, so this reaches zero only once
	none  chan struct{} // closed when it does

	handshakes    context.Context
	cutHandshakes context.CancelFunc
	accepting     atomic.Int32 // calls of Accept in progress
	settling      atomic.Bool  // the socket is closed, and Accept goes on
}

func newArrivals(open context.Context) *arrivals {
	a := &arrivals{none: make(chan struct{})}
	a.handshakes, a.cutHandshakes = context.WithCancel(open)
	a.add()
	return a
}

func (a *arrivals) add() { a.count.Add(1) }

func (a *arrivals) done() {
	if a.count.Add(-1) == 0 {
		close(a.none)
	}
}

// awaitBriefly returns when none is left. It gives up on clients that stall in their handshake, and on a program
// that has stopped calling Accept.
func (a *arrivals) awaitBriefly(ctx context.Context) {
	ticker := time.NewTicker(settleTick)
	defer ticker.Stop()
	for ticks, unattended := 1, 0; unattended < settleTicks; ticks++ {
		select {
		case <-a.none:
			return
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if ticks == settleTicks {
			a.cutHandshakes()
		}
		if a.accepting.Load() == 0 {
			unattended++
		}
	}
}
