package proto

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// The receiver reports as package session does: on every frame that goes the other way, and with a
// credit frame when one is due, unless under an eighth of the window is unreported.
func TestCreditNeverOverrunsOrDeadlocks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		window := rapid.IntRange(wire.MinWindow, 4*wire.MinWindow).Draw(t, "window")
		start := math.MaxUint32 - rapid.Uint32Range(0, 20_000).Draw(t, "start")
		var sender SendCredit
		var receiver RecvCredit
		sender.Init(window, start)
		receiver.Init(window, start)
		var travelling, held, reports []uint32
		reported, due := start, false // a report that is due waits for the send lock
		report := func() {
			reported = receiver.Consumed()
			reports = append(reports, reported)
		}
		arrive := func() {
			require.True(t, receiver.admit(travelling[0]))
			held, travelling = append(held, travelling[0]), travelling[1:]
			total := 0
			for _, charge := range held[:len(held)-1] {
				total += int(charge)
			}
			require.Less(t, total, window)
		}
		receive := func() {
			receiver.consumed, held = receiver.consumed+held[0], held[1:]
			due = receiver.Publish() || due
		}
		returnCredit := func() {
			if due && int(receiver.Consumed()-reported) >= receiver.Window()/8 {
				report()
			}
			due = false
		}
		hear := func() {
			require.NoError(t, sender.Return(reports[0]))
			reports = reports[1:]
		}
		for _, move := range rapid.SliceOfN(rapid.IntRange(0, 5), 20, 400).Draw(t, "moves") {
			switch {
			case move == 0 && sender.Open():
				charge := wire.Charge(0, rapid.IntRange(0, 2*window).Draw(t, "size"))
				sender.Spend(charge)
				sender.Leaving()
				travelling = append(travelling, charge)
			case move == 1 && len(travelling) > 0:
				arrive()
			case move == 2 && len(held) > 0:
				receive()
			case move == 3 && len(reports) > 0:
				hear()
			case move == 4: // a frame the other way
				report()
			case move == 5:
				returnCredit()
			}
		}
		for len(travelling) > 0 {
			arrive()
		}
		for len(held) > 0 {
			receive()
		}
		returnCredit()
		for len(reports) > 0 {
			hear()
		}
		require.True(t, sender.Open())
		report()
		hear()
		require.True(t, sender.Settled(), "a reader that has caught up says so on the next frame")
	})
}

func TestCreditIsReturnedOnlyForFramesThatHaveLeft(t *testing.T) {
	var credit SendCredit
	credit.Init(wire.MinWindow, 0)
	credit.Spend(500)
	require.ErrorIs(t, credit.Return(500), wire.ErrProtocol)
	credit.Leaving()
	require.ErrorIs(t, credit.Return(501), wire.ErrProtocol)
	require.NoError(t, credit.Return(500))
	require.ErrorIs(t, credit.Return(499), wire.ErrProtocol)
}

func TestAWindowOnlyGrows(t *testing.T) {
	var credit SendCredit
	credit.Init(2*wire.MinWindow, 0)
	require.ErrorIs(t, credit.Resize(wire.MinWindow), wire.ErrProtocol)
	require.ErrorIs(t, credit.Resize(wire.MaxWindow+1), wire.ErrProtocol)
	require.NoError(t, credit.Resize(wire.MaxWindow))
	require.Equal(t, wire.MaxWindow, credit.Window())
}
