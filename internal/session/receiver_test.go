//go:build linux

package session

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestReadersAreServedInTheOrderInWhichTheyCame(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		readers := []<-chan error{f.expect(0, 10), f.expect(1, 10), f.expect(2, 10)}
		f.arrive(data(0, 10), data(1, 10))
		require.NoError(t, outcome(t, readers[0]))
		require.NoError(t, outcome(t, readers[1]))
		require.Empty(t, readers[2])
		f.end()
		require.Equal(t, errCut, outcome(t, readers[2]))
	})
}

func TestACreditFrameIsSentOnlyIfNoOtherHasLatelyCarriedTheCount(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		consume := func(charge int) {
			size := charge - int(wire.Charge(0, 0))
			f.arrive(data(0, size))
			require.NoError(t, outcome(t, f.expect(0, size)))
		}
		requireReport := func(kind wire.Kind, consumed uint32) {
			t.Helper()
			frames := f.link.Take()
			require.Len(t, frames, 1)
			require.Equal(t, wire.Trailer{Kind: kind, Consumed: consumed}, frames[0].Trailer)
		}
		consume(window / 8)
		require.Empty(t, f.link.Take())
		consume(window / 8)
		requireReport(wire.KindCredit, window/4)

		consume(window/8 + 1)
		require.NoError(t, outcome(t, f.send(t.Context(), 0, 1)))
		requireReport(wire.KindPack, window/4+window/8+1)
		consume(window/8 - 1)
		require.Empty(t, f.link.Take())
		consume(window / 4)
		requireReport(wire.KindCredit, 3*window/4)
	})
}

func TestNoFrameCountsAfterOneThatBreaksARule(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.arrive(data(0, 10), control(wire.KindPull, 0, wire.Control{ID: 1}), data(1, 10))
		f.arrive(data(2, 10))
		f.end()
		require.NoError(t, outcome(t, f.expect(0, 10)))
		require.ErrorIs(t, outcome(t, f.expect(1, 10)), wire.ErrProtocol)
	})
}

func TestNoMessageIsDeliveredPastOneThatWasCutOff(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.arrive(data(0, 10), announce(1, 0, 100_000), data(1, 10), control(wire.KindFin, 0, wire.Control{}))
		f.end()
		require.NoError(t, outcome(t, f.expect(0, 10)))
		require.Equal(t, errCut, outcome(t, f.expect(1, 10)))
	})
}

func TestLargeMessagesArriveWhateverBecomesOfTheirPins(t *testing.T) {
	refused := func(int) (int, error) { return 0, errors.New("refused") }
	short := func(n int) (int, error) { return min(n, 50_000), nil }
	for name, test := range map[string]struct {
		sender, receiver func(int) (int, error)
		copied           bool
	}{
		"whole":                   {},
		"short":                   {sender: short, receiver: short},
		"refused at the sender":   {sender: refused, copied: true},
		"refused at the receiver": {sender: short, receiver: refused, copied: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				sender, receiver := newFixture(t, newBudgets(t)), newFixture(t, newBudgets(t))
				always := func() bool { return true }
				sender.link.Remote.NeedsPin, sender.link.Remote.PinLength = always, test.sender
				receiver.link.Remote.NeedsPin, receiver.link.Remote.PinLength = always, test.receiver
				for i, size := range []int{window, 2 << 20} {
					sent, received := sender.send(t.Context(), i, size), receiver.expect(i, size)
					converse(sender, receiver)
					require.NoError(t, outcome(t, sent))
					require.NoError(t, outcome(t, received))
				}
				require.Equal(t, test.copied, receiver.Stats().BytesCopied > 0)
				require.Zero(t, sender.link.Memory.Stats().Blocks+receiver.link.Memory.Stats().Blocks)
			})
		})
	}
}

func TestNoMemoryRefusesALazyMessageButEndsTheConnectionOfAnEagerOne(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.link.Memory.Refusal = errors.New("no memory")
		f.askFor(1, 1<<20)
		frames := f.link.Take()
		require.Len(t, frames, 1)
		require.Equal(t, wire.FlagRefused, frames[0].Flags)
		require.NoError(t, f.link.Cause())
		f.arrive(announce(2, 0, 100_000))
		require.ErrorIs(t, f.link.Cause(), f.link.Memory.Refusal)
	})
}
