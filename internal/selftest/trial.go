package selftest

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// maxGrace is how long a trial that has failed gets to tear down before it is abandoned. It is less
// than the time for which the next one waits for its turn at the server.
const maxGrace = 3 * time.Second

// answerTime is how much of that the other end gets to answer a failure.
const answerTime = maxGrace / 3

// A trial is one end of one check. As with testing.T, a failure ends the goroutine that reports it.
type trial struct {
	ctx    context.Context // ends with the first failure at either end, or at the time limit
	cancel context.CancelCauseFunc
	failed atomic.Bool
	limit  atomic.Int64 // a time.Duration; a short one shortens the grace too

	doing, theyDo atomic.Pointer[string] // for the report of a hang
	peer          atomic.Pointer[peer]   // nil until join
	pollUntil     func(done func() bool) // if not nil, how to wait for the peer, whose requests a device must answer
	cleanups      []func()
	background    sync.WaitGroup
}

// A hangError says what each end was doing when the time ran out.
type hangError struct {
	after        time.Duration
	ours, theirs *string
}

func (e *hangError) Error() string {
	text := fmt.Sprintf("timed out after %v, while %s", e.after, *e.ours)
	if e.theirs != nil {
		text += "; the server was " + *e.theirs
	}
	return text
}

// attempt runs body on a goroutine of its own. Nothing can interrupt a call into a driver, so a body
// that outstays its failure or its time is abandoned; it must therefore share no memory with the caller.
func attempt[T any](ctx context.Context, limit time.Duration, body func(*trial) T) (result T, err error) {
	t := new(trial)
	t.ctx, t.cancel = context.WithCancelCause(ctx)
	defer t.cancel(nil)
	defer t.hangUp()
	t.note("starting")
	t.limit.Store(int64(limit))
	defer time.AfterFunc(limit, func() { t.cancel(&hangError{limit, t.doing.Load(), t.theyDo.Load()}) }).Stop()

	var value T
	done := make(chan struct{})
	go func() {
		defer close(done)
		t.isolate(func() { value = body(t) })
		t.finish()
	}()
	select {
	case <-done:
	case <-t.ctx.Done():
		select {
		case <-done:
		case <-time.After(min(time.Duration(t.limit.Load()), maxGrace)):
			return result, t.verdict()
		}
	}
	if t.failed.Load() {
		return result, t.verdict()
	}
	return value, nil
}

// finish undoes what the body made, and learns whether the other end could too.
func (t *trial) finish() {
	t.background.Wait()
	if p := t.peer.Load(); p != nil && t.failed.Load() {
		select { // tearing down first would give the other end failures of its own
		case <-p.ended:
		case <-time.After(answerTime):
		}
	}
	for _, cleanup := range slices.Backward(t.cleanups) {
		t.isolate(cleanup)
	}
	if t.peer.Load() != nil && !t.failed.Load() {
		t.isolate(t.meet)
	}
}

// isolate runs f, and returns however that ends.
func (t *trial) isolate(f func()) {
	var running sync.WaitGroup
	running.Go(func() { t.catch(f) })
	running.Wait()
}

// spawn runs f beside the body, which may call wait. F must end with t.ctx, and register no cleanup.
func (t *trial) spawn(f func()) { t.background.Go(func() { t.catch(f) }) }

// wait returns once everything that was spawned has succeeded.
func (t *trial) wait() {
	t.background.Wait()
	if t.failed.Load() {
		runtime.Goexit()
	}
}

func (t *trial) catch(f func()) {
	defer func() {
		if p := recover(); p != nil {
			t.record(fmt.Errorf("panic while %s: %v", *t.doing.Load(), p))
		}
	}()
	f()
}

// note says what the trial does next, in words that read on from "while".
func (t *trial) note(format string, args ...any) { t.doing.Store(new(fmt.Sprintf(format, args...))) }

func (t *trial) record(err error) {
	t.cancel(err)
	if p := t.peer.Load(); !t.failed.Swap(true) && p != nil {
		p.complain(context.Cause(t.ctx))
	}
}

func (t *trial) fail(err error) {
	t.record(err)
	runtime.Goexit()
}

// failf fails with the latest note before the text.
func (t *trial) failf(format string, args ...any) {
	t.fail(fmt.Errorf("%s: %w", *t.doing.Load(), fmt.Errorf(format, args...)))
}

func (t *trial) must(err error) {
	if err != nil {
		t.failf("%w", err)
	}
}

// own takes the results of a constructor, and closes the object when the body has ended.
func (t *trial) own(object io.Closer, err error) {
	t.must(err)
	t.cleanup(func() {
		t.note("closing a %T", object)
		t.must(object.Close())
	})
}

func (t *trial) cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

// same fails at the first byte that differs.
func (t *trial) same(got, want []byte) {
	if len(got) != len(want) {
		t.failf("%d bytes arrived, and not %d", len(got), len(want))
	}
	if string(got) == string(want) {
		return
	}
	for i := range got {
		if got[i] != want[i] {
			t.failf("byte %d is %#02x, and not %#02x", i, got[i], want[i])
		}
	}
}
