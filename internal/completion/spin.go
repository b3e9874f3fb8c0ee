package completion

import (
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

// spinners is what the goroutines that poll one queue share.
type spinners struct {
	count    atomic.Int32
	most     int32
	sliceEnd atomic.Int64 // see sliceYield
	backOff  backOff
	posted   atomic.Bool  // another goroutine has posted a request, since a spinner last looked
	sharing  atomic.Int32 // counts down the spins since that happened, in which spinners may be in its way
	crowded  atomic.Bool  // goroutines that never block have every processor
}

// Posted tells spinners of another goroutine's request, whose answer may be what they wait for.
func (q *Queue) Posted() {
	if s := &q.spinners; s.count.Load() > 0 && !s.posted.Load() {
		s.posted.Store(true)
	}
}

// SliceMoved is called by the Sink when part of a block list has completed. While those come more often than
// a spin lasts, polling for them is cheaper than their events, so spinners go on.
func (q *Queue) SliceMoved() { q.bulk = true }

func (q *Queue) shouldSpin() bool {
	if q.waiting.adaptive() {
		return !q.spinners.backOff.skip()
	}
	return q.waiting.Spins()
}

// spinUntil polls until c moves past seen, done is closed, or the time for spinning is over. It does
// nothing if enough others are spinning.
func (q *Queue) spinUntil(c *Cond, seen uint32, done <-chan struct{}) {
	s := &q.spinners
	q.leave(s.count.Add(1) <= s.most && q.pollUntil(c, seen, done))
}

// leave ends a poller's visit. The last to go has the queue armed, unless it is likely to be back soon.
func (q *Queue) leave(likelyBack bool) {
	if q.spinners.count.Add(-1) > 0 || likelyBack && q.deferredArm.renew() {
		return
	}
	q.deferredArm.release()
	q.handBack()
}

// A spin is the clock of one call of pollUntil.
type spin struct {
	limit                  time.Duration
	since                  time.Duration // what is past counts from here
	yielded, yieldedThread time.Duration
	excused                time.Duration
	hasYielded             bool
	shared                 bool // another goroutine has posted meanwhile
}

func (q *Queue) pollUntil(c *Cond, seen uint32, done <-chan struct{}) (ended bool) {
	s, wake := &q.spinners, &q.channel.watchdog.wake
	now := q.visit()
	t := spin{limit: q.waiting.Spin, since: now, yielded: now, yieldedThread: now}
	if q.waiting.adaptive() {
		t.limit = wake.spinLimit()
	} else if q.waiting.BusyPoll {
		t.limit = math.MaxInt64
	}
	for {
		working := q.pollRound(c, seen)
		if ended = c.changes.Load() != seen; ended {
			break
		}
		if q.handoff.pass() || isClosed(done) {
			return false
		}
		now = q.visit()
		t.restartIf(working, s, now)
		if now-t.since >= t.limit {
			q.channel.watchdog.measure(now)
			break
		}
		if !q.yield(&t, now) {
			return false
		}
	}
	if left := s.sharing.Load(); t.shared && left != sharingSpins {
		s.sharing.Store(sharingSpins)
	} else if !t.shared && left > 0 {
		s.sharing.Store(left - 1)
	}
	if q.waiting.adaptive() {
		loss := now - t.since
		if ended {
			loss -= wake.breakEven()
		}
		s.backOff.spun(loss, t.limit)
	}
	return ended
}

// visit is called now and then by a goroutine that polls, and gives the time.
func (q *Queue) visit() (now time.Duration) {
	now = clock()
	q.deferredArm.visit(now)
	if s := &q.spinners; int64(now) >= s.sliceEnd.Load() {
		running := int64(now)-s.sliceEnd.Swap(int64(now+sliceYield)) < int64(sliceYield)
		if running && q.deferredArm.active.Load() && !s.crowded.Load() {
			now = s.gosched(now)
		}
	}
	return now
}

// restartIf leaves out of a spin the time in which it did a transport's copying, and that before
// another goroutine's request.
func (t *spin) restartIf(working bool, s *spinners, now time.Duration) {
	if working {
		t.since, t.yieldedThread, t.excused = now, now, 0
	}
	if s.posted.Load() {
		s.posted.Store(false)
		t.shared = true
		t.excuse(now - t.since)
	}
}

// excuse leaves time out of a spin, up to a bound.
func (t *spin) excuse(d time.Duration) {
	d = min(d, maxExcused-t.excused)
	t.since, t.excused = t.since+d, t.excused+d
}

// yield lets other threads and goroutines run, if it is time to. It reports false if the spinner should
// park instead.
func (q *Queue) yield(t *spin, now time.Duration) bool {
	s, every := &q.spinners, min(t.limit/2, lateYield)
	switch inTheWay := q.handoff.woken.Load() > 0 || t.shared || s.sharing.Load() > 0; {
	case inTheWay && t.hasYielded:
		every = eagerYield
	case inTheWay:
		every = 0
	case now-t.yieldedThread >= threadYield:
		t.yieldedThread = now
		epoll.YieldThread()
	}
	if now-t.yielded < every {
		return true
	}
	if s.crowded.Load() && !q.waiting.BusyPoll {
		return false
	}
	t.yielded, t.hasYielded = s.gosched(now), true
	t.excuse(t.yielded - now)
	return true
}

// gosched yields, and gives the time after that.
func (s *spinners) gosched(now time.Duration) time.Duration {
	runtime.Gosched()
	after := clock()
	if after-now > crowdedYield {
		s.crowded.Store(true)
	}
	return after
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// pollRound polls a few times, or until c moves past seen, unless another goroutine is polling. It
// reports whether the transport is in the middle of a transfer.
func (q *Queue) pollRound(c *Cond, seen uint32) (working bool) {
	if !q.mu.TryLock() {
		return false
	}
	if q.spinner != nil && !q.stopped {
		n, err := q.spinner.Spin(q.wc[:], spinsPerRound)
		q.bulk = false
		q.deliver(n, false, err)
		if working = q.bulk; working { // the next slices were posted by this very goroutine
			q.spinners.posted.Store(false)
		}
		q.mu.Unlock()
		return working
	}
	for polls := 0; polls < pollsPerRound && c.changes.Load() == seen; polls++ {
		n, busy := q.poll()
		working = working || busy && n == 0
		if n > 0 && q.handoff.pass() {
			break
		}
	}
	q.mu.Unlock()
	return working
}

// notePark learns from a wait that slept.
func (q *Queue) notePark(length time.Duration, unspun bool) {
	s := &q.spinners
	if length < uncrowdedPark && s.crowded.Load() {
		s.crowded.Store(false)
	}
	if unspun && q.channel.watchdog.wake.promptPark(length) {
		s.backOff.hint(length)
	}
}
