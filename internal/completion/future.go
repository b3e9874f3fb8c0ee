package completion

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// A Result is the outcome of a request.
type Result struct {
	WC    driver.WC
	Value uint64 // what an atomic operation found
	Bytes int    // in place of WC.Length, for a transfer of many requests
	Err   error
}

// A Future is a checked handle to the result of one request. Its maker resolves it once, and its
// user consumes it once, in either order.
type Future struct {
	promise    *promise
	generation promiseState
}

// NewFuture returns an unresolved future whose waiters drive q. The caller must resolve it, also
// if the request is never posted or the queue is closed.
func (q *Queue) NewFuture() Future {
	p, _ := sparePromises.Get().(*promise)
	p.queue, p.item = q, track.Begin("future")
	return Future{p, p.load()}
}

// IsZero reports whether f is the zero Future, which stands for no request.
func (f Future) IsZero() bool { return f.promise == nil }

// Resolve gives the future its result. It never blocks and runs no user code, so a Sink may call it.
func (f Future) Resolve(wc driver.WC, err error) { f.ResolveFrom(&Result{WC: wc, Err: err}) }

// ResolveWith is Resolve for a result that has a value.
func (f Future) ResolveWith(result Result) { f.ResolveFrom(&result) }

// ResolveFrom is ResolveWith for a result that is in memory already. It keeps no pointer to it.
func (f Future) ResolveFrom(result *Result) {
	p, state := f.promise, f.unresolved()
	p.result = *result
	for !p.resolve(state) {
		state = f.unresolved()
	}
	if state&consumed != 0 {
		p.bequeath()
	}
}

// Abandon resolves the future of a request that was never posted. Its maker reports err by other
// means too, so a leak check does not expect the future to be consumed.
func (f Future) Abandon(err error) {
	f.unresolved()
	f.promise.item.End()
	f.ResolveWith(Result{Err: err})
}

// unresolved loads the state for the future's maker.
func (f Future) unresolved() promiseState {
	state := f.promise.load()
	if state&^(consumed|watched) != f.generation {
		panic("verbena: a Future was resolved twice")
	}
	return state
}

// unconsumed loads the state for the future's user. Use names the caller in a panic.
func (f Future) unconsumed(use string) promiseState {
	state, ok := f.usable()
	if !ok {
		f.misused(use)
	}
	return state
}

func (f Future) usable() (state promiseState, ok bool) {
	if f.promise == nil {
		return 0, false
	}
	state = f.promise.load()
	return state, state&^(resolved|watched) == f.generation
}

func (f Future) misused(use string) {
	if f.promise == nil {
		panic("verbena: " + use + " of a zero Future")
	}
	panic("verbena: " + use + " of a Future that was already consumed")
}

// Wait consumes the future and returns its result, unless ctx ends first: then it returns the
// context's error, and the future stays usable. A result that is there wins over an ended context.
func (f Future) Wait(ctx context.Context) (result Result, err error) {
	p := f.promise
	if f.unconsumed("Wait")&resolved == 0 {
		if err := f.await(ctx); err != nil {
			return Result{}, err
		}
	}
	if !p.advance(f.generation|resolved, consumed) {
		f.misused("Wait")
	}
	p.item.End()
	result = p.result
	p.recycle()
	return result, nil
}

// Await is Wait that leaves the future unconsumed.
func (f Future) Await(ctx context.Context) error {
	if f.unconsumed("Await")&resolved != 0 {
		return nil
	}
	return f.await(ctx)
}

// await returns once the future is resolved, or with the context's error.
func (f Future) await(ctx context.Context) (err error) {
	p := f.promise
	p.mu.Lock()
	for f.watch("Wait") {
		if err != nil {
			p.mu.Unlock()
			return err
		}
		err = p.cond.Wait(ctx, p.queue, &p.mu)
	}
	p.mu.Unlock()
	return nil
}

// watch reports whether the future is unresolved. If so, it stays so until the caller unlocks the
// promise, and its maker will wake the watchers. A panic unlocks the promise first.
func (f Future) watch(use string) (pending bool) {
	for {
		state, ok := f.usable()
		switch {
		case !ok:
			f.promise.mu.Unlock()
			f.misused(use)
		case state&resolved != 0:
			return false
		case state&watched != 0, f.promise.advance(state, watched):
			return true
		}
	}
}

// Ready reports whether Wait would return at once. It polls the queue once if need be.
func (f Future) Ready() bool {
	if f.unconsumed("Ready")&resolved == 0 {
		f.promise.queue.Poll()
	}
	return f.unconsumed("Ready")&resolved != 0
}

// alreadyDone is the Done channel of every future that is resolved.
var alreadyDone = func() chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

// Done returns a channel that is closed once the future is resolved.
func (f Future) Done() <-chan struct{} {
	f.unconsumed("Done")
	p := f.promise
	p.mu.Lock()
	if !f.watch("Done") {
		p.mu.Unlock()
		return alreadyDone
	}
	if p.done == nil {
		p.done = make(chan struct{})
	}
	done, q := p.done, p.sleep()
	p.mu.Unlock()
	if q != nil {
		q.Attend()
	}
	return done
}

// Then consumes the future, and has callback called once with its result. With a nil executor,
// or one that refuses the call, the queue's dispatcher makes it.
func (f Future) Then(executor Executor, callback func(Result)) {
	f.consumeAndAttend("Then", heir{executor: executor, callback: callback})
}

// Discard consumes the future without its result.
func (f Future) Discard() { f.consume("Discard", heir{}) }

// consume leaves the result to h. Of two goroutines that race to consume one future, one panics.
func (f Future) consume(use string, h heir) {
	p, state := f.promise, f.unconsumed(use)
	p.item.End()
	p.heir = h
	for !p.advance(state, consumed) {
		state = f.unconsumed(use)
	}
	if state&resolved != 0 {
		p.bequeath()
	} else if state&watched != 0 {
		p.mu.Lock()
		p.cond.Broadcast() // a Wait in progress is a misuse, which should panic and not hang
		p.mu.Unlock()
	}
}

// consumeAndAttend is consume for a result that no waiter may poll for, so the reactor must.
func (f Future) consumeAndAttend(use string, h heir) {
	f.unconsumed(use)
	var q *Queue
	f.promise.mu.Lock()
	if f.watch(use) {
		q = f.promise.sleep()
	}
	f.promise.mu.Unlock()
	f.consume(use, h)
	if q != nil {
		q.Attend()
	}
}
