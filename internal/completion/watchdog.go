package completion

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/reactor"
)

// A watchdog is a channel's timer, which the reactor waits for. It has the queues armed whose pollers
// have gone away. Pollers that stay keep postponing it, so it wakes no thread beside them. How late it
// fires is the measure of what waking costs.
type watchdog struct {
	timer  epoll.Timer
	source *reactor.Source
	wake   wakeCost
	due    atomic.Int64 // when the current period ends, on the clock

	mu      sync.Mutex
	firesAt time.Duration // zero if the timer is not set
	watched []*deferredArm
	closed  bool
}

func (w *watchdog) init(r *reactor.Reactor) (err error) {
	w.wake.init()
	if w.timer, err = epoll.NewTimer(); err != nil {
		return err
	}
	if w.source, err = r.Watch(int(w.timer), w.fire); err != nil {
		return errors.Join(err, w.timer.Close())
	}
	return nil
}

func (w *watchdog) period() time.Duration { return max(w.wake.spinLimit(), minDeferral) }

// watch is called when a queue's arming starts to be deferred.
func (w *watchdog) watch(d *deferredArm) {
	d.visited.Store(true)
	w.mu.Lock()
	defer w.mu.Unlock()
	if !d.watched {
		d.watched, w.watched = true, append(w.watched, d)
	}
	if w.firesAt == 0 {
		w.startPeriod(clock())
	}
}

// postpone ends the period, if it is due, in the timer's place.
func (w *watchdog) postpone(now time.Duration) {
	if int64(now) >= w.due.Load() && w.mu.TryLock() {
		w.sweep(false)
		w.startPeriod(now)
		w.mu.Unlock()
	}
}

func (w *watchdog) startPeriod(now time.Duration) {
	period := w.period()
	w.due.Store(int64(now + period))
	w.set(now, 2*period)
}

func (w *watchdog) set(now, after time.Duration) {
	if !w.closed {
		w.firesAt = now + after
		w.timer.Set(after)
	}
}

// measure has the timer fire while its caller sleeps, if the cost of waking is out of date.
func (w *watchdog) measure(now time.Duration) {
	if !w.wake.stale(now) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.firesAt == 0 {
		w.set(clock(), w.wake.spinLimit())
	}
}

// fire is the reactor's turn.
func (w *watchdog) fire() (more bool) {
	now := clock()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer.Expired() {
		w.wake.add(max(now-w.firesAt, 0), now)
		w.firesAt = 0
		w.sweep(true)
	}
	return false
}

// sweep gives the reactor the queues that nobody has visited for a period, or else all.
func (w *watchdog) sweep(all bool) {
	w.watched = slices.DeleteFunc(w.watched, func(d *deferredArm) bool {
		if d.watched = d.active.Load(); d.watched && (!d.visited.Swap(false) || all) {
			d.watched = false
			d.revoke()
			d.queue.schedule()
		}
		return !d.watched
	})
}

func (w *watchdog) close() error {
	w.mu.Lock()
	w.closed = true
	w.mu.Unlock()
	return errors.Join(w.source.Close(), w.timer.Close())
}
