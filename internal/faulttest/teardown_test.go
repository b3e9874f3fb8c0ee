//go:build linux

//verbena:rdma TestCallsRaceWithClose|TestChurnLosesNoReceiveSlot

package faulttest

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestOldCompletionsDoNotReachTheNextConnection(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a := m.open(t, setup{
			Config: channel.Config{Linger: 20 * time.Millisecond},
			model:  func(model *soft.Model) { model.ReuseQPNumbers = true },
			start:  1, // so that both connections number their requests and frames alike
		})
		b := m.open(t, setup{start: 1})
		old, oldPeer := connect(t, a, b)
		oldRemote := share(t, oldPeer, old, 1, 100)

		series{40, []int{1000}}.exchange(t, old, oldPeer) // the messages below need frame credit
		a.faults.HoldCompletions(soft.AllCompletions)
		oldRead, err := old.ReadRemote(bounded(t), hold(t, old, 0, 100), oldRemote)
		require.NoError(t, err)
		require.NoError(t, once(10, 1000, 10).send(bounded(t), oldPeer))
		require.NoError(t, oldPeer.Flush(bounded(t)))
		require.ErrorIs(t, old.Close(), os.ErrDeadlineExceeded)
		_, err = oldRead.Wait(bounded(t))
		require.ErrorIs(t, err, net.ErrClosed)

		// By its first change of state, the new queue pair has the old one's number.
		a.faults.Hook(func(call soft.Call, phase soft.Phase) {
			if call == soft.CallModify && phase == soft.After {
				a.faults.Hook(nil)
				a.faults.ReleaseCompletions()
			}
		})
		fresh, peer := connect(t, a, b)
		require.ErrorIs(t, old.SendBytes(bounded(t), []byte("stale")), net.ErrClosed)
		local := hold(t, fresh, 0, 100)
		read, err := fresh.ReadRemote(bounded(t), local, share(t, peer, fresh, 2, 100))
		require.NoError(t, err)
		_, err = read.Wait(bounded(t))
		require.NoError(t, err)
		require.Equal(t, noise.Bytes(2, 100), local.Bytes())
		requireWorking(t, fresh, peer)
	})
}

func TestCloseResolvesEveryOperationOnAStalledPeer(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{Config: channel.Config{Linger: 20 * time.Millisecond}}), m.open(t, setup{})
		client, server := connect(t, a, b)
		remote, local := share(t, server, client, 1, 4096), hold(t, client, 0, 4096)
		b.faults.StallLink()

		// These are more than a send queue holds, so the rest wait behind it.
		ops := slices.Repeat([]channel.Op{channel.ReadOp(local, remote), channel.WriteOp(local, remote), channel.FetchAddOp(remote, 1)}, 100)
		var futures []cq.Future
		ctx := bounded(t)
		posted := async(func() (err error) {
			futures, err = client.Post(ctx, nil, ops...)
			return err
		})
		full := 26
		if !testenv.NIC().Capabilities.Has(driver.CapWindows) {
			full = 2 // in a private domain, the first atomic operation waits for those before it
		}
		eventually(t, "the queue fills", func() bool { return client.Stats().InFlight >= full })
		sent := async(func() error { return endless(5000).send(ctx, client) })

		require.ErrorIs(t, client.Close(), os.ErrDeadlineExceeded)
		require.ErrorIs(t, <-posted, net.ErrClosed)
		require.ErrorIs(t, <-sent, net.ErrClosed)
		require.NotEmpty(t, futures)
		for _, future := range futures {
			require.True(t, future.Ready())
			_, err := future.Wait(ctx)
			require.ErrorIs(t, err, net.ErrClosed)
		}
		require.Equal(t, 1, a.Stats().BuffersInUse, "only the test's own")
	})
}

func TestCloseWaitsUntilThePeerHasEverything(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{Config: channel.Config{Linger: hang}}), m.open(t, setup{})
		client, server := connect(t, a, b)
		last := once(10, 5000, 100_000, 10)
		b.faults.StallLink()
		require.NoError(t, last.send(bounded(t), client))

		closed := async(func() error { return errors.Join(client.Close(), a.Close()) })
		select {
		case err := <-closed:
			t.Fatalf("Close returned %v before the peer had the messages", err)
		case <-time.After(50 * time.Millisecond):
		}
		b.faults.RestoreLink()
		require.NoError(t, await(t, closed))
		require.NoError(t, last.receive(bounded(t), server))
		require.Equal(t, io.EOF, receive(bounded(t), server, 0, 0))
	})
}

func TestCallsRaceWithClose(t *testing.T) {
	each(t, anyMedia(), func(t *testing.T, m medium) {
		a, b := m.open(t, setup{}), m.open(t, setup{})
		ctx := within(t, 10*hang)
		for round := range rounds(20, 1000) {
			client, server := connect(t, a, b)
			var calls sync.WaitGroup
			for i := range 16 {
				calls.Go(func() {
					err := useUntilError(ctx, []*channel.Conn{client, server}[i%2], i/2)
					closed := errors.Is(err, net.ErrClosed) || errors.Is(err, syscall.EPIPE) || errors.Is(err, io.EOF)
					assert.True(t, closed, "call %d: %v", i, err)
				})
			}
			time.Sleep(rand.N(time.Millisecond))
			for _, c := range []*channel.Conn{client, []*channel.Conn{client, server}[round%2]} {
				calls.Go(func() { assert.NoError(t, c.Close()) })
			}
			calls.Wait()
			require.NoError(t, server.Close())
		}
		require.Zero(t, a.Stats().BuffersInUse+b.Stats().BuffersInUse)
	})
}

