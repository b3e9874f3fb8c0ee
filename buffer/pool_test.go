//go:build linux

//verbena:rdma

package buffer_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type host = verbstest.Host

const limit = 1 << 20

func newPool(h *host) *buffer.Pool {
	pool, err := buffer.NewPool(h.Device, &buffer.PoolConfig{Limit: limit})
	require.NoError(h.T, err)
	return pool
}

func take(t *testing.T, pool *buffer.Pool, n int) buffer.Buffer {
	t.Helper()
	b, err := pool.TryAlloc(n)
	require.NoError(t, err)
	return b
}

func TestAnEmptyPoolGrantsWhateverFitsAtOnce(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		pool := newPool(h)
		for _, n := range []int{limit * 6 / 10, limit * 7 / 10, 0, 100, limit} {
			b := take(t, pool, n)
			assert.Equal(t, []int{n, n}, []int{b.Len(), cap(b.Bytes())})
			b.Release()
		}
		for _, n := range []int{-1, limit + 1} {
			_, err := pool.Alloc(h.Ctx, n)
			require.ErrorContains(t, err, "range of 0 to 1048576")
		}
		_, err := buffer.NewPool(h.Device, &buffer.PoolConfig{Limit: -1})
		require.ErrorContains(t, err, "Limit is -1")
	})
}

func TestAllocWaitsForAReleaseTheContextOrClose(t *testing.T) {
	h := verbstest.Faulty(t)
	pool := newPool(h)
	wait := func(ctx context.Context, end func()) error {
		result, before := make(chan error), pool.Stats().Waits
		go func() {
			b, err := pool.Alloc(ctx, 1)
			if err == nil {
				b.Release()
			}
			result <- err
		}()
		require.Eventually(t, func() bool { return pool.Stats().Waits > before }, verbstest.Patience, time.Millisecond)
		end()
		return verbstest.Receive(t, result)
	}
	all := take(t, pool, limit)
	_, err := pool.TryAlloc(1)
	require.ErrorIs(t, err, buffer.ErrExhausted)
	require.ErrorIs(t, wait(context.WithCancel(h.Ctx)), context.Canceled)
	require.NoError(t, wait(h.Ctx, all.Release))

	all = take(t, pool, limit)
	defer all.Release()
	require.ErrorIs(t, wait(h.Ctx, func() { assert.NoError(t, pool.Close()) }), net.ErrClosed)
}

func TestHeldBytesOutliveTheirDevice(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		whole := take(t, h.Pool, 5000)
		copy(whole.Bytes(), verbstest.Pattern(5000, 1))
		part, twin := whole.Slice(10, 20), whole.Retain()
		twin.Truncate(3)
		assert.Equal(t, 5000, whole.Len())
		assert.Empty(t, whole.Header())
		whole.Release()
		require.NoError(t, h.Device.Close())

		assert.Equal(t, verbstest.Pattern(3, 1), twin.Bytes())
		twin.Release()
		assert.Equal(t, verbstest.Pattern(20, 1)[10:], part.Bytes())
		assert.NotZero(t, h.Pool.Stats().Registered)
		part.Release()
		assert.Equal(t, buffer.PoolStats{}, h.Pool.Stats())
	})
}

func TestAStaleHandlePanicsAndSparesTheNextOwner(t *testing.T) {
	h := verbstest.Faulty(t)
	stale := take(t, h.Pool, 100)
	first := &stale.Bytes()[0]
	stale.Release()
	next := take(t, h.Pool, 100)
	defer next.Release()
	require.Same(t, first, &next.Bytes()[0])

	for name, use := range map[string]func(buffer.Buffer){
		"Bytes":    func(b buffer.Buffer) { b.Bytes() },
		"Header":   func(b buffer.Buffer) { b.Header() },
		"Retain":   func(b buffer.Buffer) { b.Retain() },
		"Slice":    func(b buffer.Buffer) { b.Slice(0, 1) },
		"Truncate": func(b buffer.Buffer) { b.Truncate(1) },
		"Release":  buffer.Buffer.Release,
	} {
		assert.PanicsWithValue(t, "verbena: "+name+" of a Buffer that was already released or sent", func() { use(stale) })
		assert.PanicsWithValue(t, "verbena: "+name+" of a zero Buffer", func() { use(buffer.Buffer{}) })
	}
	assert.Panics(t, func() { next.Slice(50, 101) })
	assert.Panics(t, func() { next.Truncate(101) })
	assert.Equal(t, []any{100, 1, false}, []any{next.Len(), h.Pool.Stats().Buffers, stale.IsZero()})
}
