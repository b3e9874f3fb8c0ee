package channel

import (
	"context"
	"sync"
	"time"
)

const (
	// These are how long a peer may keep a handshake waiting, before and after its hello, while
	// others queue behind it.
	greetingGrace = 2 * time.Second
	stallGrace    = 5 * time.Second
	// queueInterval is how often those in the queue look for such a peer, and reassure their own.
	queueInterval = 250 * time.Millisecond
	// minGreetings is how many accepted sockets may be silent, or waiting their turn, at once. They
	// hold nothing of a device's.
	minGreetings = 1024
)

// A gate caps the handshakes at some stage. Others wait their turn, and take the place of one whose
// peer has stalled.
type gate struct {
	places chan struct{}
	grace  time.Duration

	mu      sync.Mutex
	stalled map[*ticket]time.Time // since when each has waited for its peer
}

// A ticket is a place at a gate. The nil ticket does nothing.
type ticket struct {
	gate  *gate
	evict func()
}

func (g *gate) init(places int, grace time.Duration) {
	g.places, g.grace, g.stalled = make(chan struct{}, places), grace, map[*ticket]time.Time{}
}

// enter waits for a place. Evict must make its holder leave soon. Queued, if it is not nil, is
// called at every queueInterval of the wait, which its error ends.
func (g *gate) enter(ctx context.Context, evict func(), queued func() error) (*ticket, error) {
	select {
	case g.places <- struct{}{}:
		return &ticket{g, evict}, nil
	default:
	}
	ticker := time.NewTicker(queueInterval)
	defer ticker.Stop()
	for {
		g.evictOne()
		select {
		case g.places <- struct{}{}:
			return &ticket{g, evict}, nil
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
	oldest := time.Now().Add(-g.grace)
	for t, since := range g.stalled {
		if since.Before(oldest) {
			victim, oldest = t, since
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
	if waiting {
		t.gate.stalled[t] = time.Now()
	} else {
		delete(t.gate.stalled, t)
	}
}

func (t *ticket) leave() {
	if t != nil {
		t.awaitsPeer(false)
		<-t.gate.places
	}
}
