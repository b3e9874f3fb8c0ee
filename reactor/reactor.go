// Package reactor runs the goroutine that waits on epoll and gives each ready source a fair turn.
//
// Devices, completion channels and connection managers register themselves with a Reactor. The
// goroutine parks in Go's netpoller, so an idle reactor holds no thread and wakes for no timer.
package reactor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

var errClosed = fmt.Errorf("reactor: %w", net.ErrClosed)

// A Reactor is one goroutine and the descriptors that it watches. Its methods are safe from many
// goroutines.
type Reactor struct {
	set     *epoll.Set
	parker  *epoll.Parker
	stopped chan struct{}
	failure error // why the goroutine stopped by itself; read after stopped is closed
	close   func() error
	wakeups atomic.Uint64

	mu        sync.RWMutex // held for reading round a change to set, so that Close cannot free it
	sources   map[uint64]*Source
	lastToken uint64 // never reused, so a late event cannot reach a later source
	scheduled []*Source
	closed    bool
}

// New starts a reactor. On other systems than Linux the error matches errors.ErrUnsupported.
func New() (*Reactor, error) {
	set, err := epoll.New()
	if err != nil {
		return nil, fmt.Errorf("reactor: %w", err)
	}
	parker, err := epoll.NewParker(set.FD())
	if err != nil {
		return nil, errors.Join(fmt.Errorf("reactor: %w", err), set.Close())
	}
	r := &Reactor{set: set, parker: parker, stopped: make(chan struct{}), sources: map[uint64]*Source{}}
	r.close = sync.OnceValue(r.stop)
	go pprof.Do(context.Background(), pprof.Labels("verbena", "reactor"), r.run)
	return r, nil
}

// Wakeups counts the times that the goroutine has found a descriptor ready.
func (r *Reactor) Wakeups() uint64 { return r.wakeups.Load() }

// Close stops the goroutine and waits for it. Sources that remain get no further turn. It is safe
// to call twice, but not from a handler.
func (r *Reactor) Close() error { return r.close() }

func (r *Reactor) stop() error {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	r.parker.Interrupt()
	<-r.stopped
	return errors.Join(r.failure, r.parker.Close(), r.set.Close())
}

func (r *Reactor) run(context.Context) {
	defer close(r.stopped)
	var (
		ready [epoll.MaxReady]epoll.Ready
		count int
		turns []*Source
		more  bool
	)
	collect := func(uintptr) bool {
		count, r.failure = r.set.Poll(ready[:])
		return count > 0 || r.failure != nil
	}
	for r.failure == nil {
		count = 0
		if more {
			runtime.Gosched() // the goroutines that the last round woke are queued behind this one
			collect(0)
		} else if err := r.parker.Park(collect); err != nil {
			r.failure = err
		}
		var open bool
		if turns, open = r.nextRound(turns[:0], ready[:count]); !open {
			return
		}
		more = false
		for _, source := range turns {
			if source.turn() {
				source.enqueue()
				more = true
			}
		}
		clear(turns)
	}
}

// nextRound appends each source that is ready or scheduled, once.
func (r *Reactor) nextRound(turns []*Source, ready []epoll.Ready) (_ []*Source, open bool) {
	if len(ready) > 0 {
		r.wakeups.Add(1)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, event := range ready {
		if source := r.sources[event.Token]; source != nil && !source.scheduled {
			turns = append(turns, source)
		}
	}
	for _, source := range r.scheduled {
		source.scheduled = false
		turns = append(turns, source)
	}
	clear(r.scheduled)
	r.scheduled = r.scheduled[:0]
	return turns, !r.closed
}
