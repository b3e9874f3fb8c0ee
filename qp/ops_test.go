//go:build linux

package qp_test

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func TestOperationsOnBothKindsOfConnection(t *testing.T) {
	everyPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		for _, config.Type = range []qp.Type{qp.RC, qp.UC} {
			if h.Quirks().Lacks(config.Type) {
				_, err := qp.New(h.Device, config)
				require.ErrorIs(t, err, errors.ErrUnsupported)
				require.ErrorContains(t, err, "no unreliable connections")
				continue
			}
			a, b := h.Pair(config)
			for _, size := range []int{0, 1, 64, 65, 4097, 20000} {
				in := h.Empty(size + 10)
				received := h.Posted(b.Recv(in))
				assert.Equal(t, size, h.Do(a.Send(h.Buffer(pattern(size, 1)))).Length)
				c := h.Wait(received)
				assert.Equal(t, []any{size, b.Num(), false}, []any{c.Length, c.QP, c.HasImm})
				assert.Equal(t, append(pattern(size, 1), make([]byte, 10)...), in.Bytes())
			}

			in, data := h.Empty(8), []byte("inline")
			received := h.Posted(b.Recv(in))
			sent := h.Posted(a.SendInline(data, qp.Imm(0x01020304), qp.Solicited()))
			clear(data)
			h.Wait(sent)
			c := h.Wait(received)
			assert.Equal(t, []any{true, uint32(0x01020304), false}, []any{c.HasImm, c.Imm, c.Written})
			assert.Equal(t, "inline", string(in.Bytes()[:c.Length]))

			memory, remote := h.Region(1000, buffer.RemoteWrite)
			received = h.Posted(b.Recv())
			h.Do(a.WriteInline([]byte("head"), remote))
			h.Do(a.Write(h.Buffer(pattern(900, 2)), remote.Slice(100, 1000), qp.Imm(7)))
			c = h.Wait(received)
			assert.Equal(t, []any{900, uint32(7), true}, []any{c.Length, c.Imm, c.Written})
			assert.Equal(t, slices.Concat([]byte("head"), make([]byte, 96), pattern(900, 2)), memory)
		}
	})
}

func TestOperationsGatherAndScatter(t *testing.T) {
	everyPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		a, b := h.Pair(config)
		data := pattern(5000, 3)
		parts := []qp.Option{qp.And(h.Empty(0)), qp.And(h.Buffer(data[10:3000])), qp.And(h.Buffer(data[3000:]))}
		first, second := h.Empty(4000), h.Empty(1000)
		received := h.Posted(b.Recv(first, second))
		h.Do(a.Send(h.Buffer(data[:10]), parts...))
		assert.Equal(t, 5000, h.Wait(received).Length)
		assert.Equal(t, data, slices.Concat(first.Bytes(), second.Bytes()))

		_, remote := h.Region(5000, anyUse&^buffer.RemoteAtomic)
		first, second = h.Empty(1), h.Empty(4999)
		h.Do(a.Write(h.Buffer(data[:10]), remote, parts...))
		assert.Equal(t, 5000, h.Do(a.Read(first, remote, qp.And(second))).Length)
		assert.Equal(t, data, slices.Concat(first.Bytes(), second.Bytes()))
	})
}

func TestOperationsAreAtomic(t *testing.T) {
	eachPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		memory, remote := h.Region(16, buffer.RemoteAtomic)
		word := remote.Slice(8, 16)
		a, _ := h.Pair(config)
		assert.Zero(t, h.Do(a.CompareSwap(word, 0, 0x0102030405060708)).Value)
		assert.EqualValues(t, 0x0102030405060708, h.Do(a.CompareSwap(word, 1, 99)).Value)
		assert.EqualValues(t, 0x0102030405060708, h.Do(a.CompareSwap(word, 0x0102030405060708, 0)).Value)

		var seen [60]bool
		var adders sync.WaitGroup
		for range 3 {
			q, _ := h.Pair(config)
			adders.Go(func() {
				for range 20 {
					seen[h.Do(q.FetchAdd(word, 1)).Value] = true
				}
			})
		}
		adders.Wait()
		assert.NotContains(t, seen, false)
		assert.EqualValues(t, 60, binary.NativeEndian.Uint64(memory[8:]))
	})
}

