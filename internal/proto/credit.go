package proto

import (
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// SendCredit is the sender's view of one direction's credit, in bytes modulo 2^32. A message may
// start while less than a window is outstanding, whatever its size. So a long message is never
// starved by short ones, and a receiver holds less than a window plus one message.
//
// Its methods need the send lock, but for Return, which the poller calls without it.
type SendCredit struct {
	window, spent uint32
	first         uint32        // window
	yielding      bool          // windows are out of date until the peer's Yielded
	left          atomic.Uint32 // spent, as of the last frame to leave
	returned      atomic.Uint32
}

// Init starts with a whole window, and with the counts at start.
func (c *SendCredit) Init(window int, start uint32) {
	c.window, c.first, c.spent = uint32(window), uint32(window), start
	c.left.Store(start)
	c.returned.Store(start)
}

// Window is the peer's credit window.
func (c *SendCredit) Window() int { return int(c.window) }

// Open reports whether a message may start.
func (c *SendCredit) Open() bool { return c.spent-c.returned.Load() < c.window }

// Settled reports whether the peer has said that it consumed everything.
func (c *SendCredit) Settled() bool { return c.spent == c.returned.Load() }

// Spend charges a message.
func (c *SendCredit) Spend(charge uint32) { c.spent += charge }

// Leaving is called before frames leave, after which the peer may return their credit.
func (c *SendCredit) Leaving() {
	if c.left.Load() != c.spent {
		c.left.Store(c.spent)
	}
}

// Return takes the count in a trailer.
func (c *SendCredit) Return(consumed uint32) error {
	returned := c.returned.Load()
	if consumed == returned {
		return nil
	}
	if consumed-returned > c.left.Load()-returned {
		return wire.Violation("it returned credit that was never spent")
	}
	c.returned.Store(consumed)
	return nil
}

// Returned is the count that Return took last.
func (c *SendCredit) Returned() uint32 { return c.returned.Load() }

// Yield goes back to the first window, if it has grown and no more is outstanding than a reader
// who has caught up may leave unreported. It reports whether the peer must be told.
func (c *SendCredit) Yield() bool {
	if c.window == c.first || c.spent-c.returned.Load() >= c.window/2 {
		return false
	}
	c.window, c.yielding = c.first, true
	return true
}

// Yielded takes the peer's answer to Yield.
func (c *SendCredit) Yielded() error {
	if !c.yielding {
		return wire.Violation("it took back a window that was not given up")
	}
	c.yielding = false
	return nil
}

// Resize takes the window in a credit frame. Only Yield shrinks a window.
func (c *SendCredit) Resize(window uint64) error {
	if c.yielding {
		return nil
	}
	if window < uint64(c.window) || window > wire.MaxWindow {
		return wire.Violation(fmt.Sprintf("it changed its window from %d to %d bytes", c.window, window))
	}
	c.window = uint32(window)
	return nil
}

// RecvCredit is the receiver's view of one direction. Its methods need the receive lock, but for
// Consumed, which the sending side calls for each trailer. The window changes only under both
// locks, so either is enough to read it.
type RecvCredit struct {
	window, arrived, consumed uint32
	lastDue                   uint32        // consumed, when a credit frame was last due
	published                 atomic.Uint32 // consumed, as the sending side sees it
}

// Init starts with a whole window, and with the counts at start.
func (c *RecvCredit) Init(window int, start uint32) {
	c.window, c.arrived, c.consumed, c.lastDue = uint32(window), start, start, start
	c.published.Store(start)
}

// Window is our credit window.
func (c *RecvCredit) Window() int { return int(c.window) }

// Grow widens the window by n bytes.
func (c *RecvCredit) Grow(n int) { c.window += uint32(n) }

// Shrink narrows the window to first, or to what is still unread if that is more, and returns by how much.
// It publishes the count, which the answer to a Yield then carries.
func (c *RecvCredit) Shrink(first int) (n int) {
	before := c.window
	c.window, c.lastDue = min(before, max(uint32(first), c.arrived-c.consumed)), c.consumed
	c.published.Store(c.consumed)
	return int(before - c.window)
}

// Consumed is the count for a trailer.
func (c *RecvCredit) Consumed() uint32 { return c.published.Load() }

func (c *RecvCredit) admit(charge uint32) bool {
	ok := c.arrived-c.published.Load() < c.window
	c.arrived += charge
	return ok
}

func (c *RecvCredit) exceeded() error {
	return wire.Violation(fmt.Sprintf("it sent beyond its credit of %d bytes", c.window))
}

// Publish is called after messages were consumed, and reports whether another quarter of the window
// has been, which is worth a credit frame. Until then, or until the reader has caught up, it does
// not spend a locked instruction on telling the sending side.
func (c *RecvCredit) Publish() (due bool) {
	due = c.consumed-c.lastDue >= c.window/4
	if due {
		c.lastDue = c.consumed
	}
	if due || c.consumed == c.arrived && c.consumed != c.published.Load() {
		c.published.Store(c.consumed)
	}
	return due
}
