//go:build linux

package rc

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// keysPerWindow is how many keys a memory window has.
const keysPerWindow = 256

// exposeInTurn exposes and invalidates one view for each use, and returns the keys and the number of
// windows that were allocated.
func exposeInTurn(t *testing.T, count int, use func(n int) transport.Use) (keys []uint32, windows int) {
	n, a, _ := newPair(t, setup{})
	var allocated atomic.Int32
	n.faults.Hook(func(call soft.Call, phase soft.Phase) {
		if call == soft.CallAllocWindow && phase == soft.After {
			allocated.Add(1)
		}
	})
	view := a.Alloc(make([]byte, 100))
	defer view.Block.Unref()
	for i := range count {
		exposure := a.Expose(view, use(i))
		keys = append(keys, exposure.Key())
		a.Invalidate(exposure)
	}
	return keys, int(allocated.Load())
}

func distinct(keys []uint32) int {
	set := map[uint32]bool{}
	for _, key := range keys {
		set[key] = true
	}
	return len(set)
}

func TestAMessagesWindowGoesRoundItsKeys(t *testing.T) {
	keys, windows := exposeInTurn(t, 2*keysPerWindow+10, func(int) transport.Use { return offer })
	require.Equal(t, 1, windows)
	require.Equal(t, keysPerWindow, distinct(keys))
}

func TestAGrantNeverRepeatsAKey(t *testing.T) {
	keys, windows := exposeInTurn(t, 2*keysPerWindow+10, func(int) transport.Use { return readOnly })
	require.Equal(t, 3, windows)
	require.Equal(t, len(keys), distinct(keys))
}

func TestAGrantDoesNotTakeAWindowThatMessagesHaveWornOut(t *testing.T) {
	keys, windows := exposeInTurn(t, keysPerWindow+1, func(n int) transport.Use {
		if n < keysPerWindow {
			return offer
		}
		return readOnly
	})
	require.Equal(t, 2, windows)
	require.NotContains(t, keys[:keysPerWindow], keys[keysPerWindow])
}

func TestOffersAreBounded(t *testing.T) {
	_, a, _ := newPair(t, setup{})
	view := a.Alloc(make([]byte, 100))
	defer view.Block.Unref()
	canOffer := func() (can bool) {
		a.Locked(func() { can = a.Remote.CanOffer(view) })
		return can
	}
	var last transport.Exposure
	for range maxOffers {
		require.True(t, canOffer())
		last = a.Expose(view, offer)
	}
	require.False(t, canOffer())
	a.Invalidate(last)
	require.True(t, canOffer())
}
