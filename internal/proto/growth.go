package proto

import (
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// BulkWindow is a credit window that keeps any link busy, unless single messages are about as long.
const BulkWindow = 4 << 20

// WindowLimits reports whether the credit window should double for a frame that says its sender was
// starved. It should if the window held the sender up, and not our reader, and if the link can take
// what a larger one lets in. It is called before the frame enters the inbox.
func WindowLimits(inbox *Inbox, f *wire.Frame, link transport.Limits) bool {
	window := inbox.Credit.Window()
	if window >= link.Window {
		return false
	}
	if f.Kind == wire.KindCredit { // its sender is stuck, as when both ends write before they read
		return window < BulkWindow
	}
	if f.Kind != wire.KindAnnounce && len(f.Payload) <= wire.MaxPayload {
		frames := 2 * window / int(wire.Charge(len(f.Header), len(f.Payload)))
		return inbox.Empty() && window < BulkWindow && frames <= link.Frames
	}
	if window >= BulkWindow && uint64(window) >= 2*max(f.Length, uint64(len(f.Payload))) {
		return false // two such messages can be in flight already
	}
	return inbox.Empty() || link.Frames > 0 && inbox.firstIsOnItsWay()
}
