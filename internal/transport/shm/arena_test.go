//go:build linux

package shm

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/page"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestALoanIsTheSendersOwnBytesAndComesBack(t *testing.T) {
	from := plainNode(t)
	a, b := connect(from, plainNode(t))
	b.KeepBlocks()
	view := a.Alloc(pattern(1, 1<<20))
	sendersBytes, arena := view.Data, a.link.peer.out.arena
	require.True(t, a.Lender.Lends(view))
	a.lend(view)
	received := b.NextMessage()
	require.Less(t, a.link.peer.out.ring.head, uint32(1<<10), "the ring carries only its place")
	received[7]++
	require.True(t, bytes.Equal(received, sendersBytes))
	require.Equal(t, 1, arena.collect())
	require.Zero(t, from.usage().Blocks, "what only the peer holds is not in use here")
	b.ReleaseBlocks()
	require.Zero(t, arena.collect())
}

func TestOnlyWhatNobodyElseCanTouchIsLent(t *testing.T) {
	from := plainNode(t)
	a, _ := connect(from, plainNode(t))
	other, _ := connect(from, plainNode(t))
	whole, shared := a.Alloc(make([]byte, 20_000)), a.Alloc(make([]byte, 20_000))
	shared.Block.Ref(1)
	defer shared.Block.Unref()
	require.False(t, a.Lender.Lends(mem.View{Block: whole.Block, Data: whole.Data[1:]}), "off a 4 KiB boundary")
	require.True(t, a.Lender.Lends(whole))
	whole.Block.Unref()
	for name, view := range map[string]mem.View{
		"shared": shared, "short": a.Alloc(make([]byte, minLoan-1)), "private": a.Foreign(make([]byte, 20_000)),
		"another peer's": other.Alloc(make([]byte, 20_000)),
	} {
		require.False(t, a.Lender.Lends(view), name)
		view.Block.Unref()
	}
}

func TestAPeerThatKeepsItsLoansCostsBoundedMemoryWhichComesBack(t *testing.T) {
	const limit, size = 4 << 20, 512 << 10
	to := plainNode(t)
	from := newNode(t, Policy{}, limit)
	a, b := connect(to, from) // the lender is the server, which keeps a segment longest
	a, b = b, a
	b.KeepBlocks()
	var held [][]byte
	for block := a.Lender.AllocLendable(size); block != nil; block = a.Lender.AllocLendable(size) {
		copy(block.Bytes(), pattern(len(held), size))
		a.lend(mem.View{Block: block, Data: block.Bytes()})
		held = append(held, b.NextMessage())
	}
	require.Len(t, held, limit/size)
	a.Send(a.Alloc(pattern(100, 60_000)))
	b.Expect(100, 60_000) // copied, so nothing stalls

	a.abort()
	require.EqualValues(t, limit, from.budget.used.Load())
	from.peers.tidy(time.Now().Add(serverKeeps + time.Second))
	require.Zero(t, from.budget.used.Load())

	next, nextPeer := connect(plainNode(t), from)
	nextPeer.lend(nextPeer.Alloc(pattern(101, size)))
	next.Expect(101, size)
	for n, message := range held {
		require.True(t, bytes.Equal(pattern(n, size), message), "loan %d was reused", n)
	}
}

func TestLentBytesOutliveBothShards(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	a, b := connect(from, to)
	b.KeepBlocks()
	a.lend(a.Alloc(pattern(1, 100_000)))
	received, unsent := b.NextMessage(), a.Alloc(pattern(2, 100_000))
	a.abort()
	b.abort()
	require.NoError(t, from.close())
	require.NoError(t, to.close())
	require.True(t, bytes.Equal(pattern(1, 100_000), received))
	require.True(t, bytes.Equal(pattern(2, 100_000), unsent.Data))
	require.Equal(t, [2]int{1, 1}, [2]int{from.usage().Blocks, to.usage().Blocks})
	unsent.Block.Unref()
}

func TestOneHeldLoanDoesNotKeepTheRestOfADepartedPeersArena(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	a, b := connect(from, to)
	b.KeepBlocks()
	a.lend(a.Alloc(pattern(1, 8192)))
	kept := b.NextMessage()
	defer b.link.peer.in.borrower.Borrow(0, len(kept)).Unref() // a second hold of the same bytes
	for n := range 10 {
		a.lend(a.Alloc(pattern(n, 1<<20)))
		b.Expect(n, 1<<20)
	}
	arena := unsafe.Slice(unsafe.SliceData(kept), arenaSpan)
	require.Greater(t, existingBytes(t, arena), 10<<20)
	a.abort()
	require.NoError(t, from.close())
	b.abort()
	to.Tidy()
	b.ReleaseBlocks()
	require.LessOrEqual(t, existingBytes(t, arena), max(len(kept), page.Size))
}

func TestALoanToALinkThatHasEndedComesBack(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	a, b := connect(from, to)
	a.Frozen(func() { // so that it does not end too
		b.abort()
		view := a.Alloc(pattern(1, 5000))
		a.writeRaw(loanRecord, recordOf(loanOf(uint32(a.link.peer.out.arena.lend(view)), 5000), headOf(wire.KindData, 0)))
		to.Queue.Drain()
		require.Zero(t, a.link.peer.out.arena.collect())
	})
}

func TestAReturnOfWhatWasNotLentEndsTheSegment(t *testing.T) {
	from := plainNode(t)
	a, b := connect(from, plainNode(t))
	b.KeepBlocks()
	a.lend(a.Alloc(pattern(1, 5000)))
	b.Expect(1, 5000)
	unsent := a.Alloc(pattern(2, 5000))
	defer unsent.Block.Unref()
	arena := a.link.peer.out.arena
	arena.returns.giveBack(arena.space.offsetOf(unsent.Data))
	from.Tidy()
	err := a.AwaitFreed()
	require.ErrorIs(t, err, wire.ErrProtocol)
	require.ErrorContains(t, err, "not on loan")
	require.Equal(t, pattern(2, 5000), unsent.Data)
}

func TestChunksNeverOverlapAndTheirSpaceIsJoinedAgain(t *testing.T) {
	a, _ := connect(plainNode(t), plainNode(t))
	s, random := &a.link.peer.out.arena.space, rand.New(rand.NewPCG(1, 2))
	var taken [][]byte
	giveOne := func() {
		i := random.IntN(len(taken))
		require.NoError(t, s.Give(taken[i]))
		taken = slices.Delete(taken, i, i+1)
	}
	for range 2000 {
		part := s.cut((1 + random.IntN(4000)) * page.Size)
		for _, other := range taken {
			require.True(t, part == nil || s.offsetOf(part) >= s.offsetOf(other)+len(other) || s.offsetOf(other) >= s.offsetOf(part)+len(part))
		}
		if part != nil {
			taken = append(taken, part)
		}
		if part == nil || random.IntN(3) == 0 {
			giveOne()
		}
	}
	for len(taken) > 0 {
		giveOne()
	}
	require.Equal(t, []extent{{0, arenaSpan}}, s.free)
}
