//go:build linux

package session

import (
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestCloseIsConfirmedOnlyOnceThePeerHasEveryMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		closer, peer := newFixture(t, newBudgets(t)), newFixture(t, newBudgets(t))
		require.NoError(t, outcome(t, closer.send(t.Context(), 1, 100_000)))
		require.True(t, closer.BeginClose())
		require.False(t, closer.BeginClose())
		peer.deliver(closer.link.Take())
		require.Empty(t, peer.sentKinds(), "it has yet to read the message")
		require.NoError(t, closer.link.Cause())

		converse(closer, peer)
		require.Equal(t, net.ErrClosed, closer.link.Cause())
		closer.end()
		peer.end()
		require.NoError(t, closer.Loss())
		require.Equal(t, io.EOF, peer.Err())
		require.Empty(t, append(closer.lost, peer.lost...))
		require.NoError(t, outcome(t, peer.expect(1, 100_000)))
		require.Equal(t, io.EOF, outcome(t, peer.expect(0, 0)))
	})
}

func TestACloseThatIsNotConfirmedWithinLingerIsALoss(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.BeginClose()
		f.acknowledge()
		time.Sleep(linger - time.Nanosecond) // on the bubble's clock
		require.NoError(t, f.link.Cause())
		time.Sleep(time.Nanosecond)
		synctest.Wait()
		f.end()
		require.ErrorIs(t, f.Loss(), os.ErrDeadlineExceeded)
		require.Equal(t, []error{f.Loss()}, f.lost)
	})
}

func TestLingerCountsOnlyTimeWithoutProgress(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.BeginClose()
		for range 10 {
			f.link.Progress.Add(1)
			time.Sleep(linger - time.Nanosecond) // on the bubble's clock
			require.NoError(t, f.link.Cause())
		}
		time.Sleep(linger / 4)
		require.ErrorIs(t, f.link.Cause(), os.ErrDeadlineExceeded)
	})
}

func TestTheTeardownWaitsForAPinInProgress(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		pinned := make(chan struct{})
		f.link.Remote.NeedsPin = func() bool { return true }
		f.link.Remote.PinLength = func(n int) (int, error) {
			<-pinned
			return n, nil
		}
		require.NoError(t, outcome(t, f.send(t.Context(), 0, 100_000)))
		ended := start(func() error {
			f.link.End(errCut)
			return f.Err()
		})
		require.Empty(t, ended)
		close(pinned)
		require.Equal(t, errCut, outcome(t, ended))
	})
}

func TestAPeerLivesForAsLongAsItsDeviceAnswersHeartbeats(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		for range 5 {
			for range tickLimit {
				f.tick()
			}
			require.Equal(t, []wire.Kind{wire.KindCredit}, f.sentKinds())
			f.acknowledge()
		}
		for range tickLimit + 1 {
			require.NoError(t, f.link.Cause())
			f.tick()
		}
		require.ErrorIs(t, f.link.Cause(), syscall.ETIMEDOUT)
	})
}
