package transporttest

import (
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// Expose opens view to the peer, after a pin if the link asks for one, and waits until it is open.
func (e *End) Expose(view mem.View, use transport.Use) (exposure transport.Exposure) {
	e.t.Helper()
	e.withPin(view, use, func(pin transport.Pin) bool {
		exposure = e.Remote.Expose(view, use, pin)
		return exposure != nil
	})
	e.Flush()
	return exposure
}

// Invalidate closes exposed memory, and waits until that has taken effect.
func (e *End) Invalidate(exposure transport.Exposure) {
	e.t.Helper()
	done := false
	e.Push(transport.Now, func() {
		e.Remote.Invalidate(exposure, func() {
			e.record.checkLocked("the callback of Invalidate")
			done = true
			e.record.notify()
		})
	})
	e.Await("the invalidation", func() bool { return done })
}

// Post gives op a number and a future, and posts it, after a pin if the link asks for one. It takes
// the local view.
func (e *End) Post(op transport.Operation) (number uint32) {
	e.t.Helper()
	e.lastOperation++
	op.Message, op.Future = e.lastOperation, e.Queue.NewFuture()
	e.withPin(op.Local, transport.Use{}, func(pin transport.Pin) bool { return e.Remote.Post(op, pin) })
	return op.Message
}

func (e *End) withPin(view mem.View, use transport.Use, try func(transport.Pin) bool) {
	e.t.Helper()
	var accepted bool
	if e.Push(transport.Now, func() { accepted = try(nil) }); accepted {
		return
	}
	pin, err := e.Remote.Pin(view, use)
	require.NoError(e.t, err)
	require.Equal(e.t, len(view.Data), pin.Len(), "the bytes pinned")
	e.Push(transport.Now, func() { accepted = try(pin) })
	require.True(e.t, accepted, "the link refused its own pin")
}

// NextOutcome waits for the oldest call of Handler.Completed that the test has not seen.
func (e *End) NextOutcome() (o Outcome) {
	e.t.Helper()
	r := &e.record
	e.Await("an outcome", func() bool { return len(r.outcomes) > 0 })
	e.Locked(func() { o, r.outcomes = r.outcomes[0], r.outcomes[1:] })
	return o
}

// Do posts op and waits for its outcome. The local view stays the caller's.
func (e *End) Do(op transport.Operation) Outcome {
	e.t.Helper()
	op.Local.Block.Ref(1)
	number := e.Post(op)
	outcome := e.NextOutcome()
	require.Equal(e.t, number, outcome.Number)
	return outcome
}
