package transporttest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

var remoteCases = []testCase{
	{"reads and writes move every byte", readsAndWrites},
	{"atomics return the old value", atomics},
	{"a frame follows the write before it", frameFollowsWrite},
	{"operations report no credit", operationsReportNoCredit},
	{"an exposure holds its memory until it is invalidated", exposureHoldsMemory},
	{"an invalidated key opens nothing", invalidatedKeyOpensNothing},
	{"an exposure gives only its rights", onlyItsRights},
	{"an exposure gives only its bytes", onlyItsBytes},
	{"abandoned operations go on", abandonedOperationsGoOn},
	{"operations that are left fail", leftoversFail},
}

var (
	readOnly  = transport.Use{Rights: driver.AccessRemoteRead}
	allRights = transport.Use{Rights: driver.AccessRemoteRead | driver.AccessRemoteWrite | driver.AccessRemoteAtomic}
)

// At returns an operation on the start of the peer's exposed view.
func At(op driver.Op, local, exposed mem.View, exposure transport.Exposure) transport.Operation {
	return transport.Operation{Op: op, Local: local, Addr: mem.Addr(exposed.Data), Key: exposure.Key(), Route: exposure.Route()}
}

// borrow is Foreign for a view that the case keeps to its end.
func (e *End) borrow(data []byte) mem.View {
	view := e.Foreign(data)
	e.t.Cleanup(view.Block.Unref)
	return view
}

func readsAndWrites(t *testing.T, a, b *End) {
	can := locked(a, a.Remote.Abilities)
	require.True(t, can.Reads && can.Atomics && can.Windows == nil, "%+v", can)
	var read uint64
	for n, size := range []int{1, 4097, 1<<20 + 1} {
		target, local := b.Foreign(Pattern(n, size)), a.Foreign(make([]byte, size))
		exposure := b.Expose(target, allRights)
		outcome := a.Do(At(driver.OpRead, local, target, exposure))
		require.Equal(t, Outcome{Number: outcome.Number, HadFuture: true, Length: size}, outcome)
		require.True(t, bytes.Equal(Pattern(n, size), local.Data), "a read of %d bytes", size)
		read += uint64(size)

		copy(local.Data, Pattern(n+10, size))
		require.NoError(t, a.Do(At(driver.OpWrite, local, target, exposure)).Err)
		b.Invalidate(exposure)
		require.True(t, bytes.Equal(local.Data, target.Data), "a write of %d bytes", size)
		mem.UnrefAll([]mem.View{target, local})
	}
	require.Equal(t, read, a.Stats().BytesRead)
}

func atomics(t *testing.T, a, b *End) {
	target, old := b.borrow(binary.NativeEndian.AppendUint64(nil, 40)), a.borrow(make([]byte, 8))
	exposure := b.Expose(target, allRights)
	for _, step := range []struct {
		op                   driver.Op
		operand, swap, found uint64
	}{
		{driver.OpFetchAdd, 2, 0, 40},
		{driver.OpCompareSwap, 41, 7, 42},
		{driver.OpCompareSwap, 42, 1 << 40, 42},
		{driver.OpFetchAdd, 0, 0, 1 << 40},
	} {
		op := At(step.op, old, target, exposure)
		op.Operand, op.Swap = step.operand, step.swap
		outcome := a.Do(op)
		require.NoError(t, outcome.Err)
		require.Equal(t, step.found, outcome.Value)
	}
}

func frameFollowsWrite(t *testing.T, a, b *End) {
	const size = 300 << 10
	target := b.borrow(make([]byte, size))
	a.Post(At(driver.OpWrite, a.Foreign(Pattern(1, size)), target, b.Expose(target, allRights)))
	a.SendTiny(Pattern(0, 1))
	b.Expect(0, 1)
	require.True(t, bytes.Equal(Pattern(1, size), target.Data))
}

// The protocol sends no credit frame for a count that the link says it has reported.
func operationsReportNoCredit(t *testing.T, a, b *End) {
	target := b.borrow(make([]byte, 8))
	exposure := b.Expose(target, allRights)
	a.Locked(func() { a.record.consumed = 12345 })
	require.NoError(t, a.Do(At(driver.OpWrite, a.borrow(Pattern(0, 8)), target, exposure)).Err)
	require.NotEqualValues(t, 12345, a.Stats().Reported)
	a.Flush()
	require.EqualValues(t, 12345, a.Stats().Reported)
	require.EqualValues(t, 12345, b.NextFrame().Consumed)
}

