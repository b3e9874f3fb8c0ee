//go:build linux

//verbena:rdma

package buffer_test

import (
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
)

func newRing(h *host, size int) *buffer.Ring {
	ring, err := buffer.NewRing(h.Device, &buffer.RingConfig{Size: size})
	require.NoError(h.T, err)
	return ring
}

func TestARingChecksItsSizes(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		ring := newRing(h, limit)
		for _, n := range []int{-1, limit + 1} {
			_, err := ring.Alloc(h.Ctx, n)
			require.ErrorContains(t, err, "range of 0 to 1048576")
		}
		all, err := ring.TryAlloc(limit)
		require.NoError(t, err)
		defer all.Release()
		_, err = ring.TryAlloc(0)
		require.ErrorIs(t, err, buffer.ErrExhausted)

		_, err = buffer.NewRing(h.Device, &buffer.RingConfig{Size: -1})
		require.ErrorContains(t, err, "ring of -1 bytes")
		_, err = buffer.NewRing(nil, nil)
		require.ErrorContains(t, err, "device is nil")
		byDefault, err := buffer.NewRing(h.Device, nil)
		require.NoError(t, err)
		assert.Positive(t, byDefault.Stats().Registered)
	})
}

func TestGoroutinesShareARingRoundABufferThatOutlivesTheDevice(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		ring := newRing(h, 64<<10)
		kept, err := ring.TryAlloc(100)
		require.NoError(t, err)
		copy(kept.Bytes(), verbstest.Pattern(100, 9))
		var all sync.WaitGroup
		for id := range 8 {
			all.Go(func() {
				for i := range 100 {
					n := i * id * 997 % (40 << 10)
					b, err := ring.Alloc(h.Ctx, n)
					if !assert.NoError(t, err) {
						return
					}
					assert.True(t, n < 4096 || mem.Addr(b.Bytes())%4096 == 0)
					want := verbstest.Pattern(n, id)
					copy(b.Bytes(), want)
					all.Go(func() {
						assert.Equal(t, string(want), string(b.Bytes()))
						b.Release()
					})
				}
			})
		}
		all.Wait()

		require.NoError(t, h.Device.Close())
		_, err = ring.Alloc(h.Ctx, 1)
		require.ErrorIs(t, err, net.ErrClosed)
		assert.Equal(t, verbstest.Pattern(100, 9), kept.Bytes())
		assert.Equal(t, 64<<10, ring.Stats().Registered)
		kept.Release()
		assert.Zero(t, ring.Stats().Registered)
		require.NoError(t, ring.Close())
	})
}
