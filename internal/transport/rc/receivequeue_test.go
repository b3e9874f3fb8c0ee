//go:build linux

package rc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestReceiveSlotsGrowWhenTheyRunLowAndFadeAgain(t *testing.T) {
	n, receiver, sender := newPair(t, setup{gbps: fastGbps})
	usual := n.slots()
	var limit int
	for len(n.nic.limits) > 0 {
		limit = <-n.nic.limits
	}
	require.Positive(t, limit)
	send := func() { sender.Push(transport.Now, func() { sender.Link.Next(wire.KindCredit, 0) }) }

	n.faults.HoldCompletions(soft.RecvCompletions)
	low := usual - limit + 1
	for range low {
		send()
	}
	require.Greater(t, await(t, "a new limit", n.nic.limits), limit)
	require.Equal(t, 2*usual, n.slots())
	n.faults.ReleaseCompletions()
	for range low {
		receiver.NextFrame()
	}

	useEverySlot := func() {
		for range 2*usual + maxRepost {
			send()
			receiver.NextFrame()
		}
	}
	n.shard.Tidy()
	useEverySlot()
	require.Equal(t, 2*usual, n.slots(), "the queue ran low since the tidying before")
	for range 32 {
		n.shard.Tidy()
	}
	useEverySlot()
	require.Equal(t, usual, n.slots())
}

// countLent sends messages one at a time, and returns how many arrived in their receive slots.
func countLent(t *testing.T, n *node, sender, receiver *transporttest.End, count, size int) (lent int) {
	for i := range count {
		sender.Send(sender.Alloc(pattern(i, size)))
		f := receiver.NextFrame()
		require.Equal(t, pattern(i, size), f.Payload)
		if !f.Copied {
			lent++
		}
		require.Positive(t, n.slots()) // which also waits for a refill
	}
	return lent
}

func TestHalfTheReceiveSlotsAreNeverLent(t *testing.T) {
	n, receiver, sender := newPair(t, setup{maxPinned: 4 * MinPinned})
	usual := n.slots()
	n.refusePinning()
	receiver.KeepBlocks()
	require.GreaterOrEqual(t, countLent(t, n, sender, receiver, 2*usual, slotSize/2), usual/2)
	require.Equal(t, usual/2, n.slots())
	require.Zero(t, countLent(t, n, sender, receiver, usual, slotSize/2))

	receiver.ReleaseBlocks()
	require.Equal(t, usual, countLent(t, n, sender, receiver, usual, slotSize/2))
}

func TestShortMessagesStopKeepingSlotsAtTheLendLimit(t *testing.T) {
	n, receiver, sender := newPair(t, setup{})
	limit := lendLimit(short, connSlots)
	receiver.KeepBlocks()
	require.Equal(t, limit, countLent(t, n, sender, receiver, 3*limit, short))
	require.Equal(t, 4, countLent(t, n, sender, receiver, 4, wire.MaxPayload), "long messages fill their slots")

	receiver.ReleaseBlocks()
	require.Equal(t, 3*limit, countLent(t, n, sender, receiver, 3*limit, short), "a reader that keeps up")
}
