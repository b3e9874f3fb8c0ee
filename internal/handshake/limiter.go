package handshake

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// minSockets is the least number of sockets that a listener holds at once.
	minSockets = 1024

	// While others wait, a client may stall for this long before it is cut off: greetingGrace
	// before its hello, and helloGrace after it.
	greetingGrace = 2 * time.Second
	helloGrace    = 5 * time.Second
	// runGrace is how long a client may stall before its handshake stops counting as running.
	runGrace = 500 * time.Millisecond

	// queueInterval is how often a waiter looks for a stalled client, and reassures its own.
	queueInterval = 250 * time.Millisecond
)

// A Limiter bounds how many handshakes hold a permit at once. The others wait, and take over the
// permit of one whose peer has stalled, so that silent peers cannot keep real ones out.
type Limiter struct {
	held  chan struct{} // one element for each permit that is out
	grace time.Duration

	mu      sync.Mutex
	stalled map[*permit]time.Time // when each holder that waits for its peer may be evicted
}

// NewLimiter returns a limiter of n permits, whose holders may wait for their peer for as long as
// grace before they can be evicted.
func NewLimiter(n int, grace time.Duration) *Limiter {
	return &Limiter{held: make(chan struct{}, n), grace: grace, stalled: map[*permit]time.Time{}}
}

// NewSocketLimiter returns a limiter for Server.Sockets, with room for at least n sockets.
func NewSocketLimiter(n int) *Limiter { return NewLimiter(max(n, minSockets), greetingGrace) }

// NewRunLimiter returns a limiter for Server.Running, which lets n handshakes run at once.
func NewRunLimiter(n int) *Limiter { return NewLimiter(n, runGrace) }

// A permit is one place in a Limiter.
type permit struct {
	limiter  *Limiter
	grace    time.Duration
	evict    func()
	released atomic.Bool
}

// acquire waits for a permit. Evict must make the holder release it soon; if evict is nil, the
// permit is simply taken away. Queued, if it is not nil, is called at every queueInterval of the
// wait, and its error ends the wait.
func (l *Limiter) acquire(ctx context.Context, evict func(), queued func() error) (*permit, error) {
	p := &permit{limiter: l, grace: l.grace, evict: evict}
	if evict == nil {
		p.evict = p.release
	}
	select {
	case l.held <- struct{}{}:
		return p, nil
	default:
	}
	ticker := time.NewTicker(queueInterval)
	defer ticker.Stop()
	for {
		l.evictOne()
		select {
		case l.held <- struct{}{}:
			return p, nil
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

// evictOne evicts the holder that is furthest past its grace, if any is past it.
func (l *Limiter) evictOne() {
	var victim *permit
	l.mu.Lock()
	earliest := time.Now()
	for p, due := range l.stalled {
		if due.Before(earliest) {
			victim, earliest = p, due
		}
	}
	delete(l.stalled, victim)
	l.mu.Unlock()
	if victim != nil {
		victim.evict()
	}
}

// setAwaitingPeer marks the start or the end of a wait that only the peer can end.
func (p *permit) setAwaitingPeer(waiting bool) {
	p.limiter.mu.Lock()
	defer p.limiter.mu.Unlock()
	if waiting && !p.released.Load() {
		p.limiter.stalled[p] = time.Now().Add(p.grace)
	} else {
		delete(p.limiter.stalled, p)
	}
}

// release is safe to call twice.
func (p *permit) release() {
	if !p.released.Swap(true) {
		p.setAwaitingPeer(false)
		<-p.limiter.held
	}
}
