package transporttest

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var frameCases = []testCase{
	{"every kind arrives in order", everyKindArrives},
	{"every size arrives whole", everySizeArrives},
	{"views are gathered before the body", viewsAreGathered},
	{"frames carry the stamp", framesCarryTheStamp},
	{"a new frame is blank", aNewFrameIsBlank},
	{"references come back", referencesComeBack},
	{"kept blocks are not reused", keptBlocksAreNotReused},
	{"both ways at once", bothWaysAtOnce},
}

func controlFor(n int) wire.Control {
	i := uint64(n)
	return wire.Control{ID: uint32(n + 1), Key: uint32(n + 2), Offset: i + 3<<40, Length: i + 4<<40, Addr: i + 5<<40}
}

func everyKindArrives(t *testing.T, a, b *End) {
	for _, size := range []int{0, 40, wire.MaxPayload} {
		a.Push(transport.Now, func() {
			for kind := wire.KindData; kind <= wire.KindRevoked; kind++ {
				f := a.Link.Next(kind, size)
				f.Flags, f.Control, f.Body = wire.FlagLast, controlFor(int(kind)), append(f.Body, Pattern(int(kind), size)...)
			}
		})
		for kind := wire.KindData; kind <= wire.KindRevoked; kind++ {
			f := b.NextFrame()
			require.Equal(t, kind, f.Kind)
			require.Equal(t, wire.FlagLast, f.Flags)
			require.True(t, bytes.Equal(Pattern(int(kind), size), f.Payload), "kind %d with %d bytes", kind, size)
			if kind > wire.KindCredit {
				require.Equal(t, controlFor(int(kind)), f.Control)
			}
		}
	}
}

// edgeSizes lie round each power of two, also once a trailer is added.
func edgeSizes() []int {
	sizes := []int{0, 1}
	for power := 32; power <= wire.MaxPayload; power *= 2 {
		sizes = append(sizes, power-wire.TrailerSize, power-wire.TrailerSize+1, power-1, power)
	}
	return sizes
}

func everySizeArrives(t *testing.T, a, b *End) {
	sources := map[string]func([]byte) mem.View{"own": a.Alloc, "registered": a.Registered, "foreign": a.Foreign, "body": nil}
	for name, source := range sources {
		for n, size := range edgeSizes() {
			payload, header := Pattern(n, size), Pattern(n+1, []int{0, 7, wire.MaxHeader}[n%3])
			if source == nil {
				a.Push(transport.Now, func() {
					f := a.Link.Next(wire.KindData, size)
					f.Body, f.HeaderLen = append(append(f.Body, payload...), header...), len(header)
				})
			} else {
				view := source(payload)
				a.Push(transport.Now, func() { a.queue(wire.KindData, header, view) })
			}
			f := b.NextFrame()
			require.True(t, bytes.Equal(payload, f.Payload), "%d bytes of %s memory", size, name)
			require.True(t, bytes.Equal(header, f.Header), "the header of %d bytes of %s memory", size, name)
			if size >= wire.AlignedFrom {
				require.Zero(t, f.addr%wire.AlignedFrom, "the alignment of %d bytes", size)
			}
		}
	}
}

func viewsAreGathered(t *testing.T, a, b *End) {
	const part = 300
	for count := 1; count <= 40; count++ { // more than any device gathers
		payload := Pattern(count, (count+1)*part)
		views := []mem.View{a.Registered(nil)}
		for i := range count {
			views = append(views, a.Registered(payload[i*part:][:part]))
		}
		a.Push(transport.Now, func() {
			f := a.Link.Next(wire.KindData, len(payload))
			f.Views, f.Body = append(f.Views, views...), append(f.Body, payload[count*part:]...)
		})
		b.Expect(count, len(payload))
	}
}

func framesCarryTheStamp(t *testing.T, a, b *End) {
	a.Push(transport.Now, func() {
		a.record.consumed, a.record.window = 1<<31+5, 3<<20
		transport.SendControl(a.Link, wire.KindPull, wire.FlagCopy, controlFor(1))
		a.Link.Next(wire.KindCredit, 0)
	})
	pull, credit := b.NextFrame(), b.NextFrame()
	require.Equal(t, wire.FlagCopy, pull.Flags)
	require.EqualValues(t, 3<<20, credit.Length)
	require.Equal(t, [2]uint32{1<<31 + 5, 1<<31 + 5}, [2]uint32{pull.Consumed, credit.Consumed})
}

func aNewFrameIsBlank(t *testing.T, a, _ *End) {
	for n := range 4 {
		view := a.Registered(Pattern(n, 1000))
		var fresh transport.Frame
		a.Push(transport.Now, func() {
			f := a.Link.Next(wire.KindPiece, len(view.Data))
			fresh = *f
			f.Flags, f.Confirm, f.Fence, f.Control = wire.FlagLast, true, true, controlFor(n)
			f.Views, f.Body, f.HeaderLen = append(f.Views, view), append(f.Body, 1), 1
		})
		require.Empty(t, fresh.Views)
		require.Empty(t, fresh.Body)
		fresh.Views, fresh.Body = nil, nil
		require.Equal(t, transport.Frame{Kind: wire.KindPiece, Ticket: fresh.Ticket}, fresh)
		a.Await("the view", func() bool { return a.Held() == 0 })
	}
}

func referencesComeBack(t *testing.T, a, b *End) {
	for n, source := range []func([]byte) mem.View{a.Foreign, a.Registered} {
		a.Send(source(Pattern(n, 5000)))
		a.Await("a lone view", func() bool { return a.Held() == 0 })
		b.Expect(n, 5000)

		shared := source(Pattern(n, 5000))
		shared.Block.Ref(2)
		a.Send(shared)
		a.Send(shared)
		a.Flush()
		require.Equal(t, 1, a.Held(), "the link takes one reference for each view")
		shared.Block.Unref()
		require.Zero(t, a.Held())
		b.Expect(n, 5000)
		b.Expect(n, 5000)
	}
}

func keptBlocksAreNotReused(t *testing.T, a, b *End) {
	const count = 300
	sizeOf := func(n int) int { return []int{10, 1000, 5000, 20000}[n%4] }
	b.KeepBlocks()
	for n := range count {
		a.Send(a.Alloc(Pattern(n, sizeOf(n))))
	}
	var payloads [count][]byte
	for n := range payloads {
		payloads[n] = b.NextMessage()
	}
	b.Link.Abort(transport.Definite, errTestOver)
	require.Equal(t, errTestOver, b.AwaitFreed())
	for n, payload := range payloads {
		require.True(t, bytes.Equal(Pattern(n, sizeOf(n)), payload), "message %d", n)
	}
}

func bothWaysAtOnce(_ *testing.T, a, b *End) {
	const count = 400
	sizeOf := func(n int) int { return []int{8, 8, 8, 300, wire.MaxTiny, 9000, 8}[n%7] }
	for n := range count {
		for _, e := range []*End{a, b} {
			if payload := Pattern(n, sizeOf(n)); len(payload) <= wire.MaxTiny {
				e.SendTiny(payload)
			} else {
				e.Send(e.Alloc(payload))
			}
		}
	}
	for n := range count {
		a.Expect(n, sizeOf(n))
		b.Expect(n, sizeOf(n))
	}
}
