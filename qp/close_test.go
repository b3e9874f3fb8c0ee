//go:build linux

package qp_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func TestClosingResolvesEveryFutureAndReturnsEveryBuffer(t *testing.T) {
	verbstest.Everywhere(t, func(t *testing.T, h *host) {
		for _, closeIt := range []func(*qp.QP) error{(*qp.QP).Close, func(*qp.QP) error { return h.Device.Close() }} {
			a, _ := h.Pair(nil) // the peer posts no receive
			results := make(chan error, 300)
			for i := range 100 {
				local := alloc(h, 1000)
				h.Posted(a.Send(local)).Then(nil, func(_ cq.Completion, err error) { results <- err })
				received := h.Posted(a.Recv(local))
				local.Release()
				go func() {
					if i%2 == 0 {
						<-received.Done()
					}
					_, err := received.Wait(h.Ctx)
					results <- err
				}()
			}
			brief, cancel := context.WithTimeout(h.Ctx, time.Millisecond)
			require.ErrorIs(t, a.WaitRoom(brief, 128), context.DeadlineExceeded)
			cancel()
			go func() { results <- a.WaitRoom(h.Ctx, 128) }()
			require.NoError(t, closeIt(a))
			assert.Zero(t, h.Pool.Stats().Buffers)
			for range 201 {
				require.ErrorIs(t, verbstest.Receive(t, results), net.ErrClosed)
			}
			assert.Empty(t, results)
		}
	})
}

func TestPostsRaceWithClose(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		rounds := map[bool]int{true: 250, false: 15}[h.Device.Info().Name == device.Soft && !verbstest.Real()]
		local := h.Empty(200)
		for round := range rounds {
			q := h.QP(&qp.Config{SendDepth: 8, RecvDepth: 8})
			connected := round%4 != 0
			if connected {
				require.NoError(t, q.Connect(q.Address()))
			}
			var all sync.WaitGroup
			for i := range 16 {
				all.Go(func() {
					var err error
					for n := 0; err == nil && n < 50; n++ {
						var f cq.Future
						if connected && i%2 == 0 {
							f, err = q.Send(local)
						} else {
							f, err = q.Recv(local)
						}
						if err == nil {
							_, err = f.Wait(h.Ctx)
						}
					}
					if err != nil && !errors.Is(err, qp.ErrFull) {
						assert.ErrorIs(t, err, net.ErrClosed)
					}
				})
				if i == round%16 {
					all.Go(func() { assert.NoError(t, q.Close()) })
				}
			}
			all.Go(func() { assert.NoError(t, q.Close()) })
			all.Wait()
		}
		assert.Equal(t, 1, h.Pool.Stats().Buffers)
	})
}

func TestAnOldCompletionCannotReachANewQueuePair(t *testing.T) {
	h := verbstest.Faulty(t, func(m *soft.Model) { m.ReuseQPNumbers = true })
	queue := h.CQ(nil)
	config := &qp.Config{SendCQ: queue}
	old, oldPeer := h.Connect(h.QP(config), h.QP(nil))
	h.Faults.HoldCompletions(soft.RecvCompletions)
	stale := h.Posted(old.Recv(h.Empty(8)))
	h.Do(oldPeer.SendInline([]byte("old")))
	require.NoError(t, old.Close())
	require.ErrorIs(t, h.Failure(stale), net.ErrClosed)

	successor, peer := h.Connect(h.QP(config), h.QP(nil))
	require.Equal(t, old.Num(), successor.Num())
	in := h.Empty(8)
	received := h.Posted(successor.Recv(in))
	h.Faults.ReleaseCompletions()
	for queue.Stats().Completions == 0 && h.Ctx.Err() == nil {
		received.Ready()
	}
	require.EqualValues(t, 1, queue.Stats().Completions, "the old completion came")
	require.False(t, received.Ready())

	refused(t, net.ErrClosed.Error())(old.SendInline(nil))
	h.Do(peer.SendInline([]byte("newer")))
	assert.Equal(t, "newer", string(in.Bytes()[:h.Wait(received).Length]))
}

func TestClosingInAnyOrderWorksOrSaysBusy(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, outer *host) {
		for round := range 12 {
			h := verbstest.Open(t, &device.Config{Name: outer.Device.Info().Name})
			channel, err := cq.NewChannel(h.Device, nil)
			require.NoError(t, err)
			queue := h.CQ(&cq.Config{Channel: channel})
			srq, err := qp.NewSRQ(h.Device, &qp.SRQConfig{CQ: queue})
			require.NoError(t, err)
			pairs, err := qp.NewPool(h.Device, 1, nil)
			require.NoError(t, err)
			region, err := buffer.Register(h.Device, make([]byte, 100), anyUse)
			require.NoError(t, err)
			part, err := region.Buffer(0, 100)
			require.NoError(t, err)
			a, b := h.Connect(h.QP(&qp.Config{SendCQ: queue}), h.QP(&qp.Config{SRQ: srq}))
			datagrams, window := h.QP(&qp.Config{Type: qp.UD}), newWindow(h, a)
			expose(h, window, buffer.RemoteRead)
			futures := []cq.Future{h.Posted(srq.Recv(part)), h.Posted(a.Recv(part))}
			part.Release()

			closers := []func() error{
				h.Device.Close, h.Pool.Close, channel.Close, queue.Close, srq.Close, pairs.Close, region.Close,
				a.Close, b.Close, datagrams.Close, window.Close, handleTo(h, datagrams, datagrams.Address()).Close,
			}
			var all sync.WaitGroup
			for _, i := range rand.Perm(len(closers)) {
				all.Go(func() {
					if err := closers[i](); err != nil {
						assert.ErrorIs(t, err, syscall.EBUSY)
						assert.NotZero(t, i, "the device closes whatever is left")
					}
				})
				if round%2 == 0 {
					all.Wait()
				}
			}
			all.Wait()
			for _, closeAgain := range closers {
				require.NoError(t, closeAgain())
			}
			for _, f := range futures {
				require.ErrorIs(t, h.Failure(f), net.ErrClosed)
			}
			assert.Zero(t, h.Pool.Stats().Registered)
			_, err = qp.New(h.Device, nil)
			require.ErrorIs(t, err, net.ErrClosed)
		}
	})
}
