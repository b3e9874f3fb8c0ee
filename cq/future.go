package cq

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/completion"
)

// A Future is the result of a request that may still be in flight. It resolves exactly once, also
// when the request is flushed or its queue pair is reset or closed, and keeps its result after
// everything is closed.
//
// It is a small value that costs no allocation, and is consumed once: by a Wait that returns its
// result, by Result, by Then, by Discard or by a [Set]. Any use after that panics, also through a copy.
type Future completion.Future

// An Executor runs callbacks; an ants pool is one. Submit may block. It must not run a task for
// which it returns an error.
type Executor interface {
	Submit(task func()) error
}

// Wait returns the result and consumes the future. It polls the completion queue for a moment,
// and then sleeps. A request that the device failed gives an [*Error].
//
// If ctx ends first, Wait returns the context's error and does not consume the future: wait again
// or discard it. The request goes on, and holds its buffers until it completes.
func (f Future) Wait(ctx context.Context) (Completion, error) {
	var c Completion
	result, err := completion.Future(f).Wait(ctx)
	if err == nil {
		err = c.describe(&result)
	}
	return c, err
}

// Await waits until the request is done, and returns nil, or until ctx ends, and returns its error. Unlike
// Wait it never consumes the future, so what to do next does not depend on which error it was:
//
//	if err := f.Await(ctx); err != nil {
//		f.Discard()
//		return err
//	}
//	completion, err := f.Result()
func (f Future) Await(ctx context.Context) error { return completion.Future(f).Await(ctx) }

// Result consumes the future and returns its result. After a successful Await it returns at once, and
// otherwise it waits for as long as the request takes.
func (f Future) Result() (Completion, error) { return f.Wait(context.Background()) }

// Ready reports whether Wait would return at once. It polls the completion queue once if need be,
// and never sleeps.
func (f Future) Ready() bool { return completion.Future(f).Ready() }

// Done returns a channel for select, which is closed when Wait would return at once.
func (f Future) Done() <-chan struct{} { return completion.Future(f).Done() }

// Then consumes the future, and has executor call callback with the result, exactly once.
//
// Each completion queue has a dispatcher, a goroutine that submits callbacks in the order of their
// results and exists only while there are some. A Submit that blocks delays that queue's later
// callbacks and nothing else. If executor is nil or Submit fails, the dispatcher makes the call
// itself. Closing a queue does not wait for its callbacks, so a callback may close it.
func (f Future) Then(executor Executor, callback func(Completion, error)) {
	if callback == nil {
		panic("verbena: Then with a nil callback")
	}
	completion.Future(f).Then(executor, func(result completion.Result) {
		var c Completion
		err := c.describe(&result)
		callback(c, err)
	})
}

// Discard consumes the future without its result. The request goes on.
func (f Future) Discard() { completion.Future(f).Discard() }

// IsZero reports whether f is the zero Future, which a failed or unsignalled post returns. Its
// other methods panic.
func (f Future) IsZero() bool { return completion.Future(f).IsZero() }
