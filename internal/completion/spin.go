package completion

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

const (
	// pollsPerClock is how many polls share one reading of the clock.
	pollsPerClock = 8
	// yieldEvery is how long a spinner keeps runnable goroutines waiting. Yielding more often
	// costs more than a round trip on shared memory.
	yieldEvery = 2 * time.Microsecond
	// A yield that takes longer than emptyYield ran another goroutine. Up to maxExcused spins' worth
	// of that time is not counted; more would keep this P from the network for too long.
	emptyYield = 1500 * time.Nanosecond
	maxExcused = 3
	// A yield that takes longer than crowdedYield waited for a goroutine to be preempted. Parking is
	// quicker than that, so spinners stop yielding until a park has been as short as uncrowdedPark.
	crowdedYield  = 5 * time.Millisecond
	uncrowdedPark = time.Millisecond

	// leaseTick is how often a leased queue is checked for having been abandoned.
	leaseTick = time.Millisecond
	// leaseStreak is how many waits in a row polling must have ended, with nobody parking, before
	// a queue is leased although others sleep on it.
	leaseStreak = 16
)

var epoch = time.Now()

// spinUntil polls until c moves past seen, done is closed, or the time for spinning is over. It
// reports whether it spun at all, which it does not if enough others do.
func (q *Queue) spinUntil(c *Cond, seen uint32, done <-chan struct{}) (spun bool) {
	spun = q.spinners.Add(1) <= q.maxSpinners
	q.leave(spun && q.pollUntil(c, seen, done))
	return spun
}

// leave ends a spinner's visit. The last to go leases the queue, or hands it back.
func (q *Queue) leave(paid bool) {
	if q.spinners.Add(-1) > 0 || paid && q.lease.renew() {
		return
	}
	q.lease.release()
	q.handBack()
}

func (q *Queue) pollUntil(c *Cond, seen uint32, done <-chan struct{}) bool {
	var idleSince, yielded, excused time.Duration
	for first := true; ; first = false {
		working := q.pollRound(c, seen)
		if c.changes.Load() != seen {
			return true
		}
		now := time.Since(epoch)
		if first {
			yielded = now
		}
		if first || working { // doing a soft device's copying is not waiting
			idleSince, excused = now, 0
		}
		if now-idleSince-excused >= q.spin && !q.busyPoll {
			return false
		}
		select {
		case <-done:
			return false
		default:
		}
		if now-yielded < yieldEvery {
			continue
		}
		if q.crowded.Load() && !q.busyPoll {
			return false
		}
		if now-idleSince-excused > DefaultSpin {
			epoll.YieldThread() // the peer, or the kernel's work for it, may be waiting for this core
		}
		runtime.Gosched()
		yielded = time.Since(epoch)
		if away := yielded - now; away > crowdedYield {
			q.crowded.Store(true)
		} else if away > emptyYield { // nor is running other goroutines, within reason
			excused = min(excused+away, maxExcused*q.spin)
		}
	}
}

// pollRound polls a few times, or until c moves past seen, unless another goroutine is polling. It
// reports whether the device is in the middle of a transfer.
func (q *Queue) pollRound(c *Cond, seen uint32) (working bool) {
	if !q.mu.TryLock() {
		return false
	}
	for polls := 0; polls < pollsPerClock && c.changes.Load() == seen; polls++ {
		n, busy := q.poll()
		working = working || busy && n == 0
	}
	q.mu.Unlock()
	return working
}

// A lease leaves a queue unarmed between the visits of waiters that poll it. Arming after each
// message would cost the peer a system call and this process a wake-up, for a completion that
// the next visit finds anyway. Parking revokes the lease, so the timer only ends one whose
// holders went away.
type lease struct {
	queue   *Queue
	timer   *time.Timer
	held    atomic.Bool
	visited atomic.Bool // since the last tick
	streak  atomic.Int32
}

func (l *lease) init(q *Queue) {
	l.queue = q
	l.timer = time.AfterFunc(time.Hour, l.tick)
	l.timer.Stop()
}

// renew is called by the last spinner to leave, when spinning paid.
func (l *lease) renew() (held bool) {
	if l.queue.sleepers.Load() > 0 && l.streak.Load() < leaseStreak {
		l.streak.Add(1)
		return false
	}
	if !l.visited.Load() {
		l.visited.Store(true)
	}
	if !l.held.Load() {
		l.held.Store(true)
		// Whoever parked since the check above may have seen no lease to revoke.
		if l.queue.sleepers.Load() > 0 && l.streak.Load() < leaseStreak {
			return false
		}
		l.timer.Reset(leaseTick)
	}
	return true
}

func (l *lease) release() {
	if l.held.Load() {
		l.held.Store(false)
	}
}

func (l *lease) revoke() {
	if l.streak.Load() != 0 {
		l.streak.Store(0)
	}
	l.release()
}

func (l *lease) tick() {
	if l.held.Load() && l.visited.Swap(false) {
		l.timer.Reset(leaseTick)
		return
	}
	l.queue.Attend()
}
