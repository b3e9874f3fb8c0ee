package proto

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestWindowLimits(t *testing.T) {
	const small = 256 << 10
	data := func(n int) wire.Frame {
		return wire.Frame{Trailer: wire.Trailer{Kind: wire.KindData}, Payload: make([]byte, n)}
	}
	announce := func(n uint64) wire.Frame {
		return wire.Frame{Trailer: wire.Trailer{Kind: wire.KindAnnounce}, Control: wire.Control{Length: n}}
	}
	nic, sharedMemory := transport.Limits{Window: 32 << 20, Frames: 256}, transport.Limits{Window: BulkWindow}
	unread, onItsWay, unasked := &entry{}, &entry{large: &inbound{}}, &entry{large: &inbound{lazy: true}}
	for name, test := range map[string]struct {
		window int
		link   transport.Limits
		first  *entry
		frame  wire.Frame
		grows  bool
	}{
		"data for a reader that keeps up":       {small, nic, nil, data(64 << 10), true},
		"data behind an unread message":         {small, nic, unread, data(64 << 10), false},
		"data that just fills the slots":        {small, nic, nil, data(2048 - 128), true},
		"data that would overrun the slots":     {small, nic, nil, data(1024), false},
		"data on a link with no latency":        {small, sharedMemory, nil, data(64 << 10), false},
		"data at the bulk window":               {BulkWindow, nic, nil, data(64 << 10), false},
		"large for a reader that keeps up":      {small, sharedMemory, nil, announce(1 << 20), true},
		"large behind an unread message":        {small, nic, unread, announce(1 << 20), false},
		"large behind one on its way":           {small, nic, onItsWay, announce(1 << 20), true},
		"the same on a link with no latency":    {small, sharedMemory, onItsWay, announce(1 << 20), false},
		"large behind one that was not asked":   {small, nic, unasked, announce(1 << 20), false},
		"large of which two fit a bulk window":  {BulkWindow, nic, nil, announce(BulkWindow / 2), false},
		"large of which two do not":             {BulkWindow, nic, nil, announce(BulkWindow/2 + 1), true},
		"large at the largest window of a link": {BulkWindow, sharedMemory, nil, announce(1 << 30), false},
	} {
		t.Run(name, func(t *testing.T) {
			var inbox Inbox
			inbox.Credit.Init(test.window, 0)
			if test.first != nil {
				*inbox.push() = *test.first
			}
			require.Equal(t, test.grows, WindowLimits(&inbox, &test.frame, test.link))
		})
	}
}
