//go:build linux

package cq_test

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/panjf2000/ants/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

// pending returns a receive, and what sends it a message with an immediate.
func pending(h *host, config *qp.Config) (f cq.Future, resolve func(imm uint32)) {
	a, b := h.Connect(h.QP(config), h.QP(nil))
	return h.Posted(a.Recv()), func(imm uint32) { h.Do(b.SendInline(nil, qp.Imm(imm))) }
}

func TestAFutureCanBePolledSelectedOnAndAwaitedAgain(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		cancelled, cancel := context.WithCancel(h.Ctx)
		queue := h.CQ(&cq.Config{Spin: -1})
		f, resolve := pending(h, &qp.Config{SendCQ: queue})
		interrupted := make(chan error)
		go func() {
			_, err := f.Wait(cancelled)
			interrupted <- err
		}()
		eventually(t, func() bool { return queue.Stats().Parks > 0 })
		cancel()
		require.ErrorIs(t, verbstest.Receive(t, interrupted), context.Canceled)

		done := f.Done()
		assert.False(t, f.Ready())
		resolve(5)
		verbstest.Receive(t, done)
		verbstest.Receive(t, f.Done())
		require.NoError(t, h.Device.Close())
		assert.True(t, f.Ready())
		c, err := f.Wait(cancelled)
		require.NoError(t, err, "a result wins over an ended context, and outlives its device")
		assert.EqualValues(t, 5, c.Imm)
	})
}

func TestAwaitNeverConsumesAndResultAlwaysDoes(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		cancelled, cancel := context.WithCancel(h.Ctx)
		cancel()
		f, resolve := pending(h, nil)
		require.ErrorIs(t, f.Await(cancelled), context.Canceled)
		resolve(5)
		require.NoError(t, errors.Join(f.Await(h.Ctx), f.Await(cancelled)))
		c, err := f.Result()
		require.NoError(t, err)
		assert.EqualValues(t, 5, c.Imm)
		assert.Panics(t, func() { _ = f.Await(h.Ctx) })

		failing, _ := pending(h, nil)
		require.NoError(t, h.Device.Close())
		require.NoError(t, failing.Await(h.Ctx), "the request's error is for Result")
		_, err = failing.Result()
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestAConsumedFuturePanicsAndSparesItsSuccessor(t *testing.T) {
	h := verbstest.Faulty(t)
	var set cq.Set[int]
	uses := map[string]func(cq.Future){
		"Wait":    func(f cq.Future) { _, _ = f.Wait(h.Ctx) },
		"Ready":   func(f cq.Future) { f.Ready() },
		"Done":    func(f cq.Future) { f.Done() },
		"Then":    func(f cq.Future) { f.Then(nil, func(cq.Completion, error) {}) },
		"Discard": cq.Future.Discard,
		"Add":     func(f cq.Future) { set.Add(f, 0) },
	}
	for _, consume := range []string{"Wait", "Then", "Discard", "Add"} {
		stale, resolve := pending(h, nil)
		resolve(1)
		eventually(t, stale.Ready)
		uses[consume](stale)
		successor, resolve := pending(h, nil)
		for name, use := range uses {
			assert.PanicsWithValue(t, "verbena: "+name+" of a Future that was already consumed", func() { use(stale) })
			assert.PanicsWithValue(t, "verbena: "+name+" of a zero Future", func() { use(cq.Future{}) })
		}
		resolve(2)
		assert.EqualValues(t, 2, h.Wait(successor).Imm)
	}
}

func newAnts(t *testing.T, options ...ants.Option) *ants.Pool {
	workers, err := ants.NewPool(1, options...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, workers.ReleaseTimeout(verbstest.Patience)) })
	return workers
}

