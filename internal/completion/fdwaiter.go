package completion

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

// An fdWaiter lets one parked waiter wait on the channel's descriptor in the reactor's place. Its
// completion then wakes it directly, where a hand-off from the reactor would wake a second thread.
type fdWaiter struct {
	channel *Channel
	parker  *epoll.Parker
	step    func(uintptr) bool // serve, bound once so that waiting allocates nothing
	taken   atomic.Bool
	woken   atomic.Bool
	serving atomic.Bool // the waiter is awake, and will look at woken before it parks
	more    bool        // the waiter's last turn left work

	// The interruption for the latest context stays registered after the wait, because callers
	// pass the same one again and again, and registering allocates.
	mu      sync.Mutex
	watched <-chan struct{}
	unwatch func() bool
	closed  bool
}

func (w *fdWaiter) init(ch *Channel) (err error) {
	w.channel, w.step = ch, w.serve
	w.parker, err = epoll.NewParker(ch.events.FD())
	return err
}

// take returns w if it is free, and otherwise nil.
func (w *fdWaiter) take() *fdWaiter {
	if w.taken.Load() || w.taken.Swap(true) {
		return nil
	}
	w.woken.Store(false)
	w.serving.Store(true)
	return w
}

func (w *fdWaiter) leave() { w.taken.Store(false) }

func (w *fdWaiter) wake() {
	w.woken.Store(true)
	if !w.serving.Load() {
		w.parker.Interrupt()
	}
}

func (w *fdWaiter) serve(uintptr) (done bool) {
	w.serving.Store(true)
	w.more = w.channel.serve()
	w.serving.Store(false)
	return w.more || w.woken.Load()
}

// wait serves the channel until wake is called, ctx ends or the channel is closed.
func (w *fdWaiter) wait(ctx context.Context) {
	if w.woken.Load() {
		return
	}
	w.interruptOn(ctx)
	source := w.channel.source
	source.Pause()
	w.more = false
	for !w.woken.Load() && ctx.Err() == nil {
		if w.more {
			runtime.Gosched()
		}
		if w.parker.Park(w.step) != nil {
			break
		}
	}
	w.channel.resume()
	if w.more {
		source.Schedule()
	}
}

func (w *fdWaiter) interruptOn(ctx context.Context) {
	done := ctx.Done()
	if done == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if done == w.watched || w.closed {
		return
	}
	if w.unwatch != nil {
		w.unwatch()
	}
	w.watched, w.unwatch = done, context.AfterFunc(ctx, w.parker.Interrupt)
}

func (w *fdWaiter) close() error {
	w.mu.Lock()
	w.closed = true
	if w.unwatch != nil {
		w.unwatch()
	}
	w.mu.Unlock()
	return w.parker.Close()
}
