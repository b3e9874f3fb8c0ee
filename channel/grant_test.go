//go:build linux

package channel

import (
	"encoding/binary"
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// The granted range lies inside a buffer, so that the bytes beside it are registered too.
const (
	grantFrom = 104
	grantSize = 1000
	arenaSize = 2000
)

type testGrant struct {
	*Grant
	arena buffer.Buffer
}

// granted has server grant a range to client, which also gets a local buffer of that size.
func granted(t *testing.T, client, server *Conn, rights Rights) (local buffer.Buffer, remote Remote, g testGrant) {
	t.Helper()
	ctx := testContext(t)
	g.arena, local = alloc(t, server, 1, arenaSize), alloc(t, client, 2, grantSize)
	t.Cleanup(g.arena.Release)
	t.Cleanup(local.Release)
	part := g.arena.Slice(grantFrom, grantFrom+grantSize)
	defer part.Release()
	var err error
	g.Grant, err = server.SendGrant(ctx, part, rights)
	require.NoError(t, err)
	remote, err = client.RecvGrant(ctx)
	require.NoError(t, err)
	require.Equal(t, grantSize, remote.Len())
	return local, remote, g
}

func (g testGrant) bytes() []byte { return g.arena.Bytes()[grantFrom:][:grantSize] }

func awaiter(t *testing.T) func(cq.Future, error) cq.Completion {
	return func(f cq.Future, err error) cq.Completion {
		t.Helper()
		require.NoError(t, err)
		done, err := f.Wait(testContext(t))
		require.NoError(t, err)
		return done
	}
}

func TestGrantAllowsReadsWritesAndAtomics(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		ctx, await := testContext(t), awaiter(t)
		local, remote, g := granted(t, client, server, AllowRead|AllowWrite|AllowAtomic)

		require.Equal(t, grantSize, await(client.ReadRemote(ctx, local, remote)).Length)
		require.Equal(t, g.bytes(), local.Bytes())

		noise.Fill(local.Bytes(), 3)
		binary.NativeEndian.PutUint64(local.Bytes()[8:], 40)
		written, err := client.WriteRemote(ctx, local, remote)
		send(t, client, 0, 0)
		expect(t, server, 0, 0)
		require.Equal(t, local.Bytes(), g.bytes(), "a message comes after the data")
		await(written, err)

		counter := remote.Slice(8, 16)
		futures, err := client.Post(ctx, nil, FetchAddOp(counter, 2), CompareSwapOp(counter, 41, 0), CompareSwapOp(counter, 42, 7))
		for i, want := range []uint64{40, 42, 42} {
			require.Equal(t, want, await(futures[i], err).Value)
		}
		require.Equal(t, uint64(7), await(client.FetchAdd(ctx, counter, 1)).Value)
		require.Equal(t, uint64(8), await(client.CompareSwap(ctx, counter, 8, 9)).Value)
		require.NoError(t, g.Revoke())
		require.Equal(t, uint64(9), binary.NativeEndian.Uint64(g.bytes()[8:]))
	})
}

func TestGrantOfOwnMemoryIsReadIntoOwnMemory(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		const size = 3<<20 + 17
		from, into := mapMemory(t, size), mapMemory(t, size)
		noise.Fill(from, 1)
		client, server := pair(t, config)
		ctx := testContext(t)
		whole := func(c *Conn, memory []byte) (*buffer.Region, buffer.Buffer) {
			region, err := c.ep.Register(memory)
			require.NoError(t, err)
			b, err := region.Buffer(0, size)
			require.NoError(t, err)
			return region, b
		}
		source, offered := whole(server, from)
		sink, local := whole(client, into)
		g, err := server.Grant(ctx, offered, AllowRead)
		require.NoError(t, err)
		offered.Release()
		require.Error(t, source.Close(), "the grant holds it")
		remote, err := client.OpenGrant(ctx, g.Token())
		require.NoError(t, err)
		read, err := client.ReadRemote(ctx, local, remote)
		require.NoError(t, g.Revoke()) // what was posted finishes first
		require.Equal(t, size, awaiter(t)(read, err).Length)
		requirePattern(t, into, 1, size)
		local.Release()
		require.NoError(t, errors.Join(source.Close(), sink.Close()))
	})
}

