package completion

import (
	"sync/atomic"
	"time"
)

// A deferredArm leaves a queue unarmed between the visits of goroutines that poll it. Arming after each
// message would cost an interrupt or a system call, and a wake-up, for a completion that the next visit
// finds anyway. A waiter that parks has the queue armed at once. If the pollers simply go away, the
// channel's watchdog does that.
type deferredArm struct {
	queue   *Queue
	active  atomic.Bool
	visited atomic.Bool  // in the watchdog's current period
	streak  atomic.Int32 // see deferralStreak
	last    atomic.Int64 // when the streak last grew
	watched bool         // guarded by the watchdog's lock
}

// visit is called now and then by a goroutine that polls.
func (d *deferredArm) visit(now time.Duration) {
	if !d.active.Load() {
		return
	}
	d.queue.channel.watchdog.postpone(now)
	if !d.visited.Load() {
		d.visited.Store(true)
	}
}

// renew is called by the last poller to leave, and reports whether the queue may stay unarmed.
func (d *deferredArm) renew() bool {
	if d.wrongsSleepers() {
		now := clock()
		if now-time.Duration(d.last.Swap(int64(now))) > d.queue.channel.watchdog.period() {
			d.streak.Store(0)
		}
		d.streak.Add(1)
		return false
	}
	if d.active.Load() {
		return true
	}
	d.active.Store(true)
	if d.wrongsSleepers() { // whoever parked since the check above may have seen nothing to revoke
		return false
	}
	d.queue.channel.watchdog.watch(d)
	return true
}

func (d *deferredArm) wrongsSleepers() bool {
	return d.queue.sleepers.Load() > 0 && d.streak.Load() < deferralStreak
}

func (d *deferredArm) release() {
	if d.active.Load() {
		d.active.Store(false)
	}
}

func (d *deferredArm) revoke() {
	if d.streak.Load() != 0 {
		d.streak.Store(0)
	}
	d.release()
}