func TestOperationsBehindAFenceSeeTheRead(t *testing.T) {
	everyPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		a, _ := h.Pair(config)
		source, from := h.Region(50000, buffer.RemoteRead)
		target, to := h.Region(50000, buffer.RemoteWrite)
		copy(source, pattern(50000, 4))
		local := h.Empty(50000)
		var written cq.Future
		require.NoError(t, a.Batch(func(b *qp.Batch) error {
			b.Read(local, from, qp.Unsignaled())
			written = b.Write(local, to, qp.Fence())
			return nil
		}))
		h.Wait(written)
		assert.Equal(t, source, target)
	})
}

func TestTwoDevicesShareAPoolAndSettleOnTheLowerMTU(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		other := verbstest.Open(t, &device.Config{Name: h.Device.Info().Name})
		a, b := h.Connect(h.QP(&qp.Config{MTU: 512}), other.QP(nil))
		requireEcho(h, a, b)
		requireEcho(h, b, a)
		for _, q := range []*qp.QP{a, b} {
			attr, err := q.Query()
			require.NoError(t, err)
			assert.Equal(t, []any{qp.StateRTS, 512}, []any{attr.State, attr.MTU})
		}
	})
}

func TestEachDirectionCompletesOnItsOwnQueue(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		sends := h.CQ(&cq.Config{Vector: h.Device.Info().CompVectors - 1})
		receives := h.CQ(nil)
		a, b := h.Pair(&qp.Config{SendCQ: sends, RecvCQ: receives})
		requireEcho(h, a, b)
		_, remote := h.Region(8, anyUse)
		h.Do(a.FetchAdd(remote, 1))
		assert.EqualValues(t, 2, sends.Stats().Completions)
		assert.EqualValues(t, 1, receives.Stats().Completions)
	})
}

func TestConnectingByHand(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		model, _ := h.Pair(nil)
		attr, err := model.Query()
		require.NoError(t, err)
		manual, peer := h.QP(&qp.Config{Manual: true}), h.QP(nil)
		attr.DestQP, attr.RecvPSN, attr.SendPSN, attr.Access = peer.Num(), peer.Address().PSN, 5, 0
		modify := func(state qp.State, mask qp.Mask) error {
			attr.State = state
			return manual.Modify(attr, mask|qp.AttrState)
		}

		require.ErrorContains(t, modify(qp.StateRTS, 0), "cannot go from RESET to RTS")
		require.ErrorContains(t, modify(qp.StateInit, qp.AttrPort|qp.AttrAccess|qp.AttrQKey),
			"missing attributes: PKeyIndex; surplus attributes: QKey")
		require.NoError(t, modify(qp.StateInit, qp.AttrPort|qp.AttrAccess|qp.AttrPKeyIndex))
		require.NoError(t, modify(qp.StateRTR,
			qp.AttrPath|qp.AttrMTU|qp.AttrDestQP|qp.AttrRecvPSN|qp.AttrMaxReadsIn|qp.AttrMinRNRTimer))
		require.NoError(t, modify(qp.StateRTS,
			qp.AttrSendPSN|qp.AttrTimeout|qp.AttrRetries|qp.AttrRNRRetries|qp.AttrMaxReadsOut))
		address := model.Address()
		address.QP, address.PSN = manual.Num(), 5
		require.NoError(t, peer.Connect(address))
		requireEcho(h, manual, peer)

		pending := h.Posted(manual.Recv())
		require.NoError(t, modify(qp.StateError, 0))
		assert.Equal(t, cq.Flushed, h.Failure(pending).Status)
		require.NoError(t, modify(qp.StateReset, 0))
		require.NoError(t, manual.Err())
	})
}