func TestGrantMistakesAreRefusedBeforeThePost(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		ep, ln, ctx := open(t, config), listen(t, open(t, config)), testContext(t)
		client, server := connect(t, ep, ln)
		other, _ := connect(t, ep, ln)
		local, remote, g := granted(t, client, server, AllowRead|AllowAtomic)
		for want, op := range map[string]Op{
			"outside its grant": ReadOp(local, remote.Slice(-1, grantSize-1)),
			"of 1000 bytes":     ReadOp(local, remote.Slice(1, grantSize+1)),
			"do not fit":        ReadOp(local, remote.Slice(1, grantSize)),
			"lacks AllowWrite":  WriteOp(local, remote),
			"not aligned":       FetchAddOp(remote.Slice(4, 12), 1),
			"not opened":        ReadOp(local, Remote{}),
		} {
			futures, err := client.Post(ctx, nil, ReadOp(local, remote), op, ReadOp(local, remote))
			require.ErrorContains(t, err, want)
			require.Len(t, futures, 1)
			awaiter(t)(futures[0], nil)
		}
		_, err := other.ReadRemote(ctx, local, remote)
		require.ErrorContains(t, err, "not opened on this connection")
		for want, token := range map[string][]byte{"not made by the peer": g.Token(), "12 bytes": g.Token()[:12], "version 9": {9}} {
			_, err = other.OpenGrant(ctx, token)
			require.ErrorContains(t, err, want)
		}
		_, err = client.Grant(ctx, local, 0)
		require.ErrorContains(t, err, "invalid rights")

		require.NoError(t, g.Revoke())
		require.NoError(t, g.Revoke())
		_, err = client.ReadRemote(ctx, local, remote)
		require.ErrorIs(t, err, ErrRevoked)
		_, err = client.OpenGrant(ctx, g.Token())
		require.ErrorIs(t, err, ErrRevoked)
		send(t, client, 1, 1)
		expect(t, server, 1, 1)
	})
}

func TestGrantHoldsAgainstAPeerThatBreaksTheRules(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		ep, ln, ctx := open(t, config), listen(t, open(t, config)), testContext(t)
		bystander, bystanderPeer := connect(t, ep, ln)
		for name, test := range map[string]struct {
			rights           Rights
			shift            int64
			revoke, stranger bool
		}{
			"one byte before":    {rights: AllowWrite, shift: -1},
			"one byte after":     {rights: AllowWrite, shift: 1},
			"the wrong right":    {rights: AllowRead},
			"another connection": {rights: AllowWrite, stranger: true},
			"after Revoke":       {rights: AllowWrite, revoke: true},
		} {
			t.Run(name, func(t *testing.T) {
				client, server := connectRogue(t, ep, ln)
				local, _, g := granted(t, client.Conn, server, test.rights)
				held := client.await(t, wire.KindGrant, 1)[0]
				if test.revoke {
					require.NoError(t, g.Revoke())
				}
				if test.stranger {
					client, server = connectRogue(t, ep, ln)
				}
				_, err := client.writeUnchecked(t, local, held.Addr+uint64(test.shift), held.Key, wire.ParseRoute(held.Payload)).Wait(ctx)
				failure, ok := errors.AsType[*cq.Error](err)
				require.True(t, ok, "%v", err)
				require.Equal(t, cq.RemoteAccess, failure.Status)
				<-server.Done()
				require.Error(t, server.Err())
				requirePattern(t, g.arena.Bytes(), 1, arenaSize)
			})
		}
		send(t, bystander, 1, 1)
		expect(t, bystanderPeer, 1, 1)
	})
}

