//go:build linux

package qp_test

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func newPool(h *host, size int, config *qp.Config) *qp.Pool {
	h.T.Helper()
	pool, err := qp.NewPool(h.Device, size, config)
	require.NoError(h.T, err)
	return pool
}

func get(h *host, pool *qp.Pool) *qp.QP {
	h.T.Helper()
	q, err := pool.Get()
	require.NoError(h.T, err)
	return q
}

func TestAQueuePairIsReusedWithCompletionsQueued(t *testing.T) {
	test := func(t *testing.T, h *host) {
		queue := unwatchedCQ(h, 0)
		pool := newPool(h, 1, &qp.Config{SendCQ: queue})
		old, oldPeer := h.Connect(get(h, pool), h.QP(nil))
		expose(h, newWindow(h, old), buffer.RemoteRead)
		local := alloc(h, 100)
		arrived, awaited := h.Posted(old.Recv(local)), h.Posted(old.Recv(local))
		stalled := h.Posted(old.Send(local))
		local.Release()
		h.Do(oldPeer.SendInline([]byte("old")))
		require.EqualValues(t, 1, queue.Stats().Completions, "only the bind's has been polled")
		before := old.Address()

		require.NoError(t, pool.Put(old))
		assert.Equal(t, 3, h.Wait(arrived).Length)
		for _, f := range []cq.Future{awaited, stalled} {
			assert.ErrorIs(t, h.Failure(f), net.ErrClosed)
		}
		assert.Zero(t, h.Pool.Stats().Buffers)

		reused, peer := h.Connect(get(h, pool), h.QP(nil))
		assert.Equal(t, before.QP, reused.Num())
		refused(t, net.ErrClosed.Error())(old.SendInline(nil))
		require.NoError(t, old.Close())
		require.ErrorIs(t, pool.Put(old), net.ErrClosed)
		requireEcho(h, reused, peer)
		requireEcho(h, peer, reused)
	}
	verbstest.Each(t, test)
	t.Run("purging", func(t *testing.T) { test(t, verbstest.Faulty(t, func(m *soft.Model) { m.PurgeCompletions = true })) })
}

func TestResetMendsAFailedQueuePair(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		a, b := h.Pair(&qp.Config{NoRNRRetry: true})
		assert.Equal(t, cq.RNRRetriesExceeded, h.Failure(h.Posted(a.SendInline(nil))).Status)
		require.NoError(t, errors.Join(a.Reset(), b.Reset(), a.Err()))
		h.Connect(a, b)
		requireEcho(h, a, b)
	})
}

func TestAQueuePairThatCannotBeDrainedIsDestroyed(t *testing.T) {
	h := verbstest.Faulty(t)
	sends, receives := unwatchedCQ(h, 0), unwatchedCQ(h, 0)
	pool := newPool(h, 1, &qp.Config{SendCQ: sends, RecvCQ: receives})
	q := get(h, pool)
	pending := h.Posted(q.Recv())
	h.Faults.FailNth(soft.CallPoll, 2, syscall.EIO)
	err := pool.Put(q)
	require.ErrorIs(t, err, syscall.EIO)
	require.ErrorContains(t, err, fmt.Sprintf("drain the receive completion queue (tag %d)", receives.Tag()))
	assert.Equal(t, cq.Flushed, h.Failure(pending).Status)
	assert.Zero(t, pool.Idle())
	require.NoError(t, errors.Join(sends.Close(), receives.Close()))
}

func TestAPoolKeepsAtMostItsSizeAndOnlyWhatWorks(t *testing.T) {
	h := verbstest.Faulty(t)
	queue := h.CQ(nil)
	pool := newPool(h, 1, &qp.Config{SendCQ: queue, SendDepth: 1, RecvDepth: 1})
	first, second := get(h, pool), get(h, pool)
	require.NoError(t, errors.Join(pool.Put(first), pool.Put(second)))
	assert.Equal(t, []int{1, 2}, []int{pool.Idle(), queue.Stats().Reserved})
	require.ErrorContains(t, pool.Put(h.QP(nil)), "not from this pool")

	h.Faults.FailQP(first.Num())
	assert.Equal(t, first.Num(), verbstest.Receive(t, h.Device.Events()).QP)
	fresh := get(h, pool)
	assert.NotEqual(t, first.Num(), fresh.Num())

	require.NoError(t, pool.Close())
	_, err := pool.Get()
	require.ErrorIs(t, err, net.ErrClosed)
	require.NoError(t, errors.Join(pool.Put(fresh), queue.Close()))
	_, err = qp.NewPool(h.Device, 0, nil)
	require.ErrorContains(t, err, "at least 1")
}
