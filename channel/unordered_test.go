//go:build linux

package channel

import (
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func sendUnordered(ctx context.Context, t *testing.T, c *Conn, seed, n int) <-chan error {
	b := alloc(t, c, seed, n)
	return async(func() error { return c.SendUnordered(ctx, nil, b) })
}

func TestMessagesOvertakeAnUnorderedOne(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		sent := sendUnordered(testContext(t), t, client, 0, 1<<20+1)
		awaitReadable(t, server)
		send(t, client, 1, 10)
		send(t, client, 2, 1000)
		require.NoError(t, client.CloseWrite())
		require.NoError(t, client.Flush(testContext(t)))
		require.Empty(t, sent, "it waits for Recv")
		expect(t, server, 1, 10)
		expect(t, server, 2, 1000)
		expect(t, server, 0, 1<<20+1)
		require.NoError(t, <-sent)
		_, err := server.Recv(testContext(t))
		require.Equal(t, io.EOF, err, "the end comes after it")
	})
}

func TestUnorderedMessagesOfOneGoroutineKeepTheirOrder(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = 16 << 10 // so that credit which was not returned would show
		client, server := pair(t, config)
		sizes := []int{70_000, 0, 70_000, 70_000, 300, 70_000, 70_000, 70_000, 10}
		sent := async(func() error {
			for i, size := range sizes {
				if err := client.SendUnordered(testContext(t), nil, alloc(t, client, i, size)); err != nil {
					return err
				}
			}
			return nil
		})
		for i, size := range sizes {
			expect(t, server, i, size)
		}
		require.NoError(t, <-sent)
	})
}

func TestAnUnorderedMessageThatIsCutShortLeavesNothingBehind(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = 16 << 10
		client, server := pair(t, config)
		const size = 2 << 20
		setAside := func(ctx context.Context) <-chan error {
			sent := sendUnordered(ctx, t, client, 0, size)
			awaitReadable(t, server)
			_, ok, err := server.TryRecv()
			require.NoError(t, err)
			require.False(t, ok)
			return sent
		}
		for range 6 {
			ctx, cancel := context.WithCancel(t.Context())
			sent := setAside(ctx)
			cancel()
			if err := <-sent; err == nil {
				expect(t, server, 0, size)
			} else {
				require.Equal(t, context.Canceled, err)
			}
			next := sendUnordered(testContext(t), t, client, 1, 70_000)
			expect(t, server, 1, 70_000)
			require.NoError(t, <-next)
		}
		sent := setAside(testContext(t))
		require.NoError(t, server.Close())
		<-sent
		require.NoError(t, client.Close())
		require.Zero(t, client.ep.Stats().BuffersInUse+server.ep.Stats().BuffersInUse+lazyBytes(server.ep))
	})
}