func TestMemoryWithRemoteRightsElsewhereHasNoneOnAChannel(t *testing.T) {
	eachQueuePair(t, func(t *testing.T, config Config) {
		memory := mapMemory(t, 4096)
		var spy deviceSpy
		client, server := connectRogue(t, open(t, config), listen(t, open(t, spy.in(config))))
		region, err := mem.NewRegion(memory, driver.AccessLocalWrite|driver.AccessRemoteWrite)
		require.NoError(t, err)
		require.NoError(t, server.ep.shards[0].rc.Register(region))
		local := alloc(t, client.Conn, 1, 100)
		defer local.Release()
		_, err = client.writeUnchecked(t, local, mem.Addr(memory), spy.keyOf(t, memory), wire.Route{}).Wait(testContext(t))
		require.ErrorContains(t, err, "remote access error")
		require.Equal(t, make([]byte, 4096), memory)
	})
}

func TestGrantKeysDoNotComeRound(t *testing.T) {
	eachQueuePair(t, func(t *testing.T, config Config) {
		const grants = 260
		var spy deviceSpy
		client, server := connect(t, open(t, config), listen(t, open(t, spy.in(config))))
		b := alloc(t, server, 0, 64)
		defer b.Release()
		for range grants {
			g, err := server.Grant(t.Context(), b, AllowRead)
			require.NoError(t, err)
			require.NoError(t, g.Revoke())
		}
		if usesWindows(server.ep) {
			require.Equal(t, grants, spy.distinctBinds())
		} else {
			require.Zero(t, spy.distinctBinds(), "each grant is a region, whose key is the device's to choose")
		}
		require.NoError(t, client.Err())
	})
}

func TestRevokeCutsOffAPeerThatDoesNotAnswer(t *testing.T) {
	checkResources(t)
	var faults soft.Faults
	client, server := connect(t,
		open(t, Config{testHooks: hooked(&hooks.Set{Faults: &faults})}), listen(t, open(t, Config{Linger: 20 * time.Millisecond})))
	_, _, g := granted(t, client, server, AllowWrite)
	faults.HoldIncoming()
	require.ErrorIs(t, g.Revoke(), os.ErrDeadlineExceeded)
	require.ErrorContains(t, server.Err(), "give up a grant")
	require.NotErrorIs(t, server.Err(), net.ErrClosed)
}

func TestAPeerOfVersion1IsGrantedOnlyWhatAWindowCanCover(t *testing.T) {
	for name, test := range map[string]struct {
		size     int
		readOnly bool
		disable  string
	}{
		"grant them in parts":     {size: int(driver.MaxWindowSize) + 1},
		"map the memory writable": {size: 4096, readOnly: true},
		"has no memory windows":   {size: 4096, disable: "windows"},
	} {
		config, _ := simulatedCard("a", nil)
		config.Transport, config.Disable, hooks.Of(&config).MaxVersion = RDMA, test.disable, wire.Version1
		client, _ := pair(t, config)
		_, err := client.Grant(t.Context(), whole(t, client.ep, mapMemory(t, test.size), test.readOnly), AllowRead)
		if !usesWindows(client.ep) {
			name = "has no memory windows"
		}
		require.ErrorContains(t, err, name)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.NoError(t, client.Flush(testContext(t)))
	}
}

// whole registers memory, and returns a buffer of it all that lasts until the test ends.
func whole(t *testing.T, ep *Endpoint, memory []byte, readOnly bool) buffer.Buffer {
	t.Helper()
	register := ep.Register
	if readOnly {
		register = ep.RegisterReadOnly
	}
	region, err := register(memory)
	require.NoError(t, err)
	b, err := region.Buffer(0, len(memory))
	require.NoError(t, err)
	t.Cleanup(func() {
		b.Release()
		_ = ep.Close() // which ends the grants
		require.NoError(t, region.Close())
	})
	return b
}
