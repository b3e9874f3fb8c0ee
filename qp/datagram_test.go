//go:build linux

package qp_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

// group is interface-local, so no datagram for it leaves the host.
var group = device.GID(netip.MustParseAddr("ff01::1234").As16())

func handleTo(h *host, from *qp.QP, to qp.Address) *qp.AddressHandle {
	h.T.Helper()
	handle, err := from.NewAddressHandle(to)
	require.NoError(h.T, err)
	return handle
}

func TestDatagramsCanBeAnswered(t *testing.T) {
	eachPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		config.Type, config.QKey = qp.UD, 0x1234
		a, b := h.QP(config), h.QP(config)
		mtu := int(a.Limits().Message)
		to := qp.To(handleTo(h, a, b.Address()))
		refused(t, fmt.Sprintf("above the MTU of %d", mtu))(a.Send(h.Empty(mtu+1), to))
		refused(t, "needs a destination")(a.SendInline(nil))
		refused(t, "one destination")(a.SendInline(nil, to, to))
		refused(t, "handle is nil")(a.SendInline(nil, qp.To(nil)))
		_, remote := h.Region(8, anyUse)
		refused(t, "UD lacks")(a.WriteInline(nil, remote, to))
		require.ErrorIs(t, a.Connect(b.Address()), errors.ErrUnsupported)

		question, answer := h.Empty(qp.GRHSize+mtu), h.Empty(qp.GRHSize+2)
		asked, answered := h.Posted(b.Recv(question)), h.Posted(a.Recv(answer))
		h.Do(a.Send(h.Buffer(pattern(mtu, 1)), to, qp.Imm(9)))
		c := h.Wait(asked)
		assert.Equal(t, []any{qp.GRHSize + mtu, a.Num(), uint32(9)}, []any{c.Length, c.From.QP, c.Imm})
		assert.Equal(t, pattern(mtu, 1), question.Bytes()[qp.GRHSize:])

		_, err := b.ReplyHandle(c, h.Empty(39))
		require.ErrorContains(t, err, "header of 40")
		back, err := b.ReplyHandle(c, question)
		require.NoError(t, err)
		h.Do(b.SendInline([]byte("ok"), qp.To(back)))
		assert.Equal(t, b.Num(), h.Wait(answered).From.QP)
		assert.Equal(t, "ok", string(answer.Bytes()[qp.GRHSize:]))
	})
}

func TestMulticastReachesTheAttached(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		config := &qp.Config{Type: qp.UD, GID: joinGroup(h)}
		sender, stays, leaves := h.QP(config), h.QP(config), h.QP(config)
		require.ErrorContains(t, stays.Attach(sender.Address().GID, 0), "not that of a multicast group")
		require.ErrorContains(t, stays.Detach(group, 0xc001), "not attached")
		to := qp.To(handleTo(h, sender, qp.Address{GID: group, LID: 0xc001, QP: qp.MulticastQP}))
		next := func(q *qp.QP) func() string {
			in := h.Empty(qp.GRHSize + 8)
			f := h.Posted(q.Recv(in))
			return func() string { return string(in.Bytes()[qp.GRHSize:h.Wait(f).Length]) }
		}
		require.NoError(t, errors.Join(stays.Attach(group, 0xc001), leaves.Attach(group, 0xc001)))
		first, second := next(stays), next(leaves)
		h.Do(sender.SendInline([]byte("all"), to))
		assert.Equal(t, []string{"all", "all"}, []string{first(), second()})

		require.NoError(t, leaves.Detach(group, 0xc001))
		first, second = next(stays), next(leaves)
		h.Do(sender.SendInline([]byte("group"), to))
		assert.Equal(t, "group", first())
		h.Do(sender.SendInline([]byte("direct"), qp.To(handleTo(h, sender, leaves.Address()))))
		assert.Equal(t, "direct", second())
		require.NoError(t, stays.Close(), "while attached")
	})
}

// joinGroup has the host join the group, as RoCE needs, and returns a GID of the group's family.
// On another link layer it returns nil.
func joinGroup(h *host) *device.GIDEntry {
	table, err := h.Device.GIDs(1)
	require.NoError(h.T, err)
	for _, entry := range table {
		if entry.Type == device.GIDRoCEv2 && entry.GID.Addr().Is6() && entry.IfIndex != 0 {
			link, err := net.InterfaceByIndex(entry.IfIndex)
			require.NoError(h.T, err)
			socket, err := net.ListenMulticastUDP("udp6", link, &net.UDPAddr{IP: group[:]})
			require.NoError(h.T, err)
			h.T.Cleanup(func() { assert.NoError(h.T, socket.Close()) })
			return &entry
		}
	}
	return nil
}

func TestAnAddressHandleOutlivesItsSends(t *testing.T) {
	h := verbstest.Faulty(t)
	a, b := h.QP(&qp.Config{Type: qp.UD}), h.QP(&qp.Config{Type: qp.UD})
	handle := handleTo(h, a, b.Address())
	received := h.Posted(b.Recv(h.Empty(100)))
	h.Faults.HoldCompletions(soft.SendCompletions)
	require.NoError(t, a.Batch(func(batch *qp.Batch) error {
		batch.SendInline([]byte("x"), qp.To(handle), qp.Unsignaled())
		return handle.Close()
	}))
	_, err := a.SendInline(nil, qp.To(handle))
	require.ErrorIs(t, err, net.ErrClosed)
	assert.Equal(t, qp.GRHSize+1, h.Wait(received).Length)
	require.NoError(t, handle.Close())
}
