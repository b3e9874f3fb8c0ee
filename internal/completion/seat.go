package completion

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

// A seat lets one parked waiter wait on the channel's descriptor in the reactor's place. Its
// completion then wakes it directly, where a hand-off from the reactor would wake a second thread.
type seat struct {
	channel *Channel
	parker  *epoll.Parker
	step    func(uintptr) bool // serve, bound once so that waiting allocates nothing
	taken   atomic.Bool
	woken   atomic.Bool
	serving atomic.Bool // the occupant is awake, and will look at woken before it parks
	more    bool        // the occupant's last turn left work

	// The interruption for the latest context stays registered after the wait, because callers
	// pass the same one again and again, and registering allocates.
	mu      sync.Mutex
	watched <-chan struct{}
	unwatch func() bool
	closed  bool
}

func (s *seat) init(ch *Channel) (err error) {
	s.channel, s.step = ch, s.serve
	s.parker, err = epoll.NewParker(ch.events.FD())
	return err
}

// take returns the seat if it is free, and otherwise nil.
func (s *seat) take() *seat {
	if s.taken.Load() || s.taken.Swap(true) {
		return nil
	}
	s.woken.Store(false)
	s.serving.Store(true)
	return s
}

func (s *seat) leave() { s.taken.Store(false) }

func (s *seat) wake() {
	s.woken.Store(true)
	if !s.serving.Load() {
		s.parker.Interrupt()
	}
}

func (s *seat) serve(uintptr) (done bool) {
	s.serving.Store(true)
	s.more = s.channel.serve()
	s.serving.Store(false)
	return s.more || s.woken.Load()
}

// wait serves the channel until wake is called, ctx ends or the channel is closed.
func (s *seat) wait(ctx context.Context) {
	if s.woken.Load() {
		return
	}
	s.interruptOn(ctx)
	source := s.channel.source
	source.Pause()
	s.more = false
	for !s.woken.Load() && ctx.Err() == nil {
		if s.more {
			runtime.Gosched()
		}
		if s.parker.Park(s.step) != nil {
			break
		}
	}
	s.channel.resume()
	if s.more {
		source.Schedule()
	}
}

func (s *seat) interruptOn(ctx context.Context) {
	done := ctx.Done()
	if done == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if done == s.watched || s.closed {
		return
	}
	if s.unwatch != nil {
		s.unwatch()
	}
	s.watched, s.unwatch = done, context.AfterFunc(ctx, s.parker.Interrupt)
}

func (s *seat) close() error {
	s.mu.Lock()
	s.closed = true
	if s.unwatch != nil {
		s.unwatch()
	}
	s.mu.Unlock()
	return s.parker.Close()
}
