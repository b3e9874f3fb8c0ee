//go:build linux

package channel

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestAbortIsAResetAtThePeerAndNoFailureHere(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		send(t, client, 1, 5000)
		require.NoError(t, client.Flush(testContext(t)))
		blocked := async(func() error { _, err := client.Recv(testContext(t)); return err })
		client.Abort()
		client.Abort()
		require.ErrorIs(t, <-blocked, net.ErrClosed)
		expect(t, server, 1, 5000)
		_, err := server.Recv(testContext(t))
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.Empty(t, client.ep.Stats().Conns)
		require.Zero(t, client.ep.Stats().ConnsFailed)

		near, far := streamPair(t, config)
		near.Abort()
		_, err = io.ReadAll(far)
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.ErrorIs(t, near.Close(), net.ErrClosed)
	})
}

func TestCloseContextIsAReceiptOrElseAborts(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Linger = time.Hour
		ep, ln := open(t, config), listen(t, open(t, config))
		client, server := connect(t, ep, ln)
		send(t, client, 1, 100_000)
		require.NoError(t, client.CloseContext(testContext(t)))
		expect(t, server, 1, 100_000)

		for _, interrupt := range []func(*Conn, context.CancelFunc) error{
			func(_ *Conn, cancel context.CancelFunc) error { cancel(); return context.Canceled },
			func(c *Conn, _ context.CancelFunc) error { c.Abort(); return net.ErrClosed },
		} {
			deaf, c := connectRogue(t, ep, ln)
			deaf.deaf.Store(true)
			ctx, cancel := context.WithCancel(testContext(t))
			closed := async(func() error { return c.CloseContext(ctx) })
			deaf.await(t, wire.KindFin, 1)
			require.Empty(t, closed)
			want := interrupt(c, cancel)
			require.ErrorIs(t, <-closed, want)
			<-deaf.Done()
			cancel()
		}
	})
}

func TestAPeerCannotPutOffACloseByReadingAGrant(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Linger = 200 * time.Millisecond
		client, server := connectRogue(t, open(t, config), listen(t, open(t, config)))
		local, remote, _ := granted(t, client.Conn, server, AllowRead)
		client.deaf.Store(true)
		closed := async(server.Close)
		for ctx, err := testContext(t), error(nil); err == nil; {
			var read cq.Future
			if read, err = client.ReadRemote(ctx, local, remote); err == nil {
				_, err = read.Wait(ctx)
			}
			require.NoError(t, ctx.Err())
		}
		require.ErrorIs(t, <-closed, os.ErrDeadlineExceeded)
	})
}

func TestAStreamsCloseContextGivesUpOnAStalledPath(t *testing.T) {
	checkResources(t)
	config, faults := simulatedCard("a", nil)
	other, _ := simulatedCard("b", nil)
	config.Linger = time.Hour
	ln := listenStream(t, open(t, other))
	c, err := open(t, config).DialStream(testContext(t), ln.Addr().String())
	require.NoError(t, err)
	faults.StallLink()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = c.Write([]byte{1})
	require.NoError(t, err)
	require.Equal(t, context.Canceled, c.(*Stream).CloseContext(ctx))
}
