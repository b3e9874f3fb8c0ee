//go:build linux

package rc

import (
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// postedBytes is the memory of the receives that the node's links have posted.
func (n *node) postedBytes() (bytes int) {
	n.shard.eachContext(func(c *deviceContext) {
		c.eachLink(func(l *Link) {
			for _, block := range l.own.blocks {
				if block != nil {
					bytes += len(block.Bytes())
				}
			}
		})
	})
	return bytes
}

func flood(from, to *transporttest.End, count, size int) {
	for i := range count {
		from.Send(from.Alloc(pattern(i, size)))
	}
	for i := range count {
		to.Expect(i, size)
	}
}

func TestOwnReceivesGrowWithTheTrafficAndShrinkWhenItEnds(t *testing.T) {
	const idle = idleReceives * wire.ShortReceive
	n := newNode(t, setup{gbps: fastGbps, model: withoutSRQ})
	peer := newNode(t, setup{gbps: fastGbps})
	a, b := connect(n, peer)
	require.LessOrEqual(t, n.postedBytes(), idle, "a new link")
	for size, least := range map[int]int{300: maxShortReceives / 2 * wire.ShortReceive, wire.MaxPayload: fastOwnDepth / 2 * slotSize} {
		flood(b, a, 400, size)
		b.Flush()
		require.GreaterOrEqual(t, n.postedBytes(), least)
		n.shard.Tidy()
		n.shard.Tidy()
		require.Eventually(t, func() bool { return n.postedBytes() <= idle }, transporttest.Patience, time.Millisecond)
	}
	n.shard.Tidy()
	require.LessOrEqual(t, n.slots(), minSlots+maxShortReceives)
}

func TestFrameCreditKeepsASenderFromFindingNoReceive(t *testing.T) {
	n := newNode(t, setup{model: withoutSRQ})
	peer := newNode(t, setup{})
	a, b := connect(n, peer)
	const count = 20
	a.Frozen(func() {
		for i := range count {
			b.Send(b.Alloc(pattern(i, 1000)))
		}
		b.Push(transport.Now, func() {})
		require.GreaterOrEqual(t, b.Stats().Unsent, count-idleReceives)
	})
	for i := range count {
		a.Expect(i, 1000)
	}
	for _, size := range []int{300, wire.ShortReceive - wire.TrailerSize, wire.ShortReceive - wire.TrailerSize + 1, wire.MaxPayload, 0} {
		flood(b, a, 100, size)
	}
	require.Zero(t, peer.faults.Counts().RNRRetries)
}

func TestLinksTakeTurnsAtTheLastLongReceives(t *testing.T) {
	const links, rounds = 12, 5
	scarce := setup{model: withoutSRQ, maxPinned: MinPinned}
	nodes := [2]*node{newNode(t, scarce), newNode(t, scarce)}
	var ends [links][2]*transporttest.End
	for i := range ends {
		ends[i][0], ends[i][1] = connect(nodes[0], nodes[1])
	}
	for _, n := range nodes {
		n.refusePinning()
	}
	for round := range rounds {
		for _, pair := range ends {
			for _, end := range pair {
				end.Send(end.Foreign(pattern(round, wire.MaxPayload)))
			}
		}
	}
	for _, pair := range ends {
		for _, end := range pair {
			for round := range rounds {
				end.Expect(round, wire.MaxPayload)
			}
		}
	}
}

func TestAPeerThatKeepsLongReceivesFromOthersIsGivenUp(t *testing.T) {
	n := newNode(t, setup{model: withoutSRQ, maxPinned: MinPinned})
	held, hoarder := connect(n, newNode(t, setup{}))
	receiver, sender := connect(n, newNode(t, setup{}))
	flood(hoarder, held, 20, 5000)
	n.faults.LimitMemlock(0)
	var stock *receiveStock
	hoarder.Frozen(func() {
		n.shard.eachContext(func(c *deviceContext) { stock = c.stock })
		stock.whileSteady(func(int) { // the hoarder has all that there is
			stock.release(0)
			stock.capacity, stock.patience = stock.owned, 0
			require.Positive(t, stock.owned)
		})
		sender.Send(sender.Alloc(pattern(1, 5000)))
		require.Eventually(t, func() bool {
			stock.tidy()
			return held.Link.(*sendQueue).failure.Stopping()
		}, transporttest.Patience, time.Millisecond)
		require.ErrorContains(t, held.AwaitFreed(), "that other connections wait for")
		receiver.Expect(1, 5000)
	})
}

func TestBusyLinksLeaveMemoryForNewOnes(t *testing.T) {
	n, peer := newNode(t, setup{model: withoutSRQ, maxPinned: 2 * MinPinned}), newNode(t, setup{})
	for range 16 {
		a, b := connect(n, peer)
		flood(b, a, 150, 300)
	}
}

func TestATeardownWaitsForItsFlushedReceives(t *testing.T) {
	n := newNode(t, setup{model: func(m *soft.Model) { withoutSRQ(m); likeMellanox(m) }})
	a, b := connect(n, newNode(t, setup{}))
	flood(b, a, 2, 300) // the peer has credit now
	n.faults.DelayCompletions(soft.RecvCompletions, 50*time.Millisecond)
	b.Send(b.Alloc(pattern(7, 300)))
	b.Flush()
	a.Link.Abort(transport.Definite, errors.New("given up"))
	require.Error(t, a.AwaitFreed())
	a.Expect(7, 300) // destroying the queue pair sooner would have dropped its completion
	require.Equal(t, minSlots, n.slots())
}

func TestALinkIsRefusedWhenTheCompletionQueueIsFull(t *testing.T) {
	n := newNode(t, setup{model: func(m *soft.Model) { withoutSRQ(m); m.Attr.MaxCQEntries = 4 * idleReceives }})
	peer := newNode(t, setup{})
	a, b := connect(n, peer)
	connect(n, peer)
	_, err := n.shard.NewLink(Path{Transport: wire.RDMA, Local: n.candidates()[0], Remote: peer.candidates()[0], FrameCredit: true})
	require.ErrorIs(t, err, errNoEntries)
	flood(b, a, 50, 5000)
	flood(a, b, 50, 5000)
}

func TestFrameCreditFollowsAnnouncementsAcrossTheWrap(t *testing.T) {
	const start = math.MaxUint32 - 2
	c := frameCredit{limited: true, next: start, posted: start, reclaimed: start}
	announce := func(s wire.Signal) error {
		parsed, ours := wire.ParseSignal(s.Immediate(1<<10+5), 5, c.next)
		require.True(t, ours)
		return c.announce(parsed)
	}
	short, long := &request{op: driver.OpSend}, &request{op: driver.OpSend}
	long.Body = make([]byte, wire.ShortReceive)
	require.Zero(t, c.covers(short, 1))

	require.NoError(t, announce(wire.Signal{Posted: 2, Long: 3}))
	require.Equal(t, [3]int{5, 2, 0}, [3]int{c.left(), c.shortAhead(), c.unwanted()})
	require.Equal(t, [2]int{1, 0}, [2]int{c.covers(short, 1), c.covers(long, 1)})
	c.spend([]driver.SendWR{{Op: driver.OpSend}, {Op: driver.OpRead}, {Op: driver.OpSendImm}})
	require.Equal(t, 1, c.covers(long, 1))

	require.NoError(t, announce(wire.Signal{Kind: wire.SignalReclaim, Posted: 3}))
	require.Equal(t, 4, c.unwanted())
	require.ErrorIs(t, announce(wire.Signal{Posted: 2}), wire.ErrProtocol, "receives cannot be taken back")
	require.ErrorIs(t, announce(wire.Signal{Posted: wire.MaxReceives + 1}), wire.ErrProtocol)
	_, ours := wire.ParseSignal(wire.Signal{}.Immediate(4), 5, 0)
	require.False(t, ours, "an earlier link's")
}

func TestASignalThatMakesNoSenseEndsOnlyItsLink(t *testing.T) {
	for _, signal := range []wire.Signal{{Kind: wire.SignalWantLong}, {Kind: wire.SignalPosted, Posted: 9}} {
		n, peer := newNode(t, setup{}), newNode(t, setup{})
		a, b := connect(n, peer)
		other, otherPeer := connect(n, peer)
		q, _ := b.Link.(*sendQueue)
		b.Locked(func() {
			_, err := q.framer.qp.PostSend([]driver.SendWR{{Op: driver.OpSendImm, Imm: signal.Immediate(q.framer.peerID)}})
			require.NoError(t, err)
		})
		require.ErrorIs(t, a.AwaitFreed(), wire.ErrProtocol)
		flood(otherPeer, other, 1, 300)
	}
}
