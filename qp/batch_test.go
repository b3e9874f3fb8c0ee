//go:build linux

package qp_test

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func TestBatchRingsOneDoorbellAndReportsWhatWasAskedFor(t *testing.T) {
	h := verbstest.Faulty(t)
	queue := h.CQ(nil)
	a, _ := h.Pair(&qp.Config{SendCQ: queue})
	memory, remote := h.Region(1000, anyUse)
	posts := 0
	h.Faults.Hook(func(call soft.Call, phase soft.Phase) {
		if call == soft.CallPostSend && phase == soft.Before {
			posts++
		}
	})
	require.NoError(t, a.Batch(func(b *qp.Batch) error {
		for i := range 10 {
			part := alloc(h, 100)
			copy(part.Bytes(), pattern(1000, 1)[i*100:])
			assert.True(t, b.Write(part, remote.Slice(i*100, 1000), qp.Unsignaled()).IsZero())
			part.Release()
		}
		return nil
	}))
	require.NoError(t, a.WaitRoom(h.Ctx, a.Limits().SendDepth))
	assert.Equal(t, pattern(1000, 1), memory)
	assert.Equal(t, 1, posts)
	assert.EqualValues(t, 1, queue.Stats().Completions)
	assert.Zero(t, h.Pool.Stats().Buffers)
}

func TestBatchAbortReturnsEveryBufferAndSlot(t *testing.T) {
	errOwn := errors.New("changed my mind")
	eachPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		config.SendDepth, config.RecvDepth = 3, 1
		a, peer := h.Pair(config)
		memory, remote := h.Region(500, anyUse)
		var futures []cq.Future
		abortedBy := func(end func(*qp.Batch) error) error {
			return a.Batch(func(b *qp.Batch) error {
				local := alloc(h, 500)
				defer local.Release()
				copy(local.Bytes(), pattern(500, 1))
				futures = append(futures, b.Write(local, remote), b.FetchAdd(remote, 1), b.Recv(local))
				return end(b)
			})
		}
		assert.Equal(t, errOwn, abortedBy(func(*qp.Batch) error { return errOwn }))
		assert.PanicsWithValue(t, "mine", func() { _ = abortedBy(func(*qp.Batch) error { panic("mine") }) })
		assert.PanicsWithValue(t, "verbena: Bytes of a Buffer that was already released or sent", func() {
			_ = abortedBy(func(b *qp.Batch) error {
				stale := alloc(h, 500)
				stale.Release()
				b.Send(stale)
				return nil
			})
		})
		assert.ErrorContains(t, abortedBy(func(b *qp.Batch) error {
			futures = append(futures, b.FetchAdd(remote.Slice(1, 9), 1))
			return nil
		}), "not a multiple of 8")
		assert.ErrorContains(t, abortedBy(func(b *qp.Batch) error {
			b.SendInline(nil)
			b.SendInline(nil)
			return nil
		}), "a batch of 4 requests can never fit: SendDepth is 3")

		for _, f := range futures {
			require.True(t, f.Ready())
			_, err := f.Wait(h.Ctx)
			require.Error(t, err)
		}
		assert.Zero(t, h.Pool.Stats().Buffers)
		var last cq.Future
		require.NoError(t, a.Batch(func(b *qp.Batch) error {
			b.FetchAdd(remote, 0, qp.Unsignaled())
			b.FetchAdd(remote, 0, qp.Unsignaled())
			last = b.FetchAdd(remote, 0)
			return nil
		}))
		h.Wait(last)
		assert.Equal(t, make([]byte, 500), memory)
		requireEcho(h, peer, a)
	})
}

func TestBatchKeptBeyondItsFunctionPanics(t *testing.T) {
	a, _ := verbstest.Faulty(t).Pair(nil)
	var kept *qp.Batch
	require.NoError(t, a.Batch(func(b *qp.Batch) error { kept = b; return nil }))
	assert.PanicsWithValue(t, "verbena: use of a Batch outside the function that it was passed to", func() { kept.SendInline(nil) })
}

