//go:build linux

package shm

import (
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	pattern = transporttest.Pattern
	nonce   = pattern(0, wire.NonceSize)
)

// A node is a shard with a reactor of its own. When the test is over, it must have nothing left.
type node struct {
	*Shard
	t     *testing.T
	close func() error
}

func newNode(t *testing.T, policy Policy, maxLent int) *node {
	r, err := reactor.New()
	require.NoError(t, err)
	s, err := Open(packet.Config{Reactor: r, Report: func(err error) { assert.NoError(t, err) }}, policy, maxLent)
	require.NoError(t, err)
	n := &node{Shard: s, t: t, close: sync.OnceValue(func() error { return errors.Join(s.Close(), r.Close()) })}
	t.Cleanup(func() {
		require.NoError(t, n.close())
		require.Zero(t, n.usage())
		require.Zero(t, s.budget.used.Load())
	})
	return n
}

func plainNode(t *testing.T) *node { return newNode(t, Policy{}, 0) }

func (n *node) usage() (usage transport.Usage) {
	n.AddStats(new(transport.Counters), &usage)
	return usage
}

func (n *node) meeting() []byte {
	meeting, err := n.Listen()
	require.NoError(n.t, err)
	return meeting
}

// An end is one side of a connection.
type end struct {
	*transporttest.End
	link *Link
}

func (n *node) start(link *Link, err error) end {
	require.NoError(n.t, err)
	e := end{transporttest.NewEnd(n.t, link.Parts()), link}
	require.NoError(n.t, link.Start(e.Handler()))
	return e
}

func connect(from, to *node) (a, b end) {
	a = from.start(from.Dial(to.meeting(), nonce, false))
	b = to.start(to.Accept(a.link.Join(), nonce, false))
	dialled, accepted := transporttest.SocketPair(from.t)
	require.NoError(from.t, errors.Join(a.link.TakeSocket(dialled), b.link.TakeSocket(accepted)))
	return a, b
}

// lend sends a view as a loan.
func (e end) lend(view mem.View) {
	e.Await("room", e.Link.Room)
	e.Push(transport.Now, func() {
		f := e.Link.Next(wire.KindData, len(view.Data))
		f.Lend, f.Views = true, append(f.Views, view)
	})
}

// writeRaw publishes a record that need not make sense.
func (e end) writeRaw(kind recordType, record []byte) {
	out := &e.link.peer.out
	e.Locked(func() {
		if room := out.ring.reserve(len(record), 0); room != nil {
			out.ring.publish(kind, copy(room, record))
			out.bell.ring()
		}
	})
}

func (e end) abort() {
	e.Link.Abort(transport.Definite, errors.New("aborted"))
	_ = e.AwaitFreed()
}

func requireWorking(a, b end) {
	a.SendTiny(pattern(1, 10))
	b.Expect(1, 10)
	b.SendTiny(pattern(2, 10))
	a.Expect(2, 10)
}
