//go:build linux

package qp_test

import (
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func TestAPoolStaysReadyOnEveryFamily(t *testing.T) {
	verbstest.EachFamily(t, func(t *testing.T, h *host) {
		pool := newPool(h, 1, nil)
		old, _ := h.Connect(get(h, pool), h.QP(nil))
		extra, pending := get(h, pool), h.Posted(old.Recv())
		require.NoError(t, errors.Join(pool.Put(old), pool.Put(extra)))
		assert.ErrorIs(t, h.Failure(pending), net.ErrClosed)
		assert.ErrorIs(t, pool.Put(old), net.ErrClosed)
		assert.Equal(t, 1, pool.Idle())

		next, peer := h.Connect(get(h, pool), h.QP(nil))
		requireEcho(h, next, peer)
		require.NoError(t, errors.Join(pool.Close(), pool.Put(next)))
		assert.Zero(t, pool.Idle())
	})
}

func TestResetWorksOrSaysWhyNot(t *testing.T) {
	verbstest.EachFamily(t, func(t *testing.T, h *host) {
		a, _ := h.Pair(nil)
		err := a.Reset()
		if !h.Quirks().Has(driver.QuirkNoReset) {
			require.NoError(t, err)
			a, b := h.Connect(a, h.QP(nil))
			requireEcho(h, a, b)
			return
		}
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "takes RESET for ERR")
		assert.ErrorIs(t, a.Err(), net.ErrClosed)
	})
}

func TestInlinePostsWorkOnEveryFamily(t *testing.T) {
	verbstest.EachFamily(t, func(t *testing.T, h *host) {
		a, b := h.Pair(&qp.Config{Inline: 96})
		require.Equal(t, 96, a.Limits().Inline)
		first, second, data := h.Empty(96), h.Empty(1), make([]byte, 96)
		require.NoError(t, a.Batch(func(batch *qp.Batch) error {
			batch.SendInline(data[:copy(data, pattern(96, 1))], qp.Unsignaled())
			batch.SendInline(data[:copy(data, pattern(1, 2))], qp.Unsignaled())
			return nil
		}))
		clear(data)
		assert.Equal(t, 96, h.Do(b.Recv(first)).Length)
		assert.Equal(t, 1, h.Do(b.Recv(second)).Length)
		assert.Equal(t, [][]byte{pattern(96, 1), pattern(1, 2)}, [][]byte{first.Bytes(), second.Bytes()})

		refused(t, "Inline limit of 96")(a.SendInline(make([]byte, 97)))
		_, err := qp.New(h.Device, &qp.Config{Inline: 513})
		assert.ErrorContains(t, err, "Inline")
	})
}
