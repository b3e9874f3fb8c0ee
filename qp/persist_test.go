//go:build linux

package qp_test

import (
	"encoding/binary"
	"errors"
	"os"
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

// requireCommit writes a record, flushes it, and publishes it with an atomic write.
func requireCommit(h *host, q *qp.QP, memory []byte, remote buffer.Remote, placement qp.Placement) {
	h.T.Helper()
	clear(memory)
	var futures []cq.Future
	require.NoError(h.T, q.Batch(func(b *qp.Batch) error {
		record := remote.Slice(8, 3008)
		b.Write(h.Buffer(pattern(3000, 1)), record, qp.Unsignaled())
		futures = append(futures, b.Flush(record, placement), b.AtomicWrite(remote, 0x0102030405060708),
			b.Flush(remote.Slice(0, 3), placement))
		return nil
	}))
	assert.Equal(h.T, 3000, h.Wait(futures[0]).Length)
	assert.Equal(h.T, pattern(3000, 1), memory[8:3008])
	h.Wait(futures[1])
	h.Wait(futures[2])
	assert.EqualValues(h.T, 0x0102030405060708, binary.NativeEndian.Uint64(memory))
}

func TestFlushAndAtomicWrite(t *testing.T) {
	everyPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		a, _ := h.Pair(config)
		memory, remote := h.Region(4096, buffer.RemoteWrite|buffer.Persistent)
		has, native := h.Device.Info().Capabilities.Has, a.Native(remote)
		t.Logf("native: %+v", native)
		assert.Equal(t, a.Extended() && has(device.FlushVisibility), native.Visibility)
		assert.Equal(t, a.Extended() && has(device.AtomicWrite), native.AtomicWrite)
		if os.Getenv("VERBENA_TEST_RDMA_CORE") != "" && !config.Classic && h.Faults == nil {
			assert.True(t, native.Visibility && native.AtomicWrite, "this rdma-core has both")
		}
		requireCommit(h, a, memory, remote, qp.Visibility)
		requireCommit(h, a, memory, remote, qp.Persistence)
	})
}

func TestFlushIsNativeOnlyIfBothEndsHaveIt(t *testing.T) {
	modern := verbstest.Faulty(t)
	old := verbstest.Faulty(t, func(m *soft.Model) {
		m.Attr.Capabilities &^= driver.CapFlushVisibility | driver.CapFlushPersistence | driver.CapAtomicWrite
		m.MaxInline = 0
	})
	for _, ends := range [][2]*host{{modern, modern}, {modern, old}, {old, modern}} {
		from, to := ends[0], ends[1]
		a, _ := from.Connect(from.QP(nil), to.QP(nil))
		memory, remote := to.Region(4096, buffer.RemoteWrite|buffer.Persistent)
		native, reads := from == to, 0
		assert.Equal(t, qp.Native{Visibility: native, Persistence: native, AtomicWrite: native}, a.Native(remote))
		from.Faults.WatchPosts(func(op driver.Op, _ driver.SGE) {
			if op == driver.OpRead {
				reads++
			}
		})
		requireCommit(from, a, memory, remote, qp.Persistence)
		assert.Equal(t, map[bool]int{true: 0, false: 2}[native], reads)
	}
}

func TestFlushForPersistenceNeedsThePeersDeclaration(t *testing.T) {
	eachPosting(t, func(t *testing.T, h *host, config *qp.Config) {
		a, _ := h.Pair(config)
		_, remote := h.Region(64, buffer.RemoteWrite|buffer.RemoteFlush)
		_, err := a.Flush(remote, qp.Persistence)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "has not declared")
		h.Do(a.Flush(remote, qp.Visibility))
	})
}
