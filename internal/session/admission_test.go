//go:build linux

package session

import (
	"context"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A message of this size is charged an eighth of the window.
var eighth = window/8 - int(wire.Charge(0, 0))

func (f *fixture) spendAllCredit() {
	for range 8 {
		require.NoError(f.t, outcome(f.t, f.send(f.t.Context(), 0, eighth)))
	}
	f.acknowledge()
	f.link.Take()
}

func TestEachReleaseServesTheSenderThatHasWaitedLongest(t *testing.T) {
	for name, scarce := range map[string]struct {
		exhaust, release func(*fixture)
		stalls           uint64
	}{
		"credit": {(*fixture).spendAllCredit, func(f *fixture) { f.returnCredit(window / 8) }, 5},
		"credit on a message": {(*fixture).spendAllCredit, func(f *fixture) {
			f.returned += window / 8
			f.arrive(data(0, 1))
		}, 5},
		"send slots": {func(f *fixture) {
			f.link.Depth = 1
			f.send(f.t.Context(), 0, 1)
			f.link.Take()
		}, (*fixture).acknowledge, 0},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(t *testing.T, f *fixture) {
				scarce.exhaust(f)
				var waiting []<-chan error
				for i := range 5 {
					waiting = append(waiting, f.send(t.Context(), i, eighth))
				}
				for i, sent := range waiting {
					require.Empty(t, sent)
					scarce.release(f)
					require.NoError(t, outcome(t, sent))
					frames := f.link.Take()
					require.Len(t, frames, 1)
					require.True(t, noise.Matches(frames[0].Payload, i))
				}
				require.Equal(t, scarce.stalls, f.Stats().CreditStalls)
			})
		})
	}
}

func TestACancelledSenderPassesItsTurnOn(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.spendAllCredit()
		ctx, cancel := context.WithCancel(t.Context())
		first, second := f.send(ctx, 1, eighth), f.send(t.Context(), 2, 1000)
		cancel()
		require.Equal(t, context.Canceled, outcome(t, first))
		f.returnCredit(1)
		require.NoError(t, outcome(t, second))
		require.Len(t, f.link.Take(), 1)
	})
}

func TestFlushDoesNotWaitBehindMessagesThatLackCredit(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.spendAllCredit()
		blocked, flushed := f.send(t.Context(), 0, 1), f.flush()
		require.Empty(t, flushed)
		f.acknowledge()
		require.NoError(t, outcome(t, flushed))
		require.Empty(t, blocked)
	})
}

func TestFlushWaitsUntilALargeMessageHasBeenRead(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		require.NoError(t, outcome(t, f.send(t.Context(), 0, 100_000)))
		flushed := f.flush()
		f.acknowledge()
		require.Empty(t, flushed)
		f.arrive(control(wire.KindDone, 0, wire.Control{ID: 1}))
		require.NoError(t, outcome(t, flushed))
	})
}

func TestEveryWaiterIsWokenWhenTheConnectionEnds(t *testing.T) {
	for name, test := range map[string]struct {
		end  func(*fixture)
		want error
	}{
		"closed":      {func(f *fixture) { f.BeginClose() }, net.ErrClosed},
		"peer closed": {func(f *fixture) { f.arrive(control(wire.KindFin, wire.FlagClosing, wire.Control{})) }, syscall.EPIPE},
		"cut off":     {(*fixture).end, errCut},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(t *testing.T, f *fixture) {
				f.link.Depth = 4
				var waiting []<-chan error
				for range 4 { // the first two of each kind take the send slots, and then wait for the peer
					waiting = append(waiting, f.send(t.Context(), 0, 2*window), f.flush())
				}
				test.end(f)
				for _, result := range waiting {
					require.ErrorIs(t, outcome(t, result), test.want)
				}
			})
		})
	}
}

func TestADeadlineFailsEveryWaiterUntilItIsLifted(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.spendAllCredit()
		waiting := []<-chan error{f.send(t.Context(), 0, 1), f.send(t.Context(), 0, 1), f.expect(0, 1), f.expect(0, 1)}
		setDeadlines := func(at time.Time) {
			require.NoError(t, f.Sender.SetDeadline(at))
			require.NoError(t, f.Receiver.SetDeadline(at))
		}
		setDeadlines(time.Now().Add(time.Second))
		setDeadlines(time.Now().Add(time.Minute))
		time.Sleep(time.Minute - time.Nanosecond) // on the bubble's clock
		for _, result := range waiting {
			require.Empty(t, result)
		}
		time.Sleep(time.Nanosecond)
		for _, result := range waiting {
			require.Equal(t, os.ErrDeadlineExceeded, outcome(t, result))
		}
		setDeadlines(time.Time{})
		f.returned++
		f.arrive(data(1, 1))
		require.NoError(t, outcome(t, f.send(t.Context(), 0, 1)))
		require.NoError(t, outcome(t, f.expect(1, 1)))
	})
}
