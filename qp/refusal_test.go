//go:build linux

package qp_test

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func refused(t *testing.T, want string) func(cq.Future, error) {
	return func(f cq.Future, err error) {
		t.Helper()
		assert.ErrorContains(t, err, want)
		assert.True(t, f.IsZero())
	}
}

func TestBadRequestsAreRefusedAndLeaveTheQueuePairUsable(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		a, b := h.Pair(&qp.Config{SendSGE: 2, RecvSGE: 1, Inline: 16})
		_, remote := h.Region(256, anyUse)
		_, readOnly := h.Region(256, buffer.RemoteRead)
		_, writeOnly := h.Region(256, buffer.RemoteWrite)
		local := h.Empty(100)
		constant, err := buffer.Register(h.Device, make([]byte, 100), buffer.ReadOnly)
		require.NoError(t, err)
		source, err := constant.Buffer(0, 100)
		require.NoError(t, err)
		defer source.Release()

		refused(t, "17 bytes are above the Inline limit of 16")(a.SendInline(make([]byte, 17)))
		refused(t, "3 buffers are above the SendSGE limit of 2")(a.Send(local, qp.And(local), qp.And(local)))
		refused(t, "2 buffers are above the RecvSGE limit of 1")(a.Recv(local, local))
		refused(t, "100 bytes do not fit the remote range of 99")(a.Write(local, remote.Slice(1, 100)))
		refused(t, "[200:300] is outside the remote memory of 256 bytes")(a.Read(local, remote.Slice(200, 300)))
		refused(t, "the Remote is zero")(a.Read(local, buffer.Remote{}))
		refused(t, "is for RemoteRead, and this needs RemoteWrite")(a.Write(local, readOnly))
		refused(t, "is for RemoteWrite, and this needs RemoteRead")(a.Read(local, writeOnly))
		refused(t, "this needs RemoteAtomic")(a.FetchAdd(writeOnly, 1))
		refused(t, "this needs RemoteFlush")(a.Flush(writeOnly, qp.Visibility))
		refused(t, "the range has 0 bytes")(a.Flush(remote.Slice(0, 0), qp.Visibility))
		refused(t, "placement 2")(a.Flush(remote, 2))
		refused(t, "not a multiple of 8")(a.CompareSwap(remote.Slice(4, 12), 0, 1))
		refused(t, "not a multiple of 8")(a.AtomicWrite(remote.Slice(4, 12), 1))
		refused(t, "8 bytes do not fit the remote range of 7")(a.FetchAdd(remote.Slice(0, 7), 1))
		refused(t, "read-only")(a.Read(source, remote))
		refused(t, "read-only")(a.Recv(source))
		refused(t, "option Imm does not apply to this read")(a.Read(local, remote, qp.Imm(1)))
		refused(t, "option To does not apply to this send on RC")(a.Send(local, qp.To(nil)))
		refused(t, "option And does not apply")(a.SendInline(nil, qp.And(local)))
		refused(t, "exclude each other")(a.Send(local, qp.Imm(1), qp.Invalidate(remote)))
		refused(t, "not connected: its state is INIT")(h.QP(nil).Send(local))
		refused(t, "not connected: its state is RESET")(h.QP(&qp.Config{Manual: true}).Recv(local))
		assert.ErrorContains(t, a.WaitRoom(h.Ctx, 129), "SendDepth is 128")
		assert.ErrorContains(t, a.Connect(b.Address()), "cannot go from RTS to RTR")
		h.Do(a.Write(source, remote))
		requireEcho(h, a, b)

		a, b = h.Pair(&qp.Config{Type: qp.UC})
		refused(t, "post read: UC lacks this operation")(a.Read(local, remote))
		refused(t, "UC lacks")(a.FetchAdd(remote, 1))
		refused(t, "UC lacks")(a.Flush(remote, qp.Visibility))
		refused(t, "option Fence does not apply")(a.Send(local, qp.Fence()))
		requireEcho(h, a, b)
	})
}

