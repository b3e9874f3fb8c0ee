package hardware

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A keyedWindow is a window, and the protection domain that allocates it.
type keyedWindow struct {
	driver.PD
	key uint32
	err error
}

func (w *keyedWindow) AllocWindow() (driver.Window, error) { return w, w.err }

func (w *keyedWindow) RKey() uint32 { return w.key }

func (w *keyedWindow) Close() error { return w.err }

func TestAWindowIsWornBeforeAKeyRepeats(t *testing.T) {
	raw := &keyedWindow{key: 0xabcdf0}
	window, err := AllocWindow(raw)
	require.NoError(t, err)
	seen := map[uint32]bool{raw.key: true}
	for !window.Worn() {
		raw.key = window.NextKey() // as posting the bind does
		require.False(t, seen[raw.key], "key %#x", raw.key)
		require.EqualValues(t, 0xabcd, raw.key>>8, "the upper bits name the window")
		seen[raw.key] = true
	}
	require.True(t, seen[window.NextKey()], "it was worn too early")
	require.True(t, window.Worn())
}

func TestDescribeBindKeepsTheRequestsIDAndFlags(t *testing.T) {
	raw, region := new(keyedWindow), struct{ driver.MR }{}
	window, err := AllocWindow(raw)
	require.NoError(t, err)
	wr := driver.SendWR{ID: 3, Flags: driver.Fence}
	window.DescribeBind(&wr, 7, region, 4096, 100, driver.AccessRemoteRead)
	require.Equal(t, driver.SendWR{
		ID: 3, Flags: driver.Fence, Op: driver.OpBind, Window: raw, Region: region,
		RKey: 7, RemoteAddr: 4096, Length: 100, Access: driver.AccessRemoteRead,
	}, wr)
}

func TestAWindowReportsItsDevicesErrors(t *testing.T) {
	raw := new(keyedWindow)
	window, err := AllocWindow(raw)
	require.NoError(t, err)
	raw.err = syscall.EIO
	require.ErrorIs(t, window.Close(), syscall.EIO)
	_, err = AllocWindow(raw)
	require.ErrorIs(t, err, syscall.EIO)
}

func TestEachWindowWorkaroundFollowsItsOwnCapability(t *testing.T) {
	require.True(t, NeedsExactRegion(^driver.CapWindowBounds))
	require.False(t, NeedsExactRegion(driver.CapWindowBounds))
	require.True(t, BindsMustLead(^driver.CapPipelinedBinds))
	require.False(t, BindsMustLead(driver.CapPipelinedBinds))
}
