//go:build linux

package faulttest

import (
	"bytes"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

const longSpin = time.Second

// holdUntilPolledBy withholds completions until the device is polled from within a function. So no
// event, timer or other goroutine can end that function's wait for it.
func holdUntilPolledBy(t *testing.T, faults *soft.Faults, which soft.Completions, function string) {
	faults.HoldCompletions(which)
	release := func() {
		faults.Hook(nil)
		faults.ReleaseCompletions()
	}
	t.Cleanup(release)
	faults.Hook(func(call soft.Call, _ soft.Phase) {
		if call == soft.CallPoll && bytes.Contains(debug.Stack(), []byte(function+"(")) {
			release()
		}
	})
}

func TestRegionWaitPollsForItself(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		const size = 10_000
		a := m.open(t, setup{Config: channel.Config{Spin: longSpin}})
		client, _ := connect(t, a, m.open(t, setup{}))
		region, err := a.Register(make([]byte, size))
		require.NoError(t, err)
		b, err := region.Buffer(0, size)
		require.NoError(t, err)
		holdUntilPolledBy(t, a.faults, soft.SendCompletions, "(*Region).Wait")
		require.NoError(t, client.Send(bounded(t), b))
		require.ErrorContains(t, region.Close(), "busy")
		require.NoError(t, region.Wait(bounded(t), 0, size))
		require.NoError(t, region.Close())
	})
}

func TestATryRecvLoopPollsForItself(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		b := m.open(t, sleepy)
		client, server := connect(t, m.open(t, sleepy), b)
		holdUntilPolledBy(t, b.faults, soft.RecvCompletions, "(*Conn).TryRecv")
		require.NoError(t, send(bounded(t), client, 1, 10))
		eventually(t, "the message has arrived", func() bool {
			message, ok, err := server.TryRecv()
			require.NoError(t, err)
			if ok {
				message.Release()
			}
			return ok
		})
	})
}

func TestAPoolsAllocPollsForItself(t *testing.T) {
	const size = 1 << 20
	h := verbstest.Faulty(t)
	queue := h.CQ(&cq.Config{Spin: longSpin})
	writer, _ := h.Pair(&qp.Config{SendCQ: queue, RecvCQ: queue})
	_, remote := h.Region(size, buffer.RemoteWrite)
	pool, err := buffer.NewPool(h.Device, &buffer.PoolConfig{Limit: size})
	require.NoError(t, err)
	whole, err := pool.TryAlloc(size)
	require.NoError(t, err)
	holdUntilPolledBy(t, h.Faults, soft.SendCompletions, "(*Pool).Alloc")
	written := h.Posted(writer.Write(whole, remote))
	whole.Release()
	_, err = pool.TryAlloc(size)
	require.Error(t, err, "the write holds all the memory")

	whole, err = pool.Alloc(h.Ctx, size)
	require.NoError(t, err)
	whole.Release()
	h.Wait(written)
}
