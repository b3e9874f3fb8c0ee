//go:build linux

package qp_test

import (
	"fmt"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

// filledSRQ has depth receives of 16 bytes posted.
func filledSRQ(h *host, depth int) (*qp.SRQ, *cq.Set[buffer.Buffer]) {
	srq, err := qp.NewSRQ(h.Device, &qp.SRQConfig{RecvDepth: depth})
	require.NoError(h.T, err)
	receives := new(cq.Set[buffer.Buffer])
	require.NoError(h.T, srq.Batch(func(b *qp.Batch) error {
		for range depth {
			in := h.Empty(16)
			receives.Add(b.Recv(in), in)
		}
		return nil
	}))
	return srq, receives
}

func TestAnSRQServesManyQueuePairsAndWarnsWhenLow(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		srq, receives := filledSRQ(h, 8)
		refused(t, "full")(srq.Recv())
		require.ErrorContains(t, srq.SetLimit(9), "depth of 8")
		require.ErrorContains(t, srq.Batch(func(b *qp.Batch) error { b.SendInline(nil); return nil }), "only receives")
		require.NoError(t, srq.SetLimit(4))

		want, got := map[uint32][]string{}, map[uint32][]string{}
		var servers []*qp.QP
		for i := range 3 {
			client, server := h.Connect(h.QP(nil), h.QP(&qp.Config{SRQ: srq}))
			refused(t, "post to that")(server.Recv())
			servers = append(servers, server)
			for n := range 2 {
				want[server.Num()] = append(want[server.Num()], fmt.Sprint(i, n))
				h.Do(client.SendInline(fmt.Append(nil, i, n)))
			}
		}
		for range 6 {
			in, c, err := receives.Next(h.Ctx)
			require.NoError(t, err)
			got[c.QP] = append(got[c.QP], string(in.Bytes()[:c.Length]))
		}
		assert.Equal(t, want, got)
		assert.Equal(t, srq.Tag(), h.Event(device.EventSRQLimit).Tag)

		for _, server := range servers {
			require.ErrorIs(t, srq.Close(), syscall.EBUSY)
			require.NoError(t, server.Close())
		}
		require.NoError(t, srq.Close())
		for range 2 {
			_, _, err := receives.Next(h.Ctx)
			require.ErrorIs(t, err, net.ErrClosed)
		}
		refused(t, net.ErrClosed.Error())(srq.Recv())
		_, err := qp.New(h.Device, &qp.Config{SRQ: srq})
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestAFailedQueuePairSparesTheOthersOnItsSRQ(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		srq, receives := filledSRQ(h, 2)
		rude, victim := h.Connect(h.QP(nil), h.QP(&qp.Config{SRQ: srq}))
		polite, server := h.Connect(h.QP(nil), h.QP(&qp.Config{SRQ: srq}))
		assert.NotEqual(t, cq.Flushed, h.Failure(h.Posted(rude.SendInline(make([]byte, 17)))).Status)
		_, _, err := receives.Next(h.Ctx)
		require.Error(t, err)
		require.Error(t, victim.Err())

		h.Do(polite.SendInline([]byte("hello")))
		_, c, err := receives.Next(h.Ctx)
		require.NoError(t, err)
		assert.Equal(t, server.Num(), c.QP)
	})
}

func TestClosingAQueuePairLosesNoSharedReceive(t *testing.T) {
	h := verbstest.Faulty(t, func(m *soft.Model) { m.PurgeCompletions, m.NoLastWQEReached = true, true })
	reactorless, err := qp.NewSRQ(h.Device, &qp.SRQConfig{CQ: unwatchedCQ(h, 0)})
	require.NoError(t, err)
	client, server := h.Connect(h.QP(nil), h.QP(&qp.Config{SRQ: reactorless}))
	received := h.Posted(reactorless.Recv(h.Empty(8)))
	h.Do(client.SendInline([]byte("queued")))
	require.NoError(t, server.Close())
	require.True(t, received.Ready())
	assert.Equal(t, 6, h.Wait(received).Length)
}

func TestAnSRQErrorFailsItsReceives(t *testing.T) {
	h := verbstest.Faulty(t)
	srq, receives := filledSRQ(h, 1)
	h.Faults.InjectEvent(driver.Event{Type: device.EventSRQError, Tag: srq.Tag()})
	_, _, err := receives.Next(h.Ctx)
	var event *device.EventError
	require.ErrorAs(t, err, &event)
	assert.Equal(t, device.EventSRQError, event.Type)
	refused(t, event.Error())(srq.Recv())
}
