//go:build linux

package qp_test

import (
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

// expose binds w to 100 new bytes of the pool, which it alone then holds.
func expose(h *host, w *qp.Window, use buffer.Use) buffer.Remote {
	h.T.Helper()
	local := alloc(h, 100)
	defer local.Release()
	copy(local.Bytes(), pattern(100, 5))
	remote, bound, err := w.Bind(local, use)
	h.Do(bound, err)
	return remote
}

func newWindow(h *host, q *qp.QP) *qp.Window {
	h.T.Helper()
	w, err := q.NewWindow()
	require.NoError(h.T, err)
	return w
}

func TestAWindowHoldsItsMemoryUntilItsKeyIsDead(t *testing.T) {
	eachPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		in := h.Empty(100)
		for how, revoke := range map[string]func(owner, peer *qp.QP, w *qp.Window, remote buffer.Remote){
			"Invalidate": func(_, _ *qp.QP, w *qp.Window, _ buffer.Remote) { h.Do(w.Invalidate()) },
			"Close":      func(_, _ *qp.QP, w *qp.Window, _ buffer.Remote) { require.NoError(t, w.Close()) },
			"the peer": func(owner, peer *qp.QP, _ *qp.Window, remote buffer.Remote) {
				received := h.Posted(owner.Recv())
				h.Do(peer.SendInline(nil, qp.Invalidate(remote)))
				assert.Equal(t, remote.Key(), h.Wait(received).Invalidated)
			},
		} {
			owner, peer := h.Pair(config)
			w := newWindow(h, owner)
			remote := expose(h, w, buffer.RemoteRead)
			h.Do(peer.Read(in, remote))
			assert.Equal(t, pattern(100, 5), in.Bytes())
			assert.Equal(t, 2, h.Pool.Stats().Buffers)

			revoke(owner, peer, w, remote)
			assert.Equal(t, 1, h.Pool.Stats().Buffers, how)
			assert.Equal(t, cq.RemoteAccess, h.Failure(h.Posted(peer.Read(in, remote))).Status, how)
		}
	})
}

func TestAWindowOpensOnlyItsBytesToOnlyItsPeer(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		for what, trespass := range map[string]func(peer *qp.QP, remote buffer.Remote) (cq.Future, error){
			"one byte further": func(peer *qp.QP, r buffer.Remote) (cq.Future, error) {
				return peer.Read(h.Empty(101), buffer.NewRemote(r.Addr(), 101, r.Key(), anyUse))
			},
			"a write": func(peer *qp.QP, r buffer.Remote) (cq.Future, error) {
				return peer.WriteInline([]byte{1}, buffer.NewRemote(r.Addr(), 100, r.Key(), anyUse))
			},
			"another connection": func(_ *qp.QP, r buffer.Remote) (cq.Future, error) {
				stranger, _ := h.Pair(nil)
				return stranger.Read(h.Empty(100), r)
			},
		} {
			owner, peer := h.Pair(nil)
			remote := expose(h, newWindow(h, owner), buffer.RemoteRead)
			assert.Equal(t, cq.RemoteAccess, h.Failure(h.Posted(trespass(peer, remote))).Status, what)
			require.NoError(t, owner.Close(), "with its window bound")
		}
	})
}

func TestAWindowNeverRepeatsAKey(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		owner, peer := h.Pair(nil)
		w, keys := newWindow(h, owner), map[uint32]bool{}
		for range 300 {
			keys[expose(h, w, buffer.RemoteRead).Key()] = true
			h.Do(w.Invalidate())
		}
		assert.Len(t, keys, 300)
		h.Do(peer.FetchAdd(expose(h, w, buffer.RemoteAtomic), 1))
	})
}

func TestMisuseOfAWindowIsRefused(t *testing.T) {
	h := verbstest.Faulty(t)
	owner, peer := h.Pair(nil)
	w, local := newWindow(h, owner), h.Empty(100)
	bind := func(local buffer.Buffer, use buffer.Use) error {
		_, f, err := w.Bind(local, use)
		if err == nil {
			f.Discard()
		}
		return err
	}
	refused(t, "not bound")(w.Invalidate())
	require.ErrorContains(t, bind(local, buffer.RemoteFlush), "the use is RemoteFlush")
	require.ErrorContains(t, bind(h.Empty(0), buffer.RemoteRead), "empty")
	h.Faults.FailNth(soft.CallPostSend, 1, syscall.EIO)
	require.ErrorIs(t, bind(local, buffer.RemoteRead), syscall.EIO)

	h.Faults.HoldCompletions(soft.SendCompletions)
	require.NoError(t, bind(local, buffer.RemoteRead))
	require.ErrorIs(t, bind(local, buffer.RemoteRead), syscall.EBUSY)
	require.ErrorIs(t, w.Close(), syscall.EBUSY)
	h.Faults.ReleaseCompletions()
	require.NoError(t, w.Close())
	require.NoError(t, w.Close())
	require.ErrorIs(t, bind(local, buffer.RemoteRead), net.ErrClosed)
	requireEcho(h, owner, peer)
}
