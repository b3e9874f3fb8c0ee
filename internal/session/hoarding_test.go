//go:build linux

package session

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

const tickLimit = 3

func (f *fixture) tick() { f.Tick(tickLimit, time.Minute) }

func requireStalled(t *testing.T, f *fixture) {
	t.Helper()
	require.ErrorIs(t, f.link.Cause(), syscall.ETIMEDOUT)
	require.ErrorContains(t, f.link.Cause(), "no progress")
}

func TestShortAnnouncementsDoNotPutOffTheStallDeadline(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.askFor(1, 1<<20)
		for id := range uint32(tickLimit + 2) {
			require.NoError(t, f.link.Cause())
			piece := control(wire.KindPiece, 0, wire.Control{ID: 2 + id})
			piece.Payload = []byte{0}
			f.arrive(announce(2+id, 0, 1), piece)
			f.tick()
		}
		requireStalled(t, f)
	})
}

func TestAMessageWithdrawnDuringItsReadKeepsItsBudgetAndDeadline(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		const size = 1 << 20
		f.askFor(1, size)
		f.arrive(control(wire.KindOffer, 0, wire.Control{ID: 1, Length: 1}), control(wire.KindWithdraw, 0, wire.Control{ID: 1}))
		require.Equal(t, 1, f.link.Remote.Reads())
		_, lazy := f.config.Budgets.InUse()
		require.EqualValues(t, size, lazy)
		for range tickLimit + 2 {
			f.returnCredit(0) // the peer is alive
			f.tick()
		}
		requireStalled(t, f)
	})
}

func TestAPeerThatReturnsCreditButNeverReadsHoldsOnlyAWindow(t *testing.T) {
	for name, size := range map[string]int{"accepted": window * 3 / 4, "withdrawn": 2 * window} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(t *testing.T, f *fixture) {
				for range 10 {
					ctx, cancel := context.WithCancel(t.Context())
					sent := f.send(ctx, 0, size)
					cancel()
					if err := outcome(t, sent); err != nil {
						require.ErrorIs(t, err, context.Canceled)
					} else {
						f.returnCredit(wire.Charge(0, size))
						require.True(t, f.Sender.Settled())
					}
				}
				held := f.link.Memory.Stats().Blocks
				require.Positive(t, held)
				require.Less(t, (held-1)*size, window)
			})
		})
	}
}
