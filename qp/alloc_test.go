//go:build linux && !race

package qp_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func TestOperationsAllocateNothing(t *testing.T) {
	configs := []*device.Config{{Name: device.Soft}}
	if verbstest.Real() {
		configs = append(configs, &device.Config{NoFallback: true})
	}
	for _, config := range configs {
		// A leak check allocates, so this host has none.
		dev, err := device.Open(config)
		require.NoError(t, err)
		defer dev.Close()
		h := &host{T: t, Ctx: t.Context(), Device: dev}
		h.Pool, err = buffer.NewPool(dev, nil)
		require.NoError(t, err)
		for _, spin := range []cq.Config{{}, {Spin: -1}} {
			a, b := h.Pair(&qp.Config{SendCQ: h.CQ(&spin)})
			checkAllocations(h, a, b)
		}
	}
}

func checkAllocations(h *host, a, b *qp.QP) {
	_, remote := h.Region(4096, anyUse)
	local, more := h.Empty(1000), h.Empty(100)
	var set cq.Set[int]
	do := func(f cq.Future, err error) {
		if err == nil {
			_, err = f.Wait(h.Ctx)
		}
		if err != nil {
			h.T.Fatal(err)
		}
	}
	for name, op := range map[string]func(){
		"read":         func() { do(a.Read(local, remote.Slice(8, 2000), qp.And(more))) },
		"write":        func() { do(a.Write(local, remote, qp.Fence())) },
		"inline":       func() { do(a.WriteInline([]byte("on the stack"), remote)) },
		"atomic":       func() { do(a.FetchAdd(remote, 1)) },
		"atomic write": func() { do(a.AtomicWrite(remote, 1)) },
		"flush":        func() { do(a.Flush(remote, qp.Visibility)) },
		"message": func() {
			in, err := h.Pool.TryAlloc(1000)
			received, _ := b.Recv(in)
			do(a.Send(local, qp.Imm(1)))
			do(received, err)
			in.Release()
		},
		"batch and set": func() {
			err := a.Batch(func(batch *qp.Batch) error {
				batch.Write(local, remote, qp.Unsignaled())
				set.Add(batch.Read(local, remote), 1)
				return nil
			})
			if _, _, failure := set.Next(h.Ctx); err != nil || failure != nil {
				h.T.Fatal(err, failure)
			}
		},
	} {
		assert.Zero(h.T, testing.AllocsPerRun(50, op), "%s on %s", name, h.Device.Info().Name)
	}
}
