package transporttest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var flowCases = []testCase{
	{"room runs out and comes back", roomComesBack},
	{"next succeeds without room", nextSucceedsWithoutRoom},
	{"last is open until it leaves", lastIsOpenUntilItLeaves},
	{"tickets are reached in order", ticketsAreReachedInOrder},
	{"held-back frames need no further call", heldBackFramesLeave},
	{"shrink loses nothing", shrinkLosesNothing},
}

// fillQueue queues numbered frames until there is no room, and returns how many.
func (e *End) fillQueue() (count int) {
	for ; e.Link.Room(); count++ {
		require.Less(e.t, count, 1<<15, "room never runs out")
		transport.SendControl(e.Link, wire.KindDone, 0, controlFor(count))
	}
	return count
}

func (e *End) expectNumbered(count int) {
	for n := range count {
		require.Equal(e.t, controlFor(n), e.NextFrame().Control)
	}
}

func roomComesBack(t *testing.T, a, b *End) {
	for range 3 {
		var count int
		a.Push(transport.Now, func() { count = a.fillQueue() })
		require.Positive(t, count)
		b.expectNumbered(count)
		a.Await("room", a.Link.Room) // only Progress ends this wait
	}
}

func nextSucceedsWithoutRoom(_ *testing.T, a, b *End) {
	var count int
	a.Push(transport.Now, func() {
		count = a.fillQueue()
		for range 3 * count {
			transport.SendControl(a.Link, wire.KindDone, 0, controlFor(count))
			count++
		}
	})
	b.expectNumbered(count)
}

func lastIsOpenUntilItLeaves(t *testing.T, a, b *End) {
	a.Push(transport.Now, func() {
		require.Nil(t, a.Link.Last())
		a.Link.Next(wire.KindCredit, 0)
		pack := a.Link.Next(wire.KindPack, 0)
		require.Same(t, pack, a.Link.Last())
		a.queueTiny(Pattern(0, 10))
		a.queueTiny(Pattern(1, 20))
		require.Same(t, pack, a.Link.Last())
	})
	b.Expect(0, 10)
	b.Expect(1, 20)
	require.Nil(t, locked(a, a.Link.Last))
}

func ticketsAreReachedInOrder(t *testing.T, a, _ *End) {
	for range 50 {
		var first, second transport.Ticket
		a.Push(transport.Now, func() {
			first, second = a.queueMarker(), a.queueMarker()
			require.False(t, a.Link.Reached(first), "before it has left")
		})
		a.Await("the second ticket", func() bool { return a.Link.Reached(second) })
		a.Locked(func() { require.True(t, a.Link.Reached(first)) })
	}
}

// burst sends up to count messages, as long as there is room, and returns how many.
func (e *End) burst(count int, send func(n int)) (sent int) {
	for ; sent < count && locked(e, e.Link.Room); sent++ {
		send(sent)
	}
	return sent
}

func heldBackFramesLeave(_ *testing.T, a, b *End) {
	senders := map[int]func([]byte){
		16:  a.SendTiny,
		600: func(payload []byte) { a.Send(a.Registered(payload)) },
	}
	for size, send := range senders {
		for _, count := range []int{1, 5, 37, 101} {
			a.Frozen(func() { count = a.burst(count, func(n int) { send(Pattern(n, size)) }) })
			for n := range count {
				b.Expect(n, size)
			}
			a.Await("room", a.Link.Room)
		}
	}
}

func shrinkLosesNothing(_ *testing.T, a, b *End) {
	for n := range 40 {
		view := a.Registered(Pattern(n, 2000))
		a.Push(transport.Soon, func() {
			a.queue(wire.KindData, nil, view)
			a.Link.Shrink()
		})
	}
	for n := range 40 {
		b.Expect(n, 2000)
	}
}
