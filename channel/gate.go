package channel

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// An accepted socket holds a place at its listener's gate until Accept has room for it, and one at
// the endpoint's while its handshake runs. If its peer stalls while others wait, it first gives up
// the second place and goes on without, and only later loses the first and is cut off.
const (
	// minSockets is the size of a listener's gate.
	minSockets = 1024
	// These are how long a peer may stall before it is cut off: before its hello, and after.
	greetingGrace = 2 * time.Second
	stallGrace    = 5 * time.Second
	// turnGrace is how long it may stall before its handshake stops counting as running.
	turnGrace = 500 * time.Millisecond
	// queueInterval is how often those who wait look for such a peer, and reassure their own.
	queueInterval = 250 * time.Millisecond
)

// A gate has a number of places. Others wait their turn, and take the place of one whose peer has
// stalled.
type gate struct {
	places chan struct{}
	grace  time.Duration

	mu      sync.Mutex
	stalled map[*ticket]time.Time // when each that waits for its peer may be evicted
}

// A ticket is a place at a gate. The nil ticket does nothing.
type ticket struct {
	gate  *gate
	grace time.Duration
	evict func()
	left  atomic.Bool
}

func (g *gate) init(places int, grace time.Duration) {
	g.places, g.grace, g.stalled = make(chan struct{}, places), grace, map[*ticket]time.Time{}
}

// enter waits for a place. Evict must make its holder leave soon; if it is nil, the place is simply
// taken away. Queued, if it is not nil, is called at every queueInterval of the wait, which its
// error ends.
func (g *gate) enter(ctx context.Context, evict func(), queued func() error) (*ticket, error) {
	t := &ticket{gate: g, grace: g.grace, evict: evict}
	if evict == nil {
		t.evict = t.leave
	}
	select {
	case g.places <- struct{}{}:
		return t, nil
	default:
	}
	ticker := time.NewTicker(queueInterval)
	defer ticker.Stop()
	for {
		g.evictOne()
		select {
		case g.places <- struct{}{}:
			return t, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-ticker.C:
		}
		if queued != nil {
			if err := queued(); err != nil {
				return nil, err
			}
		}
	}
}

func (g *gate) evictOne() {
	var victim *ticket
	g.mu.Lock()
	earliest := time.Now()
	for t, due := range g.stalled {
		if due.Before(earliest) {
			victim, earliest = t, due
		}
	}
	delete(g.stalled, victim)
	g.mu.Unlock()
	if victim != nil {
		victim.evict()
	}
}

// awaitsPeer marks the start or the end of a wait that only the peer can end.
func (t *ticket) awaitsPeer(waiting bool) {
	if t == nil {
		return
	}
	t.gate.mu.Lock()
	defer t.gate.mu.Unlock()
	if waiting && !t.left.Load() {
		t.gate.stalled[t] = time.Now().Add(t.grace)
	} else {
		delete(t.gate.stalled, t)
	}
}

// leave is safe to call twice.
func (t *ticket) leave() {
	if t != nil && !t.left.Swap(true) {
		t.awaitsPeer(false)
		<-t.gate.places
	}
}