func TestAFullPoolOfWorkersHoldsUpNoFuture(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		steps := make(chan string, 8)
		workers := newAnts(t, ants.WithPanicHandler(func(any) { steps <- "recovered" }))
		config := &qp.Config{SendCQ: h.CQ(nil)}
		a, b := h.Pair(config)
		exchange := func() cq.Future {
			received, err := b.Recv()
			sent, sendErr := a.SendInline(nil)
			assert.NoError(t, errors.Join(err, sendErr))
			sent.Discard()
			return received
		}
		never := h.Posted(a.Recv())

		exchange().Then(workers, func(cq.Completion, error) {
			exchange().Then(workers, func(cq.Completion, error) { panic("in a handler") })
			exchange().Then(workers, func(cq.Completion, error) {
				steps <- "blocking"
				_, err := never.Wait(h.Ctx)
				assert.ErrorIs(t, err, net.ErrClosed)
				steps <- "woken"
			})
			_, err := exchange().Wait(h.Ctx) // while the dispatcher waits for this very worker
			assert.NoError(t, err)
			steps <- "awaited"
		})
		// The pool may start a new worker before it has reported the panic of the last.
		assert.Equal(t, "awaited", verbstest.Receive(t, steps))
		assert.ElementsMatch(t, []string{"recovered", "blocking"}, []string{verbstest.Receive(t, steps), verbstest.Receive(t, steps)})

		exchange().Then(workers, func(cq.Completion, error) { steps <- "last" })
		other, resolve := pending(h, config)
		resolve(3)
		assert.EqualValues(t, 3, h.Wait(other).Imm)
		require.NoError(t, h.Device.Close())
		assert.Equal(t, []string{"woken", "last"}, []string{verbstest.Receive(t, steps), verbstest.Receive(t, steps)})
	})
}

func TestACallbackThatIsRefusedStillRunsAndMayCloseTheDevice(t *testing.T) {
	h := verbstest.Faulty(t)
	workers, release := newAnts(t, ants.WithNonblocking(true)), make(chan struct{})
	defer close(release)
	require.NoError(t, workers.Submit(func() { <-release }))
	f, resolve := pending(h, nil)
	resolve(4)
	results := make(chan []any)
	f.Then(workers, func(c cq.Completion, err error) { results <- []any{c.Imm, err, h.Device.Close()} })
	assert.Equal(t, []any{uint32(4), nil, nil}, verbstest.Receive(t, results))
}

func TestASetGivesFuturesAsTheyResolveOnAnyQueue(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		var set cq.Set[string]
		resolvers := map[string]func(uint32){}
		for _, label := range []string{"a", "b", "c"} {
			var f cq.Future
			f, resolvers[label] = pending(h, nil)
			set.Add(f, label)
		}
		cancelled, cancel := context.WithCancel(h.Ctx)
		cancel()
		_, _, err := set.Next(cancelled)
		require.ErrorIs(t, err, context.Canceled)

		for i, want := range []string{"c", "a", "b"} {
			assert.Equal(t, 3-i, set.Len())
			resolvers[want](uint32(i))
			label, c, err := set.Next(h.Ctx)
			assert.Equal(t, []any{want, uint32(i), nil}, []any{label, c.Imm, err})
		}
		_, _, err = set.Next(h.Ctx)
		require.ErrorContains(t, err, "empty")
	})
}

func TestASetLetsGoOfAQueueThatHasClosed(t *testing.T) {
	h, closed := verbstest.Faulty(t), verbstest.Faulty(t)
	queue := closed.CQ(&cq.Config{Spin: -1})
	first, _ := pending(closed, &qp.Config{SendCQ: queue})
	second, resolve := pending(h, nil)
	var set cq.Set[int]
	set.Add(first, 1)
	set.Add(second, 2)
	require.NoError(t, closed.Device.Close())
	_, _, err := set.Next(h.Ctx)
	require.ErrorIs(t, err, net.ErrClosed)

	brief, cancel := context.WithTimeout(h.Ctx, time.Millisecond)
	defer cancel()
	_, _, err = set.Next(brief)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Zero(t, queue.Stats().Parks, "waiting on a closed queue would spin")
	resolve(0)
	label, _, err := set.Next(h.Ctx)
	assert.Equal(t, []any{2, nil}, []any{label, err})
	_, _, err = set.Next(h.Ctx)
	require.ErrorIs(t, err, cq.ErrEmptySet)
}
