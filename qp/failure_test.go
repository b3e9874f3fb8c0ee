//go:build linux

package qp_test

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/page"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
	"github.com/verbena-rdma/verbena/reactor"
)

// unwatchedCQ is a queue whose reactor has stopped, so that completions stay in it until a waiter
// or a queue pair polls.
func unwatchedCQ(h *host, entries int) *cq.Queue {
	r, err := reactor.New()
	require.NoError(h.T, err)
	channel, err := cq.NewChannel(h.Device, r)
	require.NoError(h.T, errors.Join(err, r.Close()))
	return h.CQ(&cq.Config{Entries: entries, Channel: channel})
}

func TestEachFutureGetsItsOwnErrorAndTheFirstCause(t *testing.T) {
	eachPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		config.SendCQ = h.CQ(nil)
		a, _ := h.Pair(config)
		bystander, its := h.Pair(config)
		_, remote := h.Region(100, anyUse)
		var good, bad cq.Future
		flushed := map[string]cq.Future{}
		require.NoError(t, a.Batch(func(b *qp.Batch) error {
			flushed["receive"] = b.Recv(h.Empty(100))
			good = b.Write(h.Empty(100), remote)
			b.Write(h.Empty(100), remote, qp.Unsignaled())
			bad = b.Read(h.Empty(100), buffer.NewRemote(remote.Addr(), 100, remote.Key()^0x10000, anyUse))
			b.Write(h.Empty(100), remote, qp.Unsignaled())
			flushed["send"] = b.Send(h.Empty(100))
			flushed["fetch-and-add"] = b.FetchAdd(remote, 1)
			return nil
		}))
		h.Wait(good)
		cause := h.Failure(bad)
		assert.Equal(t, []any{"read", cq.RemoteAccess}, []any{cause.Op.String(), cause.Status})
		for op, f := range flushed {
			failure := h.Failure(f)
			assert.Equal(t, []any{op, cq.Flushed}, []any{failure.Op.String(), failure.Status})
			assert.ErrorIs(t, failure, cause, op)
		}
		assert.Same(t, cause, a.Err())
		_, err := a.Recv()
		assert.ErrorIs(t, err, cause)
		assert.ErrorIs(t, a.WaitRoom(h.Ctx, 1), cause)
		requireEcho(h, bystander, its)
	})
}

func TestAnUnsignalledFailureIsNotLost(t *testing.T) {
	verbstest.Everywhere(t, func(t *testing.T, h *host) {
		a, _ := h.Pair(&qp.Config{NoRNRRetry: true})
		var last cq.Future
		require.NoError(t, a.Batch(func(b *qp.Batch) error {
			b.SendInline(nil, qp.Unsignaled())
			last = b.SendInline(nil)
			return nil
		}))
		var cause *cq.Error
		require.ErrorAs(t, h.Failure(last).Cause, &cause)
		assert.Equal(t, cq.RNRRetriesExceeded, cause.Status)
	})
}

func TestAPeerThatIsGoneTimesOut(t *testing.T) {
	verbstest.Everywhere(t, func(t *testing.T, h *host) {
		a, b := h.Pair(&qp.Config{AckTimeout: time.Millisecond})
		require.NoError(t, b.Close())
		failure := h.Failure(h.Posted(a.SendInline(nil)))
		assert.Equal(t, cq.RetriesExceeded, failure.Status)
		assert.ErrorIs(t, failure, syscall.ETIMEDOUT)
	})
}

func TestAFatalEventFailsTheFuturesAndNamesItself(t *testing.T) {
	for want, inject := range map[string]func(*soft.Faults){
		device.EventQPFatal.String():     func(f *soft.Faults) { f.FailQP(0) },
		device.EventDeviceFatal.String(): (*soft.Faults).RemoveDevice,
		"completion queue overr":         (*soft.Faults).OverrunCQs,
		syscall.EIO.Error():              func(f *soft.Faults) { f.FailNth(soft.CallPoll, 1, syscall.EIO) },
	} {
		t.Run(want, func(t *testing.T) {
			h := verbstest.Faulty(t)
			a := h.QP(&qp.Config{SendCQ: unwatchedCQ(h, 0)})
			local := alloc(h, 100)
			received := h.Posted(a.Recv(local))
			local.Release()
			inject(h.Faults)
			received.Ready() // only a poll meets a failing poll, and Wait may sleep without one
			assert.ErrorContains(t, h.Failure(received), want)
			refused(t, want)(a.Recv())
			require.NoError(t, a.Close())
			assert.Zero(t, h.Pool.Stats().Buffers)
		})
	}
}