func TestBadConfigsAndAddressesAreNamed(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		other := verbstest.Open(t, &device.Config{Name: device.Soft})
		info := h.Device.Info()
		for want, config := range map[string]qp.Config{
			"Type is unknown": {Type: 9},
			"RecvDepth is -1": {RecvDepth: -1},
			"MTU is 1500":     {MTU: 1500},
			"ServiceLevel":    {ServiceLevel: 16},
			"AckTimeout":      {AckTimeout: -1},
			"no port 9":       {Port: 9},
			"has no RoCE v1":  {GID: &device.GIDEntry{Type: device.GIDRoCEv1}},
			"another device":  {RecvCQ: other.CQ(nil)},

			fmt.Sprintf("SendSGE is 999, above the limit of %d", info.MaxSGE): {SendSGE: 999},
		} {
			_, err := qp.New(h.Device, &config)
			assert.ErrorContains(t, err, want)
		}
		_, err := qp.New(h.Device, &qp.Config{Inline: 100000})
		assert.ErrorContains(t, err, "Inline is 100000, above the limit of ")
		_, err = qp.New(nil, nil)
		assert.ErrorContains(t, err, "the device is nil")

		a, b := h.QP(nil), h.QP(nil)
		assert.ErrorContains(t, a.Connect(qp.Address{QP: 1 << 24}), "24 bits")
		assert.ErrorContains(t, a.Connect(qp.Address{MTU: 3}), "the peer's MTU is 3")
		h.Connect(a, b)
		requireEcho(h, a, b)
	})
}

func TestDefaultsShrinkToASmallDevice(t *testing.T) {
	for _, inline := range []int{0, 20} {
		h := verbstest.Faulty(t, func(m *soft.Model) {
			m.MaxInline, m.MaxMessage, m.MTU = inline, 1000, 256
			m.Attr.MaxSGE, m.Attr.MaxQPDepth, m.Attr.MaxCQEntries, m.Attr.MaxSRQDepth = 1, 6, 8, 0
			m.Attr.Capabilities = 0
		})
		a, b := h.Pair(nil)
		assert.Equal(t, qp.Limits{SendDepth: 4, RecvDepth: 4, SendSGE: 1, RecvSGE: 1, Inline: inline, Message: 1000}, a.Limits())
		assert.False(t, a.Extended())
		assert.Equal(t, 8, h.CQ(nil).Stats().Entries)
		for want, config := range map[string]qp.Config{
			fmt.Sprintf("Inline is 220, above the limit of %d on device soft0", inline): {Inline: 220},

			"SendDepth is 7, above the limit of 6": {SendDepth: 7},
			"RecvSGE is 2, above the limit of 1":   {RecvSGE: 2},
			"MTU is 512, above the limit of 256":   {MTU: 512},
		} {
			_, err := qp.New(h.Device, &config)
			assert.ErrorContains(t, err, want)
		}

		refused(t, "1001 bytes are above the port's limit of 1000")(a.Send(h.Empty(1001)))
		_, err := a.FetchAdd(buffer.NewRemote(8, 8, 1, buffer.RemoteAtomic), 1)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = a.NewWindow()
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = qp.NewSRQ(h.Device, nil)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorIs(t, h.QP(&qp.Config{Type: qp.UD}).Attach(group, 0), errors.ErrUnsupported)
		requireEcho(h, a, b)
	}
}

func TestConnectNamesAnUnreachableGIDAndFindsOneThatMoved(t *testing.T) {
	h := verbstest.Faulty(t)
	a, b := h.QP(nil), h.QP(nil)
	h.Faults.MoveGID(3)
	h.Faults.FailNth(soft.CallModify, 1, syscall.ENETUNREACH)
	err := a.Connect(b.Address())
	require.ErrorIs(t, err, syscall.ENETUNREACH)
	require.ErrorContains(t, err, fmt.Sprintf("GID %v cannot be reached from GID index 3", b.Address().GID))
	h.Connect(a, b)
	requireEcho(h, a, b)
}
