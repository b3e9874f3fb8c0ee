//go:build linux

package proto

import (
	"errors"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/fake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const testWindow = 64 << 20

var errNoMemory = errors.New("no memory")

// An end is one side of a rendezvous, with the test in the place of package session. It is its own
// Pinner and Allocator, and puts their work off until the test runs it.
type end struct {
	t    require.TestingT
	far  *end
	link fake.Link
	peer Peer

	inbox     Inbox
	inbounds  Inbounds
	outbounds Outbounds

	// These choose what becomes of an allocation. Nil is no.
	allocatesLate, allocationFails func() bool

	travelling []wire.Frame // to the far end
	chores     []func()
	budget     int // bytes taken
	sent       []*message
	delivered  int // how many of the far end's messages have been received or passed over
}

// A message is what an end has sent.
type message struct {
	seed, size int
	verdict    *Verdict // nil unless it is lazy
	refused    bool     // by its receiver, which its sender may not know yet
}

func (m *message) header() []byte { return noise.Bytes(100+m.seed, m.seed%3*100) }
func (m *message) failed() bool   { return m.refused || m.verdict != nil && m.verdict.Err != nil }

type noSignal struct{}

func (noSignal) Broadcast() {}

func newEnds(t require.TestingT, memory *fake.Memory, pullAhead bool) (a, b *end) {
	a, b = &end{t: t}, &end{t: t}
	a.far, b.far = b, a
	for _, e := range []*end{a, b} {
		e.link.Memory = memory
		e.peer = Peer{Link: &e.link, Remote: &e.link.Remote, Closing: new(Closing), Pinner: e, PullAhead: pullAhead}
		e.inbox.MaxMessage = wire.MaxMessage
		e.inbox.Credit.Init(testWindow, 0)
		e.inbounds.Init(&e.peer, &e.inbox, e)
		e.outbounds.Init(&e.peer)
	}
	return a, b
}

func (e *end) PinLater(view mem.View, use transport.Use, done func(transport.Pin, error) bool) {
	view.Block.Ref(1)
	e.chores = append(e.chores, func() {
		defer view.Block.Unref()
		pin, err := e.link.Remote.Pin(view, use)
		used := done(pin, err)
		require.Equal(e.t, err == nil && pin.(*fake.Pin).Spent, used, "whether the pin was used")
	})
}

func (e *end) Allocate(id uint32, n, budgeted int) *mem.Block {
	e.budget += budgeted
	if e.allocatesLate == nil || !e.allocatesLate() {
		block, err := e.AllocateNow(n)
		require.NoError(e.t, err)
		return block
	}
	e.chores = append(e.chores, func() {
		var block *mem.Block
		failure := errNoMemory
		if budgeted == 0 || e.allocationFails == nil || !e.allocationFails() { // for an eager one it would end the connection
			block, failure = e.AllocateNow(n)
		}
		e.far.sent[id-1].refused = failure != nil
		taken, err := e.inbounds.Allocated(id, block, failure)
		require.NoError(e.t, err)
		if !taken {
			e.budget -= budgeted
		}
		if !taken && block != nil {
			block.Unref()
		}
	})
	return nil
}

func (e *end) AllocateNow(n int) (*mem.Block, error) { return e.link.Memory.AllocPlain(n) }
func (e *end) Forget(_ uint32, budgeted int)         { e.budget -= budgeted }

// send announces a message whose parts have these sizes.
func (e *end) send(lazy bool, parts ...int) *message {
	m := &message{seed: len(e.sent)}
	for _, n := range parts {
		m.size += n
	}
	if lazy {
		m.verdict = &Verdict{Signal: noSignal{}}
	}
	var views []mem.View
	rest := noise.Bytes(m.seed, m.size)
	for _, n := range parts {
		views, rest = append(views, e.link.Memory.View(rest[:n])), rest[n:]
	}
	e.outbounds.Announce(m.header(), views, m.size, 0, m.verdict)
	e.sent = append(e.sent, m)
	return m
}

// onWire gives the frames that the far end has yet to handle.
func (e *end) onWire() []wire.Frame {
	e.link.Push(transport.Now)
	e.travelling = append(e.travelling, e.link.Take()...)
	return e.travelling
}

// Each of the steps below reports whether there was anything to do.

func (e *end) passFrame() bool {
	if len(e.onWire()) == 0 {
		return false
	}
	f := e.travelling[0]
	e.travelling = e.travelling[1:]
	if f.Kind == wire.KindPull || f.Kind == wire.KindDone {
		require.NoError(e.t, e.far.outbounds.Receive(&f))
	} else {
		require.NoError(e.t, e.far.inbounds.Receive(&f))
	}
	require.LessOrEqual(e.t, e.far.link.Remote.Exposed(), maxOffers*e.far.outbounds.Len())
	return true
}

func (e *end) finishRead() bool {
	if e.link.Remote.Reads() == 0 {
		return false
	}
	op, err := e.link.Remote.FinishRead(&e.far.link.Remote)
	require.NoError(e.t, err)
	e.inbounds.Fetched(op.Message, true)
	return true
}

func (e *end) runChore(i int) bool {
	if len(e.chores) == 0 {
		return false
	}
	i %= len(e.chores)
	chore := e.chores[i]
	e.chores = slices.Delete(e.chores, i, i+1)
	chore()
	return true
}

// receive asks for the first message, or takes it and checks that it is the one that is due.
func (e *end) receive() bool {
	if e.inbox.AwaitsReader() {
		e.inbounds.Ask()
		return true
	}
	if !e.inbox.Ready() {
		return false
	}
	got, size := e.inbox.Take()
	defer got.Release()
	e.inbox.Credit.Publish()
	e.passFailed()
	require.Less(e.t, e.delivered, len(e.far.sent), "a message came that failed, or came twice")
	want := e.far.sent[e.delivered]
	e.delivered++
	require.True(e.t, want.verdict == nil || want.verdict.Settled, "delivered without a commit")
	require.Equal(e.t, want.size, size)
	require.Equal(e.t, string(want.header()), string(got.Header()))
	require.True(e.t, noise.Matches(got.Bytes(), want.seed), "wrong bytes in message %d", want.seed)
	return true
}

func (e *end) passFailed() {
	for e.delivered < len(e.far.sent) && e.far.sent[e.delivered].failed() {
		e.delivered++
	}
}

func (e *end) anyStep() bool { return e.passFrame() || e.finishRead() || e.runChore(0) || e.receive() }

// finish runs both ends until nothing moves, and requires that nothing is left then.
func (e *end) finish() {
	for steps := 0; e.anyStep() || e.far.anyStep(); steps++ {
		require.Less(e.t, steps, 100_000, "the ends go round in circles")
	}
	for _, e := range []*end{e, e.far} {
		for _, m := range e.sent {
			require.True(e.t, m.verdict == nil || m.verdict.Settled && m.failed() == (m.verdict.Err != nil), "the verdict on message %d", m.seed)
		}
		e.passFailed()
		require.Equal(e.t, len(e.far.sent), e.delivered, "messages delivered or failed")
		require.Zero(e.t, e.inbox.Len()+e.inbounds.Len()+e.outbounds.Len(), "messages left")
		require.Zero(e.t, e.link.Remote.Exposed(), "exposures left")
		require.Zero(e.t, e.outbounds.held, "bytes that count as held")
		require.Zero(e.t, e.budget, "budget taken")
		require.Equal(e.t, e.inbox.Credit.arrived, e.inbox.Credit.consumed, "credit consumed")
	}
	require.Zero(e.t, e.link.Memory.Stats().Blocks, "blocks in use")
}