func exposureHoldsMemory(t *testing.T, a, b *End) {
	offer := transport.Use{Rights: driver.AccessRemoteRead, Partial: true}
	for n, use := range []transport.Use{offer, readOnly, allRights, offer} {
		target, local := b.Foreign(Pattern(n, 9000)), a.borrow(make([]byte, 9000))
		b.Locked(func() { require.True(t, b.Remote.CanOffer(target)) })
		exposure := b.Expose(target, use)
		target.Block.Unref()
		require.NoError(t, a.Do(At(driver.OpRead, local, target, exposure)).Err)
		require.Equal(t, Pattern(n, 9000), local.Data)
		require.Equal(t, 1, b.Held())
		b.Invalidate(exposure)
		require.Zero(t, b.Held())
	}
}

// expectRefusal checks that the peer's device fails an operation, which ends the link.
func (e *End) expectRefusal(op transport.Operation) {
	e.t.Helper()
	require.Error(e.t, e.Do(op).Err)
	require.Error(e.t, e.AwaitFreed())
}

func invalidatedKeyOpensNothing(t *testing.T, a, b *End) {
	target := b.borrow(Pattern(0, 64))
	exposure := b.Expose(target, allRights)
	stale := At(driver.OpWrite, a.borrow(Pattern(1, 64)), target, exposure)
	b.Invalidate(exposure)
	b.Expose(target, allRights)
	a.expectRefusal(stale)
	require.Equal(t, Pattern(0, 64), target.Data)
}

func onlyItsRights(t *testing.T, a, b *End) {
	target := b.borrow(Pattern(0, 64))
	a.expectRefusal(At(driver.OpWrite, a.borrow(Pattern(1, 64)), target, b.Expose(target, readOnly)))
	require.Equal(t, Pattern(0, 64), target.Data)
}

func onlyItsBytes(t *testing.T, a, b *End) {
	whole := b.borrow(Pattern(0, 128))
	half := mem.View{Block: whole.Block, Data: whole.Data[:64]}
	op := At(driver.OpWrite, a.borrow(Pattern(1, 64)), half, b.Expose(half, allRights))
	op.Addr += 64
	a.expectRefusal(op)
	require.Equal(t, Pattern(0, 128), whole.Data)
}

func refusalTakesNothing(t *testing.T, a, _ *End) {
	view := a.Foreign(make([]byte, 5000))
	a.Locked(func() {
		require.Nil(t, a.Remote.Expose(view, allRights, nil))
		require.False(t, a.Remote.Post(transport.Operation{Op: driver.OpRead, Local: view}, nil))
		require.Nil(t, a.Link.Last())
	})
	for _, use := range []transport.Use{{}, {Partial: true}, readOnly, allRights} {
		pin, err := a.Remote.Pin(view, use)
		require.NoError(t, err)
		pin.Close()
	}
	require.Equal(t, 1, a.Held())
	view.Block.Unref()
	require.Zero(t, a.Held())
}

func abandonedOperationsGoOn(t *testing.T, a, b *End) {
	target := b.borrow(make([]byte, 5000))
	exposure := b.Expose(target, allRights)
	givenUp := errors.New("given up")
	a.Frozen(func() {
		number := a.Post(At(driver.OpWrite, a.Foreign(Pattern(1, 5000)), target, exposure))
		a.Locked(func() {
			a.Remote.Abandon(givenUp)
			a.Remote.Abandon(errors.New("once more"))
		})
		outcome := a.NextOutcome()
		require.Equal(t, []any{number, true, givenUp}, []any{outcome.Number, outcome.HadFuture, outcome.Err})
		require.Equal(t, 1, a.Held())
	})
	a.Flush()
	require.Zero(t, a.Held())
	b.Invalidate(exposure)
	require.Equal(t, Pattern(1, 5000), target.Data)
	a.Locked(func() {
		for _, outcome := range a.record.outcomes {
			require.False(t, outcome.HadFuture, "a future was completed twice")
		}
	})
}

func leftoversFail(t *testing.T, a, b *End) {
	target, exposed := b.borrow(make([]byte, 64)), a.Foreign(make([]byte, 64))
	theirs, ours := b.Expose(target, allRights), a.Expose(exposed, allRights)
	exposed.Block.Unref()
	var numbers []uint32
	a.Frozen(func() {
		a.Link.Abort(transport.Definite, errTestOver)
		for _, op := range []driver.Op{driver.OpRead, driver.OpWrite, driver.OpFetchAdd} {
			numbers = append(numbers, a.Post(At(op, a.Registered(make([]byte, 8)), target, theirs)))
		}
		a.Locked(func() { a.Remote.Invalidate(ours, func() { t.Error("an invalidation that never left was reported") }) })
	})
	require.Equal(t, errTestOver, a.AwaitFreed())
	require.Zero(t, a.Held())
	for _, number := range numbers {
		outcome := a.NextOutcome()
		require.Equal(t, []any{number, true, ErrLeftover}, []any{outcome.Number, outcome.HadFuture, outcome.Err})
	}
	require.Empty(t, a.record.outcomes)
}
