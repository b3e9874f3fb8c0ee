package hardware

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// maxBinds is how often a memory window can be bound before its 8-bit key comes round again.
const maxBinds = 255

// A Window is a type 2 memory window that counts its keys.
type Window struct {
	window driver.Window
	binds  int
}

// AllocWindow allocates an unbound window. On a NIC that is a slow command to the firmware.
func AllocWindow(pd driver.PD) (Window, error) {
	window, err := pd.AllocWindow()
	if err != nil {
		return Window{}, fmt.Errorf("allocate memory window: %w", err)
	}
	return Window{window: window}, nil
}

// NextKey counts a bind, and returns the key for it. The bind before must have been posted.
func (w *Window) NextKey() uint32 {
	w.binds = min(w.binds+1, maxBinds)
	return driver.NextKey(w.window.RKey())
}

// Worn reports whether the next key is one that the peer has seen before.
func (w *Window) Worn() bool { return w.binds == maxBinds }

// DescribeBind makes wr the request that opens length bytes at addr, which lie in region.
func (w *Window) DescribeBind(wr *driver.SendWR, key uint32, region driver.MR, addr uint64, length int, access driver.Access) {
	wr.Op, wr.Window, wr.Region, wr.RKey, wr.Access = driver.OpBind, w.window, region, key, access
	wr.RemoteAddr, wr.Length = addr, uint64(length)
}

// Close frees the window, after which no peer reaches memory through it.
func (w *Window) Close() error {
	if err := w.window.Close(); err != nil {
		return fmt.Errorf("free memory window: %w", err)
	}
	return nil
}

// NeedsExactRegion reports whether a window needs a region of exactly its own bytes. Soft-RoCE
// checks an access only against the region, so the peer would reach all of a larger one.
func NeedsExactRegion(has driver.Capability) bool { return !has.Has(driver.CapWindowBounds) }

// BindsMustLead reports whether a bind may be posted only to an empty send queue. Soft-RoCE repeats
// a bind when it retransmits a request before it, and the repeat fails.
func BindsMustLead(has driver.Capability) bool { return !has.Has(driver.CapPipelinedBinds) }
