//go:build linux

package channel

import (
	"bytes"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// grantTo has server grant b to client.
func grantTo(t *testing.T, client, server *Conn, b buffer.Buffer, rights Rights) (*Grant, Remote) {
	t.Helper()
	g, err := server.Grant(testContext(t), b, rights)
	require.NoError(t, err)
	remote, err := client.OpenGrant(testContext(t), g.Token())
	require.NoError(t, err)
	return g, remote
}

// arenas gives each end as much memory of its own, and grants the server's to the client.
func arenas(t *testing.T, client, server *Conn, size int) (local, granted buffer.Buffer, g *Grant, remote Remote) {
	t.Helper()
	local, granted = whole(t, client.ep, mapMemory(t, size), false), whole(t, server.ep, mapMemory(t, size), false)
	g, remote = grantTo(t, client, server, granted, AllowRead|AllowWrite|AllowAtomic)
	return local, granted, g, remote
}

func finisher(t *testing.T) func(Transfer, error) int {
	return func(transfer Transfer, err error) int {
		t.Helper()
		return awaiter(t)(transfer.Future, err).Length
	}
}

func TestBlockListsMoveTheirBlocksAndNoOtherByte(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		const page, pages, tail, size = 1000, 1500, 700_001, 4 << 20
		client, server := pair(t, config)
		ctx, finish := testContext(t), finisher(t)
		local, granted, _, remote := arenas(t, client, server, size)
		here, there := rand.Perm(2000)[:pages], rand.Perm(2000)[:pages]
		var list BlockList
		list.AddPages(page, Pages{Indices: here}, Pages{Offset: 7, Stride: 1024, Indices: there})
		list.Add(size, size-8, 0)
		list.Add(size-tail, 3<<20, tail)
		require.Equal(t, pages+2, list.Len())
		// expected copies the blocks by hand. The remote range starts 8 bytes into the grant.
		expected := func(move func(local, remote []byte)) (wantLocal, wantRemote []byte) {
			wantLocal, wantRemote = bytes.Clone(local.Bytes()), bytes.Clone(granted.Bytes())
			for i := range pages {
				move(wantLocal[here[i]*page:][:page], wantRemote[8+7+there[i]*1024:][:page])
			}
			move(wantLocal[size-tail:], wantRemote[8+3<<20:][:tail])
			return wantLocal, wantRemote
		}

		noise.Fill(granted.Bytes(), 1)
		want, _ := expected(func(local, remote []byte) { copy(local, remote) })
		require.Equal(t, pages*page+tail, finish(client.ReadBlocks(ctx, local, remote.Slice(8, size), &list, nil)))
		require.True(t, bytes.Equal(want, local.Bytes()))

		noise.Fill(local.Bytes(), 2)
		_, want = expected(func(local, remote []byte) { copy(remote, local) })
		transfer, err := client.WriteBlocks(ctx, local, remote.Slice(8, size), &list, []byte("stored"))
		require.NoError(t, err)
		list.Reset()
		list.Add(0, 0, size) // the transfer keeps the blocks that it started with
		notice, err := server.Recv(ctx)
		require.NoError(t, err)
		defer notice.Release()
		require.Equal(t, "stored", string(notice.Bytes()))
		require.True(t, bytes.Equal(want, granted.Bytes()), "the notice comes after all the data")
		finish(transfer, nil)

		stats := client.Stats()
		require.Equal(t, []uint64{pages*page + tail, pages*page + tail, 0}, []uint64{stats.BytesRead, stats.BytesWritten, server.Stats().BytesCopied})
	})
}

func TestOneSidedOperationsAreCounted(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		const size = 4 << 20
		client, server := pair(t, config)
		ctx, await := testContext(t), awaiter(t)
		local, _, _, remote := arenas(t, client, server, size)
		require.Equal(t, size, await(client.ReadRemote(ctx, local, remote)).Length)
		require.Equal(t, size, await(client.WriteRemote(ctx, local, remote)).Length)
		stats := client.ep.Stats()
		require.Equal(t, []uint64{size, size}, []uint64{stats.BytesRead, stats.BytesWritten})
	})
}

