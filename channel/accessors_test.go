//go:build linux

//verbena:rdma /rdma

package channel

import (
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAnEndpointsBufferServesConnectionsThatComeLater(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		ep, ctx := open(t, config), testContext(t)
		const size = 300_000
		b, err := ep.Alloc(size)
		require.NoError(t, err)
		defer b.Release()
		for seed := range 2 {
			client, server := connect(t, ep, listen(t, open(t, config)))
			source := alloc(t, client, seed, size)
			copy(b.Bytes(), source.Bytes())
			source.Release()
			sent := async(func() error { return client.Send(ctx, b.Slice(0, size)) })
			expect(t, server, seed, size)
			require.NoError(t, <-sent)
		}
		_, err = ep.Alloc(-1)
		require.ErrorContains(t, err, "negative size")
		require.NoError(t, ep.Close())
		_, err = ep.Alloc(1)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestWindowIsThePeers(t *testing.T) {
	client, server := connect(t, open(t, Config{Window: 8 << 10}), listen(t, open(t, Config{Window: 32 << 10})))
	require.Equal(t, [2]int{32 << 10, 8 << 10}, [2]int{client.Window(), server.Window()})
}

func TestARemoteSaysWhyItCannotBeUsed(t *testing.T) {
	client, server := pair(t, Config{})
	b := alloc(t, server, 1, 100)
	defer b.Release()
	_, err := server.SendGrant(testContext(t), b, AllowRead)
	require.NoError(t, err)
	remote, err := client.RecvGrant(testContext(t))
	require.NoError(t, err)
	require.NoError(t, remote.Slice(0, 100).Err())
	require.ErrorContains(t, remote.Slice(0, 101).Err(), "outside its grant")
	require.ErrorContains(t, Remote{}.Err(), "not from OpenGrant")

	for range MaxGrants - 1 {
		_, err = server.Grant(testContext(t), b, AllowRead)
		require.NoError(t, err)
	}
	_, err = server.Grant(testContext(t), b, AllowRead)
	require.ErrorIs(t, err, ErrTooManyGrants)
}

func TestAFailedSendGrantGivesItsMemoryBackAndSparesTheConnection(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = 1 << 10
		client, server := pair(t, config)
		send(t, client, 1, config.Window) // which leaves no credit for the token
		awaitReadable(t, server)
		region, err := client.ep.Register(make([]byte, 4096))
		require.NoError(t, err)
		b, err := region.Buffer(0, 4096)
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err = client.SendGrant(ctx, b, AllowRead)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		b.Release()
		require.NoError(t, region.Wait(testContext(t), 0, 4096))
		require.NoError(t, region.Close())
		expect(t, server, 1, config.Window)
		require.NoError(t, client.Err())
	})
}

func TestAStreamSaysWhenAndWhyItEnded(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		ln, err := open(t, config).ListenStream("127.0.0.1:0")
		require.NoError(t, err)
		dialled, err := open(t, config).DialStream(testContext(t), ln.Addr().String())
		require.NoError(t, err)
		accepted, err := ln.Accept()
		require.NoError(t, err)
		client, server := dialled.(*Stream), accepted.(*Stream)
		require.NoError(t, client.Err())

		client.Abort()
		<-client.Done()
		require.ErrorIs(t, client.Err(), net.ErrClosed)
		_, err = io.ReadAll(server)
		require.ErrorIs(t, err, syscall.ECONNRESET)
		<-server.Done()
		require.ErrorIs(t, server.Err(), syscall.ECONNRESET)
	})
}