// A choosyDevice's queue pairs take at most two sends from a list.
type (
	choosyDevice struct{ driver.Device }
	choosyPD     struct{ driver.PD }
	choosyQP     struct{ driver.QP }
)

func (d choosyDevice) AllocPD() (driver.PD, error) {
	pd, err := d.Device.AllocPD()
	return choosyPD{pd}, err
}

func (pd choosyPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	q, err := pd.PD.CreateQP(config)
	return choosyQP{q}, err
}

func (q choosyQP) PostSend(wrs []driver.SendWR) (int, error) {
	n, err := q.QP.PostSend(wrs[:min(2, len(wrs))])
	if err == nil && n < len(wrs) {
		err = syscall.EINVAL
	}
	return n, err
}

func TestBatchTakenInPartCompletesThatPart(t *testing.T) {
	h := verbstest.Faulty(t)
	context, err := soft.Driver{}.Open(soft.Name)
	require.NoError(t, err)
	choosy, err := verbs.Own(choosyDevice{context}, nil)
	require.NoError(t, err)
	defer choosy.Close()
	q, err := qp.New((*device.Device)(choosy), &qp.Config{SendDepth: 4})
	require.NoError(t, err)
	a, peer := h.Connect(q, h.QP(nil))
	memory, remote := h.Region(400, anyUse)

	var futures []cq.Future
	err = a.Batch(func(b *qp.Batch) error {
		for i := range 4 {
			part := alloc(h, 100)
			copy(part.Bytes(), pattern(400, 1)[i*100:])
			futures = append(futures, b.Write(part, remote.Slice(i*100, 400)))
			part.Release()
		}
		return nil
	})
	require.ErrorContains(t, err, "took 2 of 4")
	for i, f := range futures {
		_, failure := f.Wait(h.Ctx)
		assert.Equal(t, map[bool]error{true: err}[i >= 2], failure)
	}
	assert.Equal(t, append(pattern(200, 1), make([]byte, 200)...), memory)
	assert.Zero(t, h.Pool.Stats().Buffers)
	require.NoError(t, a.WaitRoom(h.Ctx, 4))
	requireEcho(h, a, peer)
}

func TestBatchThatDoesNotFitPostsNothing(t *testing.T) {
	verbstest.Everywhere(t, func(t *testing.T, h *host) {
		a, b := h.Pair(&qp.Config{SendDepth: 2, RecvDepth: 2})
		first, second := h.Posted(a.SendInline(nil)), h.Posted(a.SendInline(nil)) // they wait for receives
		f, err := a.SendInline(nil)
		require.ErrorIs(t, err, qp.ErrFull)
		assert.True(t, f.IsZero())
		require.ErrorIs(t, a.Batch(func(b *qp.Batch) error {
			b.Recv()
			b.Recv()
			b.SendInline(nil)
			return nil
		}), qp.ErrFull)

		h.Do(b.Recv())
		require.NoError(t, a.WaitRoom(h.Ctx, 1))
		h.Do(b.Recv())
		h.Wait(first)
		h.Wait(second)
		requireEcho(h, b, a)
	})
}

func TestUnsignalledRequestsNeverOverflowTheSendQueue(t *testing.T) {
	h := verbstest.Faulty(t)
	a, _ := h.Pair(&qp.Config{SendDepth: 4})
	_, remote := h.Region(8, anyUse)
	h.Faults.DelayCompletions(soft.SendCompletions, 200*time.Microsecond)
	for i := range 60 {
		post := func(b *qp.Batch) error {
			for range 1 + i%4 {
				b.FetchAdd(remote, 1, qp.Unsignaled())
			}
			return nil
		}
		if err := a.Batch(post); err != nil {
			require.ErrorIs(t, err, qp.ErrFull)
			require.NoError(t, a.WaitRoom(h.Ctx, 1+i%4))
			require.NoError(t, a.Batch(post))
		}
	}
	require.NoError(t, a.WaitRoom(h.Ctx, 1))
	assert.EqualValues(t, 150, h.Do(a.FetchAdd(remote, 0)).Value)
	assert.Zero(t, h.Faults.Counts().PostsRejected)
}
