//go:build linux

package proto

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/fake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func newMemory(t interface{ Cleanup(func()) }) *fake.Memory {
	memory := fake.NewMemory()
	t.Cleanup(func() { _ = memory.Close() })
	return memory
}

// drawHabit returns a choice that follows a short pattern, which may be never or always.
func drawHabit(t *rapid.T, name string) func() bool {
	pattern, turn := rapid.SliceOfN(rapid.Bool(), 1, 5).Draw(t, name), 0
	return func() bool {
		turn++
		return pattern[turn%len(pattern)]
	}
}

func drawHabits(t *rapid.T, e *end) {
	e.allocatesLate, e.allocationFails = drawHabit(t, "allocates late"), drawHabit(t, "allocation fails")
	remote := &e.link.Remote
	remote.NeedsPin = drawHabit(t, "needs a pin")
	if rapid.IntRange(0, 3).Draw(t, "short of windows") == 3 {
		remote.RefusesOffer = drawHabit(t, "refuses an offer")
	}
	fails, short := drawHabit(t, "pin fails"), drawHabit(t, "pin is short")
	limit := rapid.IntRange(MinExtent, 3*MinExtent).Draw(t, "short pin")
	remote.PinLength = func(n int) (int, error) {
		if fails() {
			return 0, errNoMemory
		} else if short() {
			return min(n, limit), nil
		}
		return n, nil
	}
}

func drawParts(t *rapid.T) []int {
	sizes := []int{MinExtent, 200_000, 1, 0, MinExtent - 1, wire.MaxPayload + 1, 100_000}
	parts := rapid.SliceOfN(rapid.SampledFrom(sizes), 0, 5).Draw(t, "parts")
	return slices.Insert(parts, rapid.IntRange(0, len(parts)).Draw(t, "place"), wire.MaxPayload+1)
}

// The checks are in the steps of an end, and in its finish.
func TestRendezvousDeliversOrWithdrawsUnderAnyInterleaving(t *testing.T) {
	for _, pullAhead := range []bool{false, true} {
		t.Run(fmt.Sprint("pull ahead ", pullAhead), rapid.MakeCheck(func(t *rapid.T) {
			a, b := newEnds(t, newMemory(t), pullAhead)
			drawHabits(t, a)
			drawHabits(t, b)
			// Some kinds of step come in runs and others hardly at all, so that each can lag far behind.
			steps := []func(e *end){
				func(e *end) { e.passFrame() },
				func(e *end) { e.far.passFrame() },
				func(e *end) { e.finishRead() },
				func(e *end) { e.runChore(rapid.IntRange(0, 3).Draw(t, "chore")) },
				func(e *end) { e.receive() },
				func(e *end) {
					if e.outbounds.Len() < 3 && len(e.sent) < 8 {
						e.send(rapid.Bool().Draw(t, "lazy"), drawParts(t)...)
					}
				},
			}
			steps = append(steps, rapid.SliceOfN(rapid.SampledFrom(steps), 0, 8).Draw(t, "favourites")...)
			for _, move := range rapid.SliceOfN(rapid.Uint32(), 300, 600).Draw(t, "moves") {
				move = move * 2654435761 >> 8 // rapid favours small numbers
				e := []*end{a, b}[move%2]
				if move /= 2; move%40 != 39 {
					steps[int(move/40)%len(steps)](e)
				} else if i := slices.IndexFunc(e.sent, unsettled); i >= 0 {
					e.outbounds.Withdraw(e.sent[i].verdict, context.Canceled)
				}
			}
			a.finish()
		}))
	}
}

func unsettled(m *message) bool { return m.verdict != nil && !m.verdict.Settled }

func TestTheNextExtentIsPulledBeforeThisOneIsReadOnlyWithPullAhead(t *testing.T) {
	for pullAhead, open := range map[bool]int{false: 1, true: maxOffers} {
		t.Run(fmt.Sprint(pullAhead), func(t *testing.T) {
			sender, receiver := newEnds(t, newMemory(t), pullAhead)
			sender.send(false, slices.Repeat([]int{100_000}, 5)...)
			for left := 5; left > 0; left-- {
				for sender.passFrame() || receiver.passFrame() {
					continue
				}
				require.Equal(t, min(open, left), receiver.link.Remote.Reads())
				require.LessOrEqual(t, sender.link.Remote.Exposed(), open)
				receiver.finishRead()
			}
			sender.finish()
			require.Zero(t, receiver.inbounds.BytesCopied)
		})
	}
}

// A slowRemote leaves it to the test when an invalidation takes effect.
type slowRemote struct {
	*fake.Remote
	ending []func()
}

func (r *slowRemote) Invalidate(e transport.Exposure, done func()) {
	r.Remote.Invalidate(e, nil)
	r.ending = append(r.ending, done)
}

func (r *slowRemote) settle() {
	for _, done := range r.ending {
		done()
	}
	r.ending = nil
}

func TestAPinThatAnEndingOfferStandsInTheWayOfIsTriedOnceMore(t *testing.T) {
	const part = 100_000
	for name, test := range map[string]struct {
		refusals   int
		endsAtOnce bool
		copied     uint64
	}{
		"the offer ends after the refusal": {refusals: 1},
		"the offer ends during the pin":    {refusals: 1, endsAtOnce: true},
		"that makes no room":               {refusals: 2, copied: part},
	} {
		t.Run(name, func(t *testing.T) {
			sender, receiver := newEnds(t, newMemory(t), false)
			remote, pins := &slowRemote{Remote: &sender.link.Remote}, 0
			sender.peer.Remote = remote
			remote.NeedsPin = func() bool { return true }
			remote.PinLength = func(n int) (int, error) {
				if pins++; pins == 1 || pins > 1+test.refusals {
					return n, nil
				}
				if test.endsAtOnce {
					remote.settle()
				}
				return 0, errNoMemory
			}
			sender.send(false, part, part)
			for sender.anyStep() || receiver.anyStep() {
				continue
			}
			remote.settle()
			sender.finish()
			require.Equal(t, 3, pins)
			require.Equal(t, test.copied, receiver.inbounds.BytesCopied)
		})
	}
}

func TestALongOfferIsReadAFewPartsAtATime(t *testing.T) {
	sender, receiver := newEnds(t, newMemory(t), true)
	sender.send(false, maxReads*readSize+1)
	for sender.passFrame() {
		continue
	}
	for range 2 {
		require.Equal(t, maxReads, receiver.link.Remote.Reads())
		receiver.finishRead()
	}
	sender.finish()
}

func TestOnePullIsAnsweredByABoundedNumberOfPieces(t *testing.T) {
	const size = (maxPieces + 1) * wire.MaxPayload
	sender, receiver := newEnds(t, newMemory(t), true)
	sender.link.Remote.RefusesOffer = func() bool { return true }
	sender.send(false, size)
	require.Len(t, sender.onWire(), 1+maxPieces)
	sender.finish()
	require.EqualValues(t, size, receiver.inbounds.BytesCopied)
}

func TestAMessageThatFindsNoMemoryFailsAloneIfItIsLazy(t *testing.T) {
	sender, receiver := newEnds(t, newMemory(t), true)
	always := func() bool { return true }
	receiver.allocatesLate, receiver.allocationFails = always, always
	refused := sender.send(true, 100_000)
	sender.send(false, 100_000)
	sender.finish()
	require.ErrorIs(t, refused.verdict.Err, ErrPeerOutOfMemory)
}
