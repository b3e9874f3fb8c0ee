package completion

import (
	"context"
	"sync"
	"sync/atomic"
)

// A Cond is a condition variable whose waiters help to drive a Queue. Its zero value is ready.
// One mutex, its owner's, is held round every call.
type Cond struct {
	changes  atomic.Uint32 // read by spinners without the mutex
	wanted   bool          // somebody has waited since the last change
	sleepers *sleeper
}

// A sleeper is a parked goroutine, in a list under the mutex of its Cond.
type sleeper struct {
	prev, next *sleeper
	queue      *Queue        // may be nil
	fdWaiter   *fdWaiter     // if it waits on the descriptor
	wake       chan struct{} // otherwise
	woken      bool
}

var spareSleepers = sync.Pool{New: func() any { return &sleeper{wake: make(chan struct{}, 1)} }}

// newSleeper shares sleepers only among queues. A wait without one is rare, and may be in a synctest
// bubble, which a channel cannot leave.
func newSleeper(q *Queue) *sleeper {
	if q == nil {
		return &sleeper{wake: make(chan struct{}, 1)}
	}
	s, _ := spareSleepers.Get().(*sleeper)
	return s
}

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
		if s.fdWaiter != nil {
			s.fdWaiter.wake()
			continue
		}
		if s.queue != nil {
			s.queue.handoff.woken.Add(1)
		}
		s.wake <- struct{}{}
	}
	c.sleepers = nil
}

// Wait unlocks mu until Broadcast is called or ctx ends. Meanwhile it polls q for a while, and
// then parks. It may return nil for no reason, so the caller checks its condition in a loop.
// The queue may be nil or closed: then Wait only sleeps.
func (c *Cond) Wait(ctx context.Context, q *Queue, mu *sync.Mutex) error {
	return c.wait(ctx, q, mu, true)
}

// wait does not spin unless the caller expects its turn soon.
func (c *Cond) wait(ctx context.Context, q *Queue, mu *sync.Mutex, soon bool) error {
	done := ctx.Done()
	if done != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	c.wanted = true
	if q == nil || q.ended.Load() {
		return c.park(ctx, nil, mu, false)
	}
	if soon && !q.handoff.pass() && q.shouldSpin() {
		seen := c.changes.Load()
		mu.Unlock()
		q.spinUntil(c, seen, done)
		mu.Lock()
		if c.changes.Load() != seen {
			return nil
		}
		if done != nil && ctx.Err() != nil {
			return ctx.Err()
		}
		soon = false // the spin has judged this wait
	}
	return c.park(ctx, q, mu, soon)
}

// park sleeps until Broadcast or the end of ctx. If unspun, a short sleep shows that spinning would pay.
func (c *Cond) park(ctx context.Context, q *Queue, mu *sync.Mutex, unspun bool) error {
	s := newSleeper(q)
	s.next, s.woken, s.queue = c.sleepers, false, q
	if s.next != nil {
		s.next.prev = s
	}
	c.sleepers = s
	// If others are about to poll, waiting on the descriptor would be no quicker.
	attend := q != nil && !q.handoff.pass()
	if attend {
		s.fdWaiter = q.channel.fdWaiter.take()
	}
	mu.Unlock()

	if q == nil {
		s.sleep(ctx)
	} else {
		began := clock()
		q.parks.Add(1)
		q.sleepers.Add(1)
		if attend || !q.handoff.pass() {
			q.Attend()
		}
		s.sleep(ctx)
		q.sleepers.Add(-1)
		q.notePark(clock()-began, unspun)
	}

	mu.Lock()
	woken := s.woken
	mustPoll := woken && q != nil && s.fdWaiter == nil && q.handoff.run()
	if !woken {
		c.unlink(s)
	}
	s.recycle()
	if mustPoll {
		mu.Unlock()
		q.Poll()
		mu.Lock()
	}
	if woken {
		return nil
	}
	return ctx.Err()
}

func (s *sleeper) sleep(ctx context.Context) {
	if s.fdWaiter != nil {
		s.fdWaiter.wait(ctx)
	} else if done := ctx.Done(); done == nil {
		<-s.wake
	} else {
		select {
		case <-s.wake:
		case <-done:
		}
	}
}

// recycle is called once no Broadcast can reach the sleeper.
func (s *sleeper) recycle() {
	if s.queue == nil {
		return
	}
	if s.fdWaiter != nil {
		s.fdWaiter.leave()
	} else if len(s.wake) > 0 {
		<-s.wake
	}
	s.prev, s.next, s.fdWaiter, s.queue = nil, nil, nil, nil
	spareSleepers.Put(s)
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