func TestASharedQueueRefusesWhatCouldOverrunIt(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		queue := unwatchedCQ(h, 31)
		config := &qp.Config{SendCQ: queue, SendDepth: 5, RecvDepth: 5}
		var full []*qp.QP
		var futures []cq.Future
		for range 3 {
			q, _ := h.Connect(h.QP(config), h.QP(nil))
			full = append(full, q)
			require.NoError(t, q.Batch(func(b *qp.Batch) error {
				for range 5 {
					futures = append(futures, b.Recv())
					b.SendInline(nil, qp.Unsignaled()) // the peer has no receive
				}
				return nil
			}))
		}
		_, err := qp.New(h.Device, config)
		require.ErrorContains(t, err, "could overrun its completion queue, where 1 of 31 entries are unreserved")
		_, err = qp.NewSRQ(h.Device, &qp.SRQConfig{CQ: queue, RecvDepth: 2})
		require.ErrorContains(t, err, "could overrun")

		for _, q := range full {
			require.NoError(t, q.Modify(qp.Attr{State: qp.StateError}, qp.AttrState))
		}
		for _, f := range futures {
			assert.Equal(t, cq.Flushed, h.Failure(f).Status)
		}
		require.NoError(t, errors.Join(queue.Err(), full[0].Close()))
		assert.Equal(t, 20, queue.Stats().Reserved)
		a, b := h.Connect(h.QP(config), h.QP(nil))
		requireEcho(h, a, b)
	})
}

func TestACancelledReadKeepsItsMemoryUntilItLands(t *testing.T) {
	size := page.Size
	h, remoteHost := verbstest.Faulty(t), verbstest.Faulty(t)
	a, _ := h.Connect(h.QP(nil), remoteHost.QP(nil))
	source, remote := remoteHost.Region(size, anyUse)
	copy(source, pattern(size, 1))
	pool, err := buffer.NewPool(h.Device, &buffer.PoolConfig{Limit: 8 * size})
	require.NoError(t, err)
	local, err := pool.TryAlloc(size)
	require.NoError(t, err)

	remoteHost.Faults.HoldIncoming()
	read := h.Posted(a.Read(local, remote))
	ctx, cancel := context.WithTimeout(h.Ctx, time.Millisecond)
	defer cancel()
	_, err = read.Wait(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	read.Discard()
	local.Release()

	var others []buffer.Buffer
	for b, err := pool.TryAlloc(size); err == nil; b, err = pool.TryAlloc(size) {
		copy(b.Bytes(), pattern(size, 2))
		others = append(others, b)
	}
	assert.Len(t, others, 7)
	remoteHost.Faults.ReleaseIncoming()
	returned, err := pool.Alloc(h.Ctx, size)
	require.NoError(t, err)
	returned.Release()
	for b := range slices.Values(others) {
		assert.Equal(t, pattern(size, 2), b.Bytes())
		b.Release()
	}
}

// Every call into the device fails in its turn. The host's leak check finds anything half built.
func TestNoFailureOfTheDeviceLeavesAnythingBehind(t *testing.T) {
	verbstest.CheckLeaks(t)
	scenario := func(faults *soft.Faults) (err error) {
		dev, err := verbstest.OpenFaulty(faults)
		if err != nil {
			return err
		}
		defer func() { require.NoError(t, dev.Close()) }()
		srq, err := qp.NewSRQ(dev, nil)
		if err != nil {
			return err
		}
		pool, err := qp.NewPool(dev, 2, &qp.Config{SRQ: srq})
		if err != nil {
			return err
		}
		q, err := pool.Get()
		if err == nil {
			err = q.Connect(q.Address())
		}
		if err != nil {
			return err
		}
		_, err = q.NewWindow()
		return errors.Join(err, pool.Put(q))
	}
	for n, fired := 1, true; fired; n++ {
		faults, injected := new(soft.Faults), errors.New("injected")
		hasFired := faults.FailNth(soft.AnyCall, n, injected)
		err := scenario(faults)
		if fired = hasFired(); !fired {
			require.NoError(t, err)
			assert.Greater(t, n, 20)
		} else if err != nil { // closing gets over a failure to stop
			require.ErrorContains(t, err, "injected", "call %d", n)
		}
		require.Equal(t, soft.Counts{EventsFetched: faults.Counts().EventsAcked, EventsAcked: faults.Counts().EventsAcked}, faults.Counts())
	}
}
