//go:build linux

package session

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	onePull       = []wire.Kind{wire.KindPull}
	withdrawFirst = control(wire.KindWithdraw, 0, wire.Control{ID: 1})
)

// asking returns a session whose reader has asked for a lazy message. Its memory is never touched.
func asking(t *testing.T, budgets *Budgets, size int) *fixture {
	f := newFixture(t, budgets)
	f.askFor(1, size)
	return f
}

func TestLargeMessagesTakeTurnsAtTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 6 << 20
		budgets := newBudgets(t)
		sender, receiver := newFixture(t, budgets), newFixture(t, budgets)
		for range 2 { // the whole would overflow a 32-bit int
			require.True(t, budgets.lazy.tryTake(int(lazyLimit/2)))
		}
		sent, received := sender.send(t.Context(), 0, size), receiver.expect(0, size)
		converse(sender, receiver)
		require.Empty(t, received)
		require.Zero(t, receiver.Stats().InFlight)
		require.Zero(t, receiver.link.Memory.Stats().Blocks)
		for range 2 {
			budgets.lazy.give(int(lazyLimit / 2))
		}
		synctest.Wait()
		converse(sender, receiver)
		require.NoError(t, outcome(t, received))
		require.NoError(t, outcome(t, sent))
	})
}

func TestTheLongestMessageIsNotOvertakenByAStreamOfShorterOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const short = 64 << 20
		budgets := newBudgets(t)
		var moving, later []*fixture
		for range lazyLimit / short {
			moving = append(moving, asking(t, budgets, short))
		}
		long := asking(t, budgets, wire.MaxMessage)
		for _, f := range moving[:wire.MaxMessage/short] {
			require.Empty(t, long.sentKinds())
			require.Equal(t, onePull, f.sentKinds())
			f.arrive(withdrawFirst)
			later = append(later, asking(t, budgets, short))
		}
		require.Equal(t, onePull, long.sentKinds())
		for i, f := range later {
			require.Empty(t, f.sentKinds())
			moving[len(later)+i].arrive(withdrawFirst)
			require.Equal(t, onePull, f.sentKinds())
		}
	})
}

func TestAMessageThatStopsWaitingForTheBudgetMakesWay(t *testing.T) {
	for name, leave := range map[string]func(*fixture){
		"withdrawn": func(f *fixture) { f.arrive(withdrawFirst) },
		"closed":    func(f *fixture) { f.BeginClose() },
		"cut off":   (*fixture).end,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				budgets := newBudgets(t)
				asking(t, budgets, wire.MaxMessage)
				asking(t, budgets, 1<<20)
				long, short := asking(t, budgets, wire.MaxMessage), asking(t, budgets, 1<<20)
				require.Empty(t, short.sentKinds())
				leave(long)
				synctest.Wait()
				require.Equal(t, onePull, short.sentKinds())
			})
		})
	}
}

func TestWindowsGrowOnlyWithinTheirSharedBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budgets := newBudgets(t)
		grown := func(f *fixture) bool {
			f.config.GrowWindow = true
			f.parts.Limits.Window, f.parts.Limits.Growth = wire.MaxWindow, window
			f.arrive(announce(1, wire.FlagLazy|wire.FlagStarved, 1<<20))
			frames := f.link.Take()
			return len(frames) == 1 && frames[0].Length == 2*window
		}
		first := newFixture(t, budgets)
		require.True(t, grown(first))
		require.False(t, grown(newFixture(t, budgets)))
		first.end()
		require.True(t, grown(newFixture(t, budgets)))
	})
}
