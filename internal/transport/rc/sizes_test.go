//go:build linux

package rc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A shape is what a link's sizes come to, seen from outside.
type shape struct {
	depth, slots, cqEntries int
	limits                  transport.Limits
}

func shapeOf(t *testing.T, s setup) shape {
	n, a, _ := newPair(t, s)
	got := shape{depth: 1, slots: n.slots(), cqEntries: a.Queue.CQ().Entries(), limits: a.Limits} // Room keeps one slot back
	a.Push(transport.Now, func() {
		for ; a.Link.Room(); got.depth++ {
			a.Link.Next(wire.KindCredit, 0)
		}
	})
	a.Flush() // the device takes them all
	return got
}

func TestSizesFollowTheLinksSpeed(t *testing.T) {
	slow := shapeOf(t, setup{})
	require.Equal(t, shape{
		depth: minSendDepth, slots: usualSlots + 1, cqEntries: smallCQ,
		limits: transport.Limits{Window: minWindowLimit, Frames: usualSlots, Growth: minWindowGrowth},
	}, slow)
	require.Equal(t, slow, shapeOf(t, setup{gbps: 1}))

	fast := shapeOf(t, setup{gbps: fastGbps})
	require.GreaterOrEqual(t, fast.depth*typicalFrame, min(fastGbps/8*int(linkDelay), maxSendDepth*typicalFrame))
	require.Greater(t, fast.depth, slow.depth)
	require.Greater(t, fast.slots, slow.slots)
	require.Greater(t, fast.limits.Window, slow.limits.Window)
	require.Greater(t, fast.limits.Growth, slow.limits.Growth)
	require.Equal(t, largeCQ, fast.cqEntries)
	require.LessOrEqual(t, fast.limits.Frames, fast.slots, "one sender must not empty the receive queue")

	fastest := shapeOf(t, setup{gbps: 100 * fastGbps})
	require.Equal(t, maxSendDepth, fastest.depth)
	require.Equal(t, maxWindowLimit, fastest.limits.Window)
}

func TestSizesFollowThePinnedLimit(t *testing.T) {
	require.Equal(t, largeCQ, shapeOf(t, setup{gbps: fastGbps, maxPinned: roomyPinned}).cqEntries)
	for _, limit := range []int{MinPinned, roomyPinned - 1} {
		got := shapeOf(t, setup{gbps: fastGbps, maxPinned: limit})
		require.Equal(t, shapeOf(t, setup{maxPinned: limit}), got, "deep queues are not affordable")
		require.LessOrEqual(t, got.slots*slotSize, limit/2)
	}
}

func TestSizesKeepToTheDevicesLimits(t *testing.T) {
	got := shapeOf(t, setup{gbps: fastGbps, model: func(m *soft.Model) {
		m.Attr.MaxQPDepth, m.Attr.MaxSRQDepth, m.Attr.MaxCQEntries = 12, 10, 100
	}})
	require.Equal(t, 12, got.depth)
	require.Equal(t, 100, got.cqEntries)
	require.LessOrEqual(t, got.slots, 10)
}

func TestSizesAlwaysLeaveRoomToWork(t *testing.T) {
	small := driver.DeviceAttr{MaxQPDepth: 4, MaxSRQDepth: 4, MaxCQEntries: 8}
	large := driver.DeviceAttr{MaxQPDepth: 1 << 15, MaxSRQDepth: 1 << 15, MaxCQEntries: 1 << 22}
	for _, kind := range []wire.Transport{wire.RDMA, wire.SHM, wire.TCP} {
		for _, attr := range []driver.DeviceAttr{small, large} {
			for pinned := MinPinned; pinned <= defaultPinned; pinned *= 4 {
				for _, shards := range []int{1, 3, 64} {
					s := sizesFor(kind, attr, fastGbps, pinned, shards)
					about := []any{"%s, %d pinned, %d shards: %+v", kind, pinned, shards, s}
					require.GreaterOrEqual(t, s.baseSlots, minSlots, about...)
					require.LessOrEqual(t, s.baseSlots, s.slotCapacity, about...)
					require.LessOrEqual(t, 2*s.slotCapacity, s.cqEntries, about...)
					require.LessOrEqual(t, s.slotCapacity*slotSize, max(pinned/shards/2, minSlots*slotSize), about...)
					require.GreaterOrEqual(t, s.stagingSlots*slotSize, 2*wire.MaxFrame, about...)
				}
			}
		}
	}
}