func useUntilError(ctx context.Context, c *channel.Conn, kind int) (err error) {
	for err == nil {
		switch kind {
		case 0, 1, 2, 3:
			err = send(ctx, c, kind, []int{10, 5000, 70_000, 300_000}[kind])
		case 4:
			err = c.Flush(ctx)
		case 5:
			err = grantBriefly(ctx, c)
		default:
			var m buffer.Buffer
			if m, err = c.Recv(ctx); err == nil {
				m.Release()
			}
		}
	}
	return err
}

func grantBriefly(ctx context.Context, c *channel.Conn) error {
	b, err := c.Alloc(ctx, 100)
	if err != nil {
		return err
	}
	defer b.Release()
	grant, err := c.Grant(ctx, b, channel.AllowRead)
	if err != nil {
		return err
	}
	return grant.Revoke()
}

func TestEndpointsCloseInTheMiddleOfHandshakes(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		for step := range int32(rounds(16, 200)) {
			a, b := m.open(t, setup{}), m.open(t, setup{})
			closing, reached := []*node{a, b}[step%2], make(chan struct{})
			var calls atomic.Int32
			closing.faults.Hook(func(soft.Call, soft.Phase) {
				if calls.Add(1) == 1+step*4 {
					close(reached)
				}
			})
			ctx := bounded(t)
			dialled := async(func() error {
				for {
					c, err := a.Dial(ctx, b.address())
					if err != nil {
						return err
					}
					_ = c.Close() // the peer may be gone
				}
			})
			await(t, reached)
			require.NoError(t, await(t, async(closing.Close)))
			assertUnused(t, closing.faults)
			require.NotErrorIs(t, <-dialled, context.DeadlineExceeded)
		}
	})
}

func TestChurnLosesNoReceiveSlot(t *testing.T) {
	each(t, anyMedia(), func(t *testing.T, m medium) {
		// Such a device drops a destroyed queue pair's completions, and has few slots to lose.
		a := m.open(t, setup{model: func(model *soft.Model) { model.PurgeCompletions, model.Attr.MaxSRQDepth = true, 2 }})
		for range 6 {
			b := m.open(t, setup{})
			client, server := connect(t, a, b)
			broken := underTraffic(t, client, server)
			_ = b.Shutdown(within(t, 0))
			broken()
			require.ErrorIs(t, client.Close(), syscall.ECONNRESET)
		}
		client, server := connect(t, a, m.open(t, setup{}))
		requireWorking(t, client, server)
		require.NoError(t, client.Close())
		require.Zero(t, a.Stats().BuffersInUse)
	})
}

func TestEndpointsLeaveNoGoroutine(t *testing.T) {
	require.NoError(t, afterImport, "importing the packages started a goroutine")
	checkLeaks(t)
	for range 100 {
		ep, err := channel.Open(&channel.Config{Reactors: 2})
		require.NoError(t, err)
		_, err = ep.Listen("127.0.0.1:0")
		require.NoError(t, err)
		require.NoError(t, ep.Close())
	}
}

func TestALateReadLandsOnlyInItsOwnMemory(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		const size = 16 << 10
		a, b := m.open(t, setup{}), m.open(t, setup{})
		client, server := connect(t, a, b)
		remote := share(t, server, client, 1, size)
		local, err := client.Alloc(t.Context(), size)
		require.NoError(t, err)

		a.faults.HoldIncoming()
		read, err := client.ReadRemote(bounded(t), local, remote)
		require.NoError(t, err)
		_, err = read.Wait(within(t, 5*time.Millisecond))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		read.Discard()
		local.Release()

		others := make([]buffer.Buffer, 200)
		for i := range others {
			others[i] = hold(t, client, 2+i, size)
		}
		require.Equal(t, len(others)+1, a.Stats().BuffersInUse, "the read holds its memory")
		a.faults.ReleaseIncoming()
		require.NoError(t, client.Flush(bounded(t)))
		require.Equal(t, len(others), a.Stats().BuffersInUse)
		for i, other := range others {
			require.True(t, noise.Matches(other.Bytes(), 2+i), "buffer %d was overwritten", i)
		}
	})
}

func TestAWithdrawnMessageLandsOnlyInItsOwnMemory(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		const size = 600_000 // which is read, also without memory windows
		a, b := m.open(t, setup{}), m.open(t, setup{})
		client, server := connect(t, a, b)

		// The link stalls just as the receiver starts to read.
		reading := make(chan struct{})
		b.faults.WatchPosts(func(op driver.Op, _ driver.SGE) {
			if op == driver.OpRead {
				b.faults.WatchPosts(nil)
				a.faults.HoldIncoming()
				close(reading)
			}
		})
		ctx := bounded(t)
		received := async(func() error { return receive(ctx, server, 2, 10) })
		impatient, cancel := context.WithCancel(ctx)
		sent := async(func() error { return send(impatient, client, 1, size) })
		await(t, reading)
		cancel()
		require.Equal(t, context.Canceled, <-sent)

		var others []buffer.Buffer
		for i := range 8 {
			others = append(others, hold(t, []*channel.Conn{client, server}[i%2], 3+i, size))
		}
		a.faults.ReleaseIncoming()
		require.NoError(t, send(ctx, client, 2, 10))
		require.NoError(t, <-received)
		requireWorking(t, client, server)
		for i, other := range others {
			require.True(t, noise.Matches(other.Bytes(), 3+i), "buffer %d was overwritten", i)
		}
	})
}
