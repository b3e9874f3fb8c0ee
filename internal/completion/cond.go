package completion

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// maxMisses bounds the back-off: after that many spins in vain, one wait in 32 spins.
const maxMisses = 6

// A Cond is a condition variable whose waiters help to drive a Queue. Its zero value is ready.
// One mutex, its owner's, is held round every call.
type Cond struct {
	changes  atomic.Uint32 // read by spinners without the mutex
	wanted   bool          // somebody has waited since the last change
	misses   uint8
	skips    uint8
	sleepers *sleeper
}

// A sleeper is a parked goroutine, in a list under the mutex of its Cond.
type sleeper struct {
	prev, next *sleeper
	seat       *seat         // if it waits on the descriptor
	wake       chan struct{} // otherwise
	queue      *Queue
	woken      bool
}

var sleeperPool = sync.Pool{New: func() any { return &sleeper{wake: make(chan struct{}, 1)} }}

// Broadcast ends every Wait in progress. It never blocks, and is nearly free when nobody waits.
func (c *Cond) Broadcast() {
	if c.wanted {
		c.wakeAll()
	}
}

func (c *Cond) wakeAll() {
	c.wanted = false
	c.changes.Add(1)
	for s := c.sleepers; s != nil; s = s.next {
		s.woken = true
		if s.seat != nil {
			s.seat.wake()
		} else {
			if s.queue != nil {
				s.queue.relay.woken.Add(1)
			}
			s.wake <- struct{}{}
		}
	}
	c.sleepers = nil
}

// Wait unlocks mu until Broadcast is called or ctx ends. Meanwhile it polls q for a while, and
// then parks. It may return nil for no reason, so the caller checks its condition in a loop.
// The queue may be nil or closed: then Wait only sleeps.
func (c *Cond) Wait(ctx context.Context, q *Queue, mu *sync.Mutex) error {
	done := ctx.Done()
	if done != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	c.wanted = true
	if q == nil || q.ended.Load() {
		return c.sleep(ctx, mu)
	}
	relayed := q.relay.pass()
	if !relayed && c.shouldSpin(q) {
		seen := c.changes.Load()
		mu.Unlock()
		spun := q.spinUntil(c, seen, done)
		mu.Lock()
		if c.changes.Load() != seen {
			c.misses = 0
			return nil
		}
		if done != nil && ctx.Err() != nil {
			return ctx.Err()
		}
		if relayed = q.relay.pass(); spun && !relayed {
			c.misses = min(c.misses+1, maxMisses)
			c.skips = 1<<c.misses>>1 - 1
		}
	}
	return c.park(ctx, q, mu, relayed)
}

// SkipSpin makes the next Wait park at once, unless its queue is busy polling.
func (c *Cond) SkipSpin() { c.skips = max(c.skips, 1) }

func (c *Cond) shouldSpin(q *Queue) bool {
	if q.busyPoll {
		return true
	}
	if c.skips > 0 {
		c.skips--
		return false
	}
	return q.spin > 0
}

// park sleeps until Broadcast or the end of ctx. If relayed, others are about to poll, and the seat
// would be no quicker.
func (c *Cond) park(ctx context.Context, q *Queue, mu *sync.Mutex, relayed bool) error {
	s, _ := sleeperPool.Get().(*sleeper)
	s.next, s.woken, s.queue = c.sleepers, false, q
	if !relayed {
		s.seat = q.channel.seat.take()
	}
	if s.next != nil {
		s.next.prev = s
	}
	c.sleepers = s
	mu.Unlock()

	if q.crowded.Load() {
		defer q.notePark(time.Now())
	}
	q.parks.Add(1)
	q.sleepers.Add(1)
	if !relayed || !q.relay.pass() {
		q.Attend()
	}
	if s.seat != nil {
		s.seat.wait(ctx)
	} else if done := ctx.Done(); done == nil {
		<-s.wake
	} else {
		select {
		case <-s.wake:
		case <-done:
		}
	}
	q.sleepers.Add(-1)

	mu.Lock()
	woken := s.woken
	due := woken && s.seat == nil && q.relay.run()
	if !woken {
		c.unlink(s)
	}
	if s.seat != nil {
		s.seat.leave() // only now can no Broadcast reach it
	} else if len(s.wake) > 0 {
		<-s.wake
	}
	s.prev, s.next, s.seat, s.queue = nil, nil, nil, nil
	sleeperPool.Put(s)
	if due {
		mu.Unlock()
		q.Poll()
		mu.Lock()
	}
	if woken {
		return nil
	}
	return ctx.Err()
}

func (c *Cond) sleep(ctx context.Context, mu *sync.Mutex) error {
	s := &sleeper{next: c.sleepers, wake: make(chan struct{}, 1)}
	if s.next != nil {
		s.next.prev = s
	}
	c.sleepers = s
	mu.Unlock()
	select {
	case <-s.wake:
	case <-ctx.Done():
	}
	mu.Lock()
	if s.woken {
		return nil
	}
	c.unlink(s)
	return ctx.Err()
}

func (q *Queue) notePark(began time.Time) {
	if time.Since(began) < uncrowdedPark {
		q.crowded.Store(false)
	}
}

func (c *Cond) unlink(s *sleeper) {
	if s.prev != nil {
		s.prev.next = s.next
	} else {
		c.sleepers = s.next
	}
	if s.next != nil {
		s.next.prev = s.prev
	}
}
