//go:build linux

package channel

import (
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

const overWindow = 6 << 20

func awaitAnnouncement(t *testing.T, c *Conn) { until(t, c, func() bool { return c.inbox.size > 0 }) }

func TestLargeMessagesKeepTheirPlace(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		lazy := sendAsync(testContext(t), t, client, 0, overWindow)
		awaitAnnouncement(t, server)
		send(t, client, 1, 10)
		send(t, client, 2, 100_000)
		send(t, client, 3, 1000)
		require.NoError(t, client.CloseWrite())
		require.NoError(t, client.Flush(testContext(t)))
		require.Empty(t, lazy, "it waits for Recv")
		for i, size := range []int{overWindow, 10, 100_000, 1000} {
			expect(t, server, i, size)
		}
		require.NoError(t, <-lazy)
		_, err := server.Recv(testContext(t))
		require.Equal(t, io.EOF, err)
	})
}

func TestCancelledLargeSendDeliversNothing(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		// The cancellation lands before the pull, and then at various points of the transfer.
		for round := range 8 {
			ctx, cancel := context.WithCancel(t.Context())
			sent := sendAsync(ctx, t, client, round, overWindow)
			awaitAnnouncement(t, server)
			if round > 0 {
				if m, ok, _ := server.TryRecv(); ok {
					t.Fatalf("%d bytes arrived before they were asked for", m.Len())
				}
				for range round * round / 4 {
					require.NoError(t, server.Flush(testContext(t)))
				}
			}
			cancel()
			err := <-sent
			send(t, client, 100, 10)
			if err == nil {
				require.NotZero(t, round)
				expect(t, server, round, overWindow)
			} else {
				require.Equal(t, context.Canceled, err)
			}
			expect(t, server, 100, 10)
		}
		require.NoError(t, client.Close())
		require.NoError(t, server.Close())
		require.Zero(t, client.ep.Stats().BuffersInUse+server.ep.Stats().BuffersInUse+int(server.ep.largeBudget.used))
	})
}

func TestLargeSendFailsWhenEitherSideCloses(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		sent := sendAsync(testContext(t), t, client, 0, overWindow)
		awaitAnnouncement(t, server)
		require.NoError(t, server.Close())
		require.ErrorIs(t, <-sent, syscall.EPIPE)

		client, server = pair(t, config)
		sent = sendAsync(testContext(t), t, client, 0, overWindow)
		awaitAnnouncement(t, server)
		send(t, client, 1, 10)
		require.NoError(t, client.Close())
		require.ErrorIs(t, <-sent, net.ErrClosed)
		expect(t, server, 1, 10)
		_, err := server.Recv(testContext(t))
		require.Equal(t, io.EOF, err)
	})
}

func TestMessageOverTheReceiversLimitFailsAlone(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		limited := config
		limited.MaxMessageSize = 100_000
		client, server := connect(t, open(t, config), listen(t, open(t, limited)))
		err := client.Send(t.Context(), alloc(t, client, 0, 100_001))
		require.ErrorIs(t, err, ErrTooLarge)
		require.ErrorContains(t, err, "limit of 100000")
		send(t, client, 1, 100_000)
		expect(t, server, 1, 100_000)
	})
}

func TestLargeMessagesTakeTurnsAtTheBudget(t *testing.T) {
	client, server := pair(t, Config{})
	require.True(t, server.ep.largeBudget.take(int(lazyBudget), nil))
	sent := sendAsync(testContext(t), t, client, 0, overWindow)
	awaitAnnouncement(t, server)
	_, ok, err := server.TryRecv()
	require.NoError(t, err)
	require.False(t, ok)
	require.NoError(t, server.Flush(testContext(t)))
	require.Zero(t, server.Stats().InFlight)
	require.Less(t, server.ep.Stats().BuffersInUse, 1)
	server.ep.largeBudget.give(int(lazyBudget))
	expect(t, server, 0, overWindow)
	require.NoError(t, <-sent)
}

func TestLargeMessageLeavesNoMemoryBehind(t *testing.T) {
	size := 16 << 20
	if longRun {
		size = MaxMessageSize
	}
	eachTransport(t, func(t *testing.T, config Config) {
		config.PeerTimeout = time.Hour // its ticks are then too few to matter
		client, server := pair(t, config)
		before := client.ep.Stats().MappedBytes + server.ep.Stats().MappedBytes
		sent := sendAsync(testContext(t), t, client, 1, size)
		expect(t, server, 1, size)
		require.NoError(t, <-sent)
		require.NoError(t, client.Flush(testContext(t)))
		require.Zero(t, client.Stats().BytesCopied+server.Stats().BytesCopied)
		for range 2 {
			client.card.shard.tidy()
			server.card.shard.tidy()
		}
		require.LessOrEqual(t, client.ep.Stats().MappedBytes+server.ep.Stats().MappedBytes, before+1<<20)
	})
}

func TestStalledPeerDoesNotTakeTheWholeReserve(t *testing.T) {
	checkResources(t)
	config, faults := simulatedCard("a", nil)
	stalled, stalledFaults := simulatedCard("b", nil)
	healthy, _ := simulatedCard("c", nil)
	config.PeerTimeout, config.Linger = time.Hour, time.Millisecond
	stalled.Linger = time.Millisecond
	ep := open(t, config)
	stuck, _ := connect(t, ep, listen(t, open(t, stalled)))
	client, server := connect(t, ep, listen(t, open(t, healthy)))
	stalledFaults.HoldIncoming()
	ep.unpinIdle()
	faults.LimitMemlock(0)
	for i := range 2 * maxReserve {
		send(t, stuck, i, 5000)
	}
	send(t, client, 1, 5000)
	expect(t, server, 1, 5000)
	require.NotZero(t, client.Stats().BytesCopied)
}

func TestLargeMessagesCrossLimitedCards(t *testing.T) {
	const size = 12<<20 + 5
	without := func(c driver.Capability) func(*soft.Model) {
		return func(m *soft.Model) { m.Attr.Capabilities &^= c }
	}
	for name, test := range map[string]struct {
		edit    func(*soft.Model)
		memlock int64
		copies  bool
	}{
		"no windows":            {edit: without(driver.CapWindows), copies: true},
		"Soft-RoCE's windows":   {edit: without(driver.CapWindowBounds | driver.CapPipelinedBinds)},
		"8 MiB of memlock":      {memlock: 8 << 20},
		"no memlock to spare":   {memlock: -1, copies: true},
		"one SGE and no inline": {edit: func(m *soft.Model) { m.Attr.MaxSGE, m.MaxInline = 1, 0 }},
	} {
		t.Run(name, func(t *testing.T) {
			checkResources(t)
			a, aFaults := simulatedCard("a", test.edit)
			b, bFaults := simulatedCard("b", test.edit)
			client, server := connect(t, open(t, a), listen(t, open(t, b)))
			require.Equal(t, RDMA, client.Transport())
			for _, faults := range []*soft.Faults{aFaults, bFaults} {
				if test.memlock > 0 {
					faults.LimitMemlock(test.memlock)
				} else if test.memlock < 0 {
					faults.LimitMemlock(0)
				}
			}
			for i, size := range []int{size, 200_000, 3000} {
				sent := sendAsync(testContext(t), t, client, i, size)
				expect(t, server, i, size)
				require.NoError(t, <-sent)
				if i == 0 {
					require.Equal(t, test.copies, server.Stats().BytesCopied > 0)
				}
			}
			require.NoError(t, client.Close())
		})
	}
}