func TestABadBlockListIsRefusedWhole(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		const size = 4096
		client, server := pair(t, config)
		ctx := testContext(t)
		local, granted, _, remote := arenas(t, client, server, size)
		noise.Fill(local.Bytes(), 1)
		one, two := Pages{Indices: []int{0}}, Pages{Indices: []int{0, 1}}
		for want, spoil := range map[string]func(*BlockList){
			"block 1 is outside the local buffer of 4096": func(l *BlockList) { l.Add(size-1, 0, 2) },
			"block 1 is outside the remote range of 4096": func(l *BlockList) { l.Add(0, size+1, 0) },
			"block 1 has a negative offset or length":     func(l *BlockList) { l.Add(0, 0, -1) },
			"block 1 overflows: local":                    func(l *BlockList) { l.Add(0, math.MaxInt, 1) },
			"block 1 overflows at its remote end":         func(l *BlockList) { l.AddPages(8, one, Pages{Indices: []int{1 << 61}}) },
			"block 1 has a negative local place":          func(l *BlockList) { l.AddPages(8, Pages{Offset: 8, Indices: []int{-1}}, one) },
			"block 2 has a page at one end only":          func(l *BlockList) { l.AddPages(8, two, one) },
		} {
			var list BlockList
			list.Add(0, 0, 100)
			spoil(&list)
			list.Add(100, 100, 100)
			_, err := client.WriteBlocks(ctx, local, remote, &list, []byte("never"))
			require.ErrorContains(t, err, want)
			require.ErrorContains(t, err, "write blocks")
		}
		_, readOnly := grantTo(t, client, server, granted, AllowRead)
		_, err := client.WriteBlocks(ctx, local, readOnly, nil, nil)
		require.ErrorContains(t, err, "lacks AllowWrite")
		_, err = client.ReadBlocks(ctx, whole(t, client.ep, mapMemory(t, size), true), remote, nil, nil)
		require.ErrorContains(t, err, "read-only")

		require.Zero(t, finisher(t)(client.WriteBlocks(ctx, local, remote, new(BlockList), []byte{})), "an empty list succeeds")
		expect(t, server, 0, 0)
		require.Equal(t, make([]byte, size), granted.Bytes())
	})
}

// endless returns a list that rewrites the first n bytes for longer than any test lasts.
func endless(n int) *BlockList {
	list := new(BlockList)
	for range 1 << 16 {
		list.Add(0, 0, n)
	}
	return list
}

func TestNoByteOfATransferLandsAfterItsEnd(t *testing.T) {
	for name, end := range map[string]func(t *testing.T, c *Conn, g *Grant, transfer Transfer) (want error){
		"Cancel": func(t *testing.T, _ *Conn, _ *Grant, transfer Transfer) error {
			require.NoError(t, transfer.Cancel(testContext(t)))
			require.True(t, transfer.Ready())
			require.NoError(t, transfer.Cancel(testContext(t)))
			return context.Canceled
		},
		"Revoke": func(t *testing.T, _ *Conn, g *Grant, _ Transfer) error {
			require.NoError(t, g.RevokeContext(testContext(t)))
			return ErrRevoked
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWayToGrant(t, func(t *testing.T, config Config) {
				const size = 1 << 20
				client, server := pair(t, config)
				ctx := testContext(t)
				local, granted, g, remote := arenas(t, client, server, size)
				noise.Fill(local.Bytes(), 1)
				transfer, err := client.WriteBlocks(ctx, local, remote, endless(size), []byte("never"))
				require.NoError(t, err)
				send(t, client, 1, 10)
				expect(t, server, 1, 10) // a message is not stuck behind it

				want := end(t, client, g, transfer)
				clear(granted.Bytes())
				_, err = transfer.Wait(ctx)
				require.ErrorIs(t, err, want)
				send(t, client, 2, 10)
				expect(t, server, 2, 10)
				require.NoError(t, client.Close())
				<-server.Done()
				require.Equal(t, []byte{0}, slices.Compact(bytes.Clone(granted.Bytes())))
			})
		})
	}
}

