//go:build linux

package channel

import (
	"context"
	"errors"
	"io"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestRecvIntoPutsEveryMessageInTheCallersMemory(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		const offset, most = 4099, 3 << 20
		client, server := pair(t, config)
		ctx, arena := testContext(t), whole(t, server.ep, mapMemory(t, offset+most+1), false)
		for i, size := range []int{0, 100, 5000, 100_000, most, 1 << 20, 1 << 20} {
			b, copied := alloc(t, client, i, size), server.Stats().BytesCopied
			sent := async(func() error { return client.SendMessage(ctx, []byte("head"), b) })
			m, err := server.RecvInto(ctx, arena.Slice(offset, offset+most))
			require.NoError(t, err)
			require.NoError(t, <-sent)
			requirePattern(t, m.Bytes(), i, size)
			requirePattern(t, arena.Bytes()[offset:][:size], i, size)
			require.Equal(t, "head", string(m.Header()))
			m.Release()
			if lent := config.Transport == SHM && !onQueuePair(config); size > defaultWindow && !lent {
				require.Equal(t, copied, server.Stats().BytesCopied, "a message of %d bytes", size)
			}
		}
		require.Zero(t, arena.Bytes()[offset-1]|arena.Bytes()[offset+most])
		require.EqualValues(t, 7, server.Stats().MessagesReceived)
		require.Zero(t, lazyBytes(server.ep))
	})
}

func TestRecvIntoLeavesAMessageThatItCannotTake(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		ctx := testContext(t)
		for _, size := range []int{100, 1 << 20} {
			sent := sendAsync(ctx, t, client, 1, size)
			_, err := server.RecvInto(ctx, alloc(t, server, 0, size-1))
			require.ErrorIs(t, err, io.ErrShortBuffer)
			_, err = server.RecvInto(ctx, whole(t, server.ep, mapMemory(t, size), true).Retain())
			require.ErrorContains(t, err, "read-only")
			expect(t, server, 1, size)
			require.NoError(t, <-sent)
		}
	})
}

func TestAMessageOutlivesTheRecvIntoThatStartedIt(t *testing.T) {
	checkResources(t)
	const size = 1 << 20
	a, faults := simulatedCard("a", nil)
	b, _ := simulatedCard("b", nil)
	client, server := connect(t, open(t, a), listen(t, open(t, b)))
	arena := whole(t, server.ep, mapMemory(t, size), false)
	sent := sendAsync(testContext(t), t, client, 1, size)
	awaitReadable(t, server)
	faults.HoldIncoming()
	ctx, cancel := context.WithCancel(t.Context())
	_, err := server.RecvInto(cancelledOnWait{ctx, cancel}, arena.Retain())
	require.ErrorIs(t, err, context.Canceled)
	faults.ReleaseIncoming()

	m, err := server.Recv(testContext(t))
	require.NoError(t, err)
	defer m.Release()
	requirePattern(t, m.Bytes(), 1, size)
	require.Equal(t, mem.Addr(arena.Bytes()), mem.Addr(m.Bytes()))
	require.NoError(t, <-sent)
}

// cancelledOnWait is a context that ends as soon as somebody waits on it.
type cancelledOnWait struct {
	context.Context
	cancel context.CancelFunc
}

func (c cancelledOnWait) Done() <-chan struct{} {
	c.cancel()
	return c.Context.Done()
}

func TestReadsOfADroppedMessageEndBeforeRecvIntoReusesTheirMemory(t *testing.T) {
	checkResources(t)
	const size = 1 << 20
	a, b := openRailHost(t, Config{}, 10), openRailHost(t, Config{}, 10)
	server, client := connectRogue(t, b.Endpoint, listen(t, a.Endpoint))
	arena := whole(t, b.Endpoint, mapMemory(t, size), false)
	sent := sendAsync(testContext(t), t, client, 1, size)
	awaitReadable(t, server.Conn)
	send(t, client, 2, 100)
	// Without a shared receive queue the FIN needs credit, which the client must hear of before it goes deaf.
	server.await(t, wire.KindPack, 1)
	require.NoError(t, server.Flush(testContext(t)))
	reading := make(chan struct{})
	stall := sync.OnceFunc(func() {
		a.nics[0].HoldIncoming()
		close(reading)
	})
	b.nics[0].WatchPosts(func(op driver.Op, _ driver.SGE) {
		if op == driver.OpRead {
			stall()
		}
	})
	var m buffer.Buffer
	received := async(func() (err error) {
		m, err = server.RecvInto(testContext(t), arena.Retain())
		return err
	})
	<-reading
	closed := async(client.Close)
	server.await(t, wire.KindFin, 1)
	a.nics[0].ReleaseIncoming()
	require.NoError(t, errors.Join(<-received, <-closed))
	defer m.Release()
	require.Error(t, <-sent)
	<-server.Done()
	requirePattern(t, m.Bytes(), 2, 100)
}
