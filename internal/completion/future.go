package completion

import (
	"context"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// A Result is the outcome of a request.
type Result struct {
	WC    driver.WC
	Value uint64 // what an atomic operation found
	Err   error
}

// A Future is a checked handle to the result of one request. Its maker resolves it once, and its
// user consumes it once, in either order.
type Future struct {
	promise    *promise
	generation uint64
}

// A promise is reused once it is both resolved and consumed. It is never freed while a Future
// points to it, so a stale one always finds a generation to differ from.
type promise struct {
	mu         sync.Mutex
	cond       Cond
	generation uint64
	queue      *Queue
	item       *track.Item
	result     Result
	resolved   bool
	consumed   bool
	sleeping   bool // counted among the queue's sleepers
	done       chan struct{}
	executor   Executor
	callback   func(Result)
	set        *Set
	member     member
}

var sparePromises = sync.Pool{New: func() any { return new(promise) }}

// NewFuture returns an unresolved future whose waiters drive q. The caller must resolve it, also
// if the request is never posted or the queue is closed.
func (q *Queue) NewFuture() Future {
	p, _ := sparePromises.Get().(*promise)
	p.queue, p.item = q, track.Begin("future")
	return Future{p, p.generation}
}

// IsZero reports whether f is the zero Future, which stands for no request.
func (f Future) IsZero() bool { return f.promise == nil }

// Resolve gives the future its result. It never blocks and runs no user code, so a Sink may call it.
func (f Future) Resolve(wc driver.WC, err error) { f.ResolveWith(Result{WC: wc, Err: err}) }

// ResolveWith is Resolve for a result that has a value.
func (f Future) ResolveWith(result Result) {
	p := f.promise
	p.mu.Lock()
	if p.generation != f.generation || p.resolved {
		p.mu.Unlock()
		panic("verbena: a Future was resolved twice")
	}
	p.result, p.resolved = result, true
	if p.sleeping {
		p.sleeping = false
		p.queue.AddSleepers(-1)
	}
	if p.done != nil {
		close(p.done)
	}
	p.cond.Broadcast()
	p.unlock()
}

// Abandon resolves the future of a request that was never posted. Its maker reports err by other
// means too, so a leak check does not expect the future to be consumed.
func (f Future) Abandon(err error) {
	f.promise.mu.Lock()
	f.promise.item.End()
	f.promise.mu.Unlock()
	f.ResolveWith(Result{Err: err})
}

// lock locks a promise that has not been consumed. Use names the caller in a panic.
func (f Future) lock(use string) *promise {
	if f.promise == nil {
		panic("verbena: " + use + " of a zero Future")
	}
	f.promise.mu.Lock()
	f.checkLocked(use)
	return f.promise
}

func (f Future) checkLocked(use string) {
	if p := f.promise; p.generation != f.generation || p.consumed {
		p.mu.Unlock()
		panic("verbena: " + use + " of a Future that was already consumed")
	}
}

// unlock also retires a promise that both sides have finished with.
func (p *promise) unlock() {
	if !p.resolved || !p.consumed {
		p.mu.Unlock()
		return
	}
	if p.callback != nil {
		p.queue.dispatcher.add(call{p.executor, p.callback, p.result})
	} else if p.set != nil {
		p.member.result = p.result
		p.set.deliver(p.member)
	}
	p.generation++
	p.queue, p.result, p.done, p.executor, p.callback, p.set = nil, Result{}, nil, nil, nil, nil
	p.member, p.resolved, p.consumed = member{}, false, false
	p.mu.Unlock()
	sparePromises.Put(p)
}

func (p *promise) consume() {
	p.consumed = true
	p.item.End()
	p.item = nil
	p.cond.Broadcast() // a Wait in progress is a misuse, which should panic and not hang
}

// Wait consumes the future and returns its result, unless ctx ends first: then it returns the
// context's error, and the future stays usable. A result that is there wins over an ended context.
func (f Future) Wait(ctx context.Context) (Result, error) {
	p := f.lock("Wait")
	for !p.resolved {
		err := p.cond.Wait(ctx, p.queue, &p.mu)
		f.checkLocked("Wait")
		if err != nil && !p.resolved {
			p.mu.Unlock()
			return Result{}, err
		}
	}
	result := p.result
	p.consume()
	p.unlock()
	return result, nil
}

// Ready reports whether Wait would return at once. It polls the queue once if need be.
func (f Future) Ready() bool {
	p := f.lock("Ready")
	resolved, q := p.resolved, p.queue
	p.mu.Unlock()
	if resolved {
		return true
	}
	q.Poll()
	defer f.lock("Ready").mu.Unlock()
	return p.resolved
}

// Done returns a channel that is closed once the future is resolved.
func (f Future) Done() <-chan struct{} {
	p := f.lock("Done")
	if p.done == nil {
		p.done = make(chan struct{})
		if p.resolved {
			close(p.done)
		}
	}
	done := p.done
	p.unlockAndAttend()
	return done
}

// Then consumes the future, and has callback called once with its result. With a nil executor,
// or one that refuses the call, the queue's dispatcher makes it.
func (f Future) Then(executor Executor, callback func(Result)) {
	p := f.lock("Then")
	p.executor, p.callback = executor, callback
	p.consume()
	p.unlockAndAttend()
}

// unlockAndAttend has the reactor look out for a result that no waiter may poll for.
func (p *promise) unlockAndAttend() {
	q, attend := p.queue, !p.resolved && !p.sleeping
	if attend {
		p.sleeping = true
		q.AddSleepers(1)
	}
	p.unlock()
	if attend {
		q.Attend()
	}
}

// Discard consumes the future without its result.
func (f Future) Discard() {
	p := f.lock("Discard")
	p.consume()
	p.unlock()
}