func TestAShortTransferIsNotStuckBehindALongOneThatCloseEnds(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		const size = 1 << 20
		client, server := pair(t, config)
		ctx := testContext(t)
		local, _, _, remote := arenas(t, client, server, size+100)
		long, err := client.ReadBlocks(ctx, local, remote, endless(size), nil)
		require.NoError(t, err)
		var short BlockList
		short.Add(size, size, 100)
		require.Equal(t, 100, finisher(t)(client.ReadBlocks(ctx, local, remote, &short, nil)))
		require.NoError(t, client.Close())
		require.True(t, long.Ready())
		_, err = long.Wait(ctx)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestCancelAndRevokeCutOffAPeerThatDoesNotAnswer(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for name, test := range map[string]struct {
		linger time.Duration
		ctx    context.Context
		want   error
	}{
		"after Linger":         {20 * time.Millisecond, t.Context(), os.ErrDeadlineExceeded},
		"at the context's end": {time.Hour, ended, context.Canceled},
	} {
		t.Run(name, func(t *testing.T) {
			checkResources(t)
			a, _ := simulatedCard("a", nil)
			b, faults := simulatedCard("b", nil)
			a.Linger, b.Linger = test.linger, test.linger
			ep, ln := open(t, a), listen(t, open(t, b))
			client, server := connect(t, ep, ln)
			other, otherServer := connect(t, ep, ln)
			local, granted, _, remote := arenas(t, client, server, 4096)
			g, _ := grantTo(t, other, otherServer, granted, AllowRead)
			faults.HoldIncoming()
			defer faults.ReleaseIncoming()

			transfer, err := client.WriteBlocks(t.Context(), local, remote, endless(4096), nil)
			require.NoError(t, err)
			require.ErrorIs(t, transfer.Cancel(test.ctx), test.want)
			require.ErrorContains(t, client.Err(), "finish a cancelled transfer")
			_, err = transfer.Wait(ended)
			require.ErrorIs(t, err, context.Canceled)

			require.ErrorIs(t, g.RevokeContext(test.ctx), test.want)
			require.ErrorContains(t, otherServer.Err(), "give up a grant")
		})
	}
}

func TestCancelEndsANoticeThatWaitsForCredit(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = 1024
		client, server := pair(t, config)
		ctx := testContext(t)
		local, _, _, remote := arenas(t, client, server, 4096)
		send(t, client, 1, 2000)
		transfer, err := client.WriteBlocks(ctx, local, remote, nil, []byte("never"))
		require.NoError(t, err)
		require.NoError(t, transfer.Cancel(ctx))
		_, err = transfer.Wait(ctx)
		require.ErrorIs(t, err, context.Canceled)
		expect(t, server, 1, 2000)
		send(t, client, 2, 1)
		expect(t, server, 2, 1)
	})
}

func TestBlockListsWorkBeyondTheMemlockLimit(t *testing.T) {
	checkResources(t)
	const page, pages = 64 << 10, 256
	a, faults := simulatedCard("a", nil)
	b, _ := simulatedCard("b", nil)
	a.MaxPinned = 2 << 20
	faults.LimitMemlock(8 << 20)
	client, server := connect(t, open(t, a), listen(t, open(t, b)))
	local, granted, _, remote := arenas(t, client, server, page*pages)
	noise.Fill(granted.Bytes(), 1)
	var list BlockList
	order := Pages{Indices: rand.Perm(pages)}
	list.AddPages(page, order, order)
	finisher(t)(client.ReadBlocks(testContext(t), local, remote, &list, nil))
	requirePattern(t, local.Bytes(), 1, page*pages)
}

func TestFinishEndsATransferWithItsContext(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		local, _, _, remote := arenas(t, client, server, 1<<20)
		transfer, err := client.ReadBlocks(testContext(t), local, remote, endless(1<<20), nil)
		require.NoError(t, err)
		late, cancel := context.WithDeadline(t.Context(), time.Now())
		defer cancel()
		require.Equal(t, context.DeadlineExceeded, transfer.Finish(late))
		transfer, err = client.ReadBlocks(testContext(t), local, remote, nil, nil)
		require.NoError(t, errors.Join(err, transfer.Finish(late)), "one that has ended keeps its result")
	})
}
