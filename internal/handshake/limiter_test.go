package handshake

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestOnlyAHolderThatAwaitsItsPeerIsEvicted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := NewLimiter(1, time.Second)
		holder, err := limiter.acquire(t.Context(), nil, nil)
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = limiter.acquire(ctx, nil, nil)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		holder.setAwaitingPeer(true)
		began := time.Now()
		_, err = limiter.acquire(t.Context(), nil, nil)
		require.NoError(t, err)
		require.Equal(t, time.Second+queueInterval, time.Since(began))
		holder.release()
		require.Len(t, limiter.held, 1, "the evicted holder released the new holder's permit")
	})
}

func TestAQueuedClientOutwaitsItsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, host := newSide("a"), newSide("a")
		server := host.server()
		busy, err := server.Running.acquire(t.Context(), nil, nil)
		require.NoError(t, err)
		time.AfterFunc(3*client.config.Timeout, busy.release)
		near, far := pipe(t)
		served := start(func() { host.serve(t.Context(), server, far) })
		client.dial(t.Context(), near)
		served()
		requireTransport(t, wire.SHM, client, host)
		require.Empty(t, server.Running.held)
		require.Empty(t, server.Sockets.held)
	})
}

func TestAStalledClientIsCutOffOnlyWhenSocketsRunOut(t *testing.T) {
	for sockets, want := range map[int]error{1: errEvicted, 2: context.Canceled} {
		synctest.Test(t, func(t *testing.T) {
			client, host, stalledHost := newSide("a"), newSide("a"), newSide("a")
			server := host.server()
			server.Sockets = NewLimiter(sockets, greetingGrace)

			stalledNear, stalledFar := pipe(t)
			ctx, cancel := context.WithCancel(t.Context())
			stalled := start(func() { stalledHost.serve(ctx, server, stalledFar) })
			drained := start(func() { _, _ = io.Copy(io.Discard, stalledNear) })
			_, err := stalledNear.Write(script(wire.ClientMagic, wire.Version2, laterHello))
			require.NoError(t, err)
			synctest.Wait()

			near, far := pipe(t)
			served := start(func() { host.serve(t.Context(), server, far) })
			client.dial(t.Context(), near)
			served()
			requireTransport(t, wire.SHM, client, host)
			cancel()
			stalled()
			drained()
			require.ErrorIs(t, stalledHost.err, want)
		})
	}
}
