package completion

import (
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/track"
)

// A promiseState is a generation, with flags in its low bits. The maker and the user of a future
// each add their flag with one compare-and-swap. Whoever comes second starts the next generation
// instead, and then has the promise to itself.
//
//	          resolved
//	        ↗          ↘
//	pending              next generation
//	        ↘          ↗
//	          consumed
type promiseState uint64

const (
	resolved promiseState = 1 << iota
	consumed
	// watched means that somebody must be woken, so the maker needs the mutex. It is set under the
	// mutex, and cleared by resolving.
	watched

	generationStep
)

// A promise is what a Future is a handle to. It is reused once it is both resolved and consumed,
// and never freed while a Future points to it, so a stale one always finds a generation to differ from.
type promise struct {
	state  atomic.Uint64 // a promiseState
	queue  *Queue
	item   *track.Item
	result Result   // written before it is resolved
	heir   heir     // written before it is consumed, except by Wait
	next   *promise // in the list of its heir's set

	mu       sync.Mutex // guards the watchers below, which a promise has only while it is watched
	cond     Cond
	done     chan struct{}
	sleeping bool // counted among the queue's sleepers
}

// An heir gets the result of a consumed future: a set, a callback or, if it is zero, nobody.
type heir struct {
	set      *setCore
	member   member
	executor Executor
	callback func(Result)
}

var sparePromises = sync.Pool{New: func() any { return new(promise) }}

func (p *promise) load() promiseState { return promiseState(p.state.Load()) }

// advance adds a flag to the state, unless that is no longer from.
func (p *promise) advance(from, flag promiseState) bool {
	to := from | flag
	if to&resolved != 0 {
		to &^= watched
	}
	if to&(resolved|consumed) == resolved|consumed {
		to += generationStep - (resolved | consumed)
	}
	return p.state.CompareAndSwap(uint64(from), uint64(to))
}

// resolve is advance for the maker.
func (p *promise) resolve(from promiseState) bool {
	if from&watched != 0 {
		return p.resolveAndWake(from)
	}
	return p.advance(from, resolved)
}

// resolveAndWake holds the mutex from before the promise can be reused, so the watchers that it
// wakes are those of this generation.
func (p *promise) resolveAndWake(from promiseState) bool {
	p.mu.Lock()
	q := p.queue
	ok := p.advance(from, resolved)
	if ok {
		if p.sleeping {
			p.sleeping = false
			q.AddSleepers(-1)
		}
		if p.done != nil {
			close(p.done)
			p.done = nil
		}
		p.cond.Broadcast()
	}
	p.mu.Unlock()
	return ok
}

// sleep counts a watched promise among its queue's sleepers. If it was not yet, sleep returns the
// queue, which the caller must Attend once it has unlocked the promise.
func (p *promise) sleep() *Queue {
	if p.sleeping {
		return nil
	}
	p.sleeping = true
	p.queue.AddSleepers(1)
	return p.queue
}

// bequeath passes on the result of a promise that is resolved and consumed.
func (p *promise) bequeath() {
	if set := p.heir.set; set != nil {
		p.heir.set = nil
		set.deliver(p)
		return
	}
	if p.heir.callback != nil {
		p.queue.dispatcher.add(call{p.heir.executor, p.heir.callback, p.result})
		p.heir = heir{}
	}
	p.recycle()
}

func (p *promise) recycle() {
	p.queue, p.result.Err = nil, nil
	sparePromises.Put(p)
}
