//go:build linux

package channel

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/noise"
)

func TestAMessageIsLentUnlessAnotherHandleCouldSeeItChange(t *testing.T) {
	checkResources(t)
	client, server := pair(t, Config{Transport: SHM})
	ctx := testContext(t)
	for _, size := range []int{4096, 200_000, overWindow} {
		for _, retained := range []bool{false, true} {
			b := alloc(t, client, 1, size)
			ours := b.Bytes()
			if retained {
				defer b.Retain().Release()
			}
			sent := async(func() error { return client.SendMessage(ctx, []byte("header"), b) })
			m, err := server.Recv(ctx)
			require.NoError(t, errors.Join(err, <-sent))
			require.Equal(t, "header", string(m.Header()))
			requirePattern(t, m.Bytes(), 1, size)
			m.Bytes()[0]++
			require.Equal(t, !retained, ours[0] == m.Bytes()[0], "%d bytes", size)
			m.Release()
		}
	}
}

func TestBorrowedMemoryCanBeSentAndGrantedOnANIC(t *testing.T) {
	checkResources(t)
	ep, ctx := open(t, hostWithCard("a")), testContext(t)
	borrower, lender := connect(t, ep, listen(t, open(t, hostWithCard("a"))))
	client, server := connect(t, ep, listen(t, open(t, hostWithCard("b"))))
	require.Equal(t, [2]Transport{SHM, RDMA}, [2]Transport{borrower.Transport(), client.Transport()})
	for _, size := range []int{5000, 200_000} {
		send(t, lender, 1, size)
		m, err := borrower.Recv(ctx)
		require.NoError(t, err)
		g, err := client.Grant(ctx, m, AllowRead)
		require.NoError(t, err)
		require.NoError(t, errors.Join(g.Revoke(), client.Send(ctx, m)))
		expect(t, server, 1, size)
	}
	require.Less(t, ep.Stats().RegisteredBytes, int64(128<<20), "the lender's whole arena")
}

// Beside busy goroutines each wake-up waits for the scheduler, so what counts is how many a message needs.
func TestALargeMessageTakesFewTurnsBesideBusyGoroutines(t *testing.T) {
	eachNativeTransport(t, func(t *testing.T, config Config) {
		const size, turns = 16 << 20, 16
		client, server := pair(t, config)
		b := alloc(t, client, 1, size)
		var stop atomic.Bool
		var busy sync.WaitGroup
		for range 2 * runtime.GOMAXPROCS(0) {
			busy.Go(func() {
				for !stop.Load() {
				}
			})
		}
		sent := async(func() error { return client.Send(testContext(t), b) })
		m, err := server.Recv(testContext(t))
		stop.Store(true)
		busy.Wait()
		require.NoError(t, errors.Join(err, <-sent))
		defer m.Release()
		requirePattern(t, m.Bytes(), 1, size)
		require.Less(t, server.Stats().Doorbells, uint64(turns))
	})
}

func TestIdleConnectionsGiveTheirCreditBackForOthers(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.PeerTimeout = time.Hour
		ep, receiver := open(t, config), open(t, config)
		ln, ctx := listen(t, receiver), testContext(t)
		upload := func(client, server *Conn) {
			for i := range 3 {
				sent := sendAsync(ctx, t, client, i, 1<<20)
				expect(t, server, i, 1<<20)
				require.NoError(t, <-sent)
			}
			send(t, client, 3, 1<<20) // no longer waits for Recv
			expect(t, server, 3, 1<<20)
			send(t, server, 5, 10) // which returns the credit
			expect(t, client, 5, 10)
		}
		client, server := connect(t, ep, ln)
		for range 2 {
			upload(client, server)
			require.NotZero(t, windowGrowth(receiver))
			for range 2 {
				client.tick(1000, time.Hour)
			}
			send(t, client, 4, 10)
			expect(t, server, 4, 10)
			require.Zero(t, windowGrowth(receiver))
		}
	})
}

func TestAStreamOnTCPIsTheSocketItself(t *testing.T) {
	checkResources(t)
	var socket net.Conn
	ep := open(t, Config{Transport: TCP, NetDial: func(ctx context.Context, network, address string) (_ net.Conn, err error) {
		socket, err = new(net.Dialer).DialContext(ctx, network, address)
		return socket, err
	}})
	ln := listenStream(t, open(t, Config{}))
	client, err := ep.DialStream(testContext(t), ln.Addr().String())
	require.NoError(t, err)
	server, err := ln.Accept()
	require.NoError(t, err)
	requireEcho(t, socket, server)
	requireEcho(t, server, socket)
	requireEcho(t, client, server)
	require.EqualValues(t, 100_000, ep.Stats().BytesSent)
	require.Zero(t, ep.Stats().MappedBytes)

	require.NoError(t, ep.Close())
	_, err = server.Read(make([]byte, 1))
	require.Equal(t, io.EOF, err)
	require.ErrorIs(t, client.Close(), net.ErrClosed)
}

func TestFilesAndOtherStreamsAreCopiedThroughAStream(t *testing.T) {
	const size = 3<<20 + 1
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, noise.Bytes(1, size), 0o600))
	eachTransport(t, func(t *testing.T, config Config) {
		file, err := os.Open(path)
		require.NoError(t, err)
		defer file.Close()
		source, in := streamPair(t, config)
		out, sink := streamPair(t, config)
		copyAndClose := func(to *Stream, from io.Reader) <-chan error {
			return async(func() error { _, err := io.Copy(to, from); return errors.Join(err, to.Close()) })
		}
		served, proxied := copyAndClose(source, file), copyAndClose(out, in)
		got, err := io.ReadAll(sink)
		require.NoError(t, errors.Join(err, <-served, <-proxied))
		requirePattern(t, got, 1, size)
		require.Equal(t, [3]uint64{size, size, size}, [3]uint64{source.Stats().BytesSent, in.Stats().BytesReceived, out.Stats().BytesSent})
	})
}

func TestAFolderThatCannotHoldASocketIsRefused(t *testing.T) {
	for folder, want := range map[string]string{
		"/no/such/folder": "no such file or directory", "/dev/null": "not a directory", "/" + strings.Repeat("long", 20): "too long",
	} {
		t.Setenv("VERBENA_SHM_DIR", " "+folder+"/ ")
		_, err := Open(nil)
		require.ErrorContains(t, err, "VERBENA_SHM_DIR")
		require.ErrorContains(t, err, folder)
		require.ErrorContains(t, err, want)
	}
}
