//go:build linux

package channel

import (
	"context"
	"io"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const overWindow = 6 << 20

func TestLargeMessagesKeepTheirPlace(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		lazy := sendAsync(testContext(t), t, client, 0, overWindow)
		awaitReadable(t, server)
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
			awaitReadable(t, server)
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
		require.Zero(t, client.ep.Stats().BuffersInUse+server.ep.Stats().BuffersInUse+lazyBytes(server.ep))
	})
}

func TestLargeSendFailsWhenEitherSideCloses(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		sent := sendAsync(testContext(t), t, client, 0, overWindow)
		awaitReadable(t, server)
		require.NoError(t, server.Close())
		require.ErrorIs(t, <-sent, syscall.EPIPE)

		client, server = pair(t, config)
		sent = sendAsync(testContext(t), t, client, 0, overWindow)
		awaitReadable(t, server)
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

func TestLargeMessageLeavesNoMemoryBehind(t *testing.T) {
	size := 16 << 20
	if longRun {
		size = MaxMessageSize
	}
	eachSingleLink(t, func(t *testing.T, config Config) {
		config.PeerTimeout = time.Hour // its ticks are then too few to matter
		client, server := pair(t, config)
		before := client.ep.Stats().MappedBytes + server.ep.Stats().MappedBytes
		sent := sendAsync(testContext(t), t, client, 1, size)
		expect(t, server, 1, size)
		require.NoError(t, <-sent)
		require.NoError(t, client.Flush(testContext(t)))
		require.Zero(t, client.Stats().BytesCopied+server.Stats().BytesCopied)
		// Without memory windows the message is held until its region is deregistered, which no event announces.
		require.Eventually(t, func() bool { return client.ep.Stats().BuffersInUse == 0 }, time.Minute, time.Millisecond)
		for range 2 {
			client.ep.shards[0].tidy()
			server.ep.shards[0].tidy()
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
	ep.rc.FreeIdle()
	faults.LimitMemlock(0)
	const mostSharedBlocks = 8
	for i := range 2 * mostSharedBlocks {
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
		"no windows":            {edit: without(driver.CapWindows)},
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
					var end uint64 // that is copied in any case
					if name == "no windows" || !usesWindows(client.ep) {
						end = leastOfferWithoutWindows - 1
					}
					require.Equal(t, test.copies, server.Stats().BytesCopied > end)
				}
			}
			require.NoError(t, client.Close())
		})
	}
}

// The memlock limit makes each message take several extents, which is where version 2 pulls ahead.
func TestLargeMessagesCrossBetweenVersionsUnderAMemlockLimit(t *testing.T) {
	const size = 12<<20 + 5
	for name, test := range map[string]struct {
		sender, receiver wire.Version
		pullsAhead       bool
	}{
		"to version 1":   {sender: wire.Version2, receiver: wire.Version1},
		"from version 1": {sender: wire.Version1, receiver: wire.Version2},
		"both version 2": {sender: wire.Version2, receiver: wire.Version2, pullsAhead: true},
	} {
		t.Run(name, func(t *testing.T) {
			checkResources(t)
			limited := func(host string, version wire.Version) *Endpoint {
				config, faults := simulatedCard(host, nil)
				config.Transport, config.MaxPinned, hooks.Of(&config).MaxVersion = RDMA, 2<<20, version
				faults.LimitMemlock(8 << 20)
				return open(t, config)
			}
			sender, receiver := connectRogue(t, limited("a", test.sender), listen(t, limited("b", test.receiver)))
			for i, size := range []int{size, 200_000} {
				sent := sendAsync(testContext(t), t, sender.Conn, i, size)
				expect(t, receiver, i, size)
				require.NoError(t, <-sent)
			}
			pulls := sender.await(t, wire.KindPull, 1)
			require.Greater(t, len(pulls), 2)
			require.Equal(t, test.pullsAhead, slices.ContainsFunc(pulls, func(f wire.Frame) bool { return f.Flags&wire.FlagAhead != 0 }))
			require.NoError(t, sender.Close())
		})
	}
}
