package transport

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Ticket is a place in a link's queue.
type Ticket uint32

// A Frame is a frame that waits to leave. It belongs to the link.
type Frame struct {
	Kind   wire.Kind
	Ticket Ticket

	Flags wire.Flags
	// Confirm asks the link to find out when the peer's device has the frame.
	Confirm bool
	// Fence keeps the frame behind the operations that were queued before it.
	Fence bool
	// Lend says that the payload is one view that the Lender accepts, of any length.
	Lend    bool
	Control wire.Control
	// The payload is Views and then Body, less Body's last HeaderLen bytes, which are the header.
	// The link takes the reference of each view.
	Views     []mem.View
	Body      []byte
	HeaderLen int
}

// SendControl appends a control frame to a link's queue.
func SendControl(link Link, kind wire.Kind, flags wire.Flags, control wire.Control) *Frame {
	f := link.Next(kind, 0)
	f.Flags, f.Control = flags, control
	return f
}

// An Arrival is a frame that has arrived.
type Arrival struct {
	wire.Frame
	// Block holds the payload and header of a data frame, a pack or a loan, and the handler takes its
	// reference. It is nil for other kinds, whose bytes are valid only during Receive.
	Block *mem.Block
	// Copied says that a data frame's bytes were moved from where they arrived.
	Copied bool
}
