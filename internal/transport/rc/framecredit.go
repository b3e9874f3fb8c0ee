package rc

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// frameCredit is what a sender knows of the receives of a peer that has no shared receive queue. It numbers
// them from 0, modulo 2^32. The send lock guards it.
type frameCredit struct {
	limited   bool   // the peer is such a one
	next      uint32 // the receive that the next send will take
	posted    uint32 // the first that has not been announced; signals may take next beyond it
	reclaimed uint32 // the peer wants those before this one used up
	long      [(wire.MaxReceives + 1) / 64]uint64
}

// left is how many announced receives are unused.
func (c *frameCredit) left() int { return max(int(int32(c.posted-c.next)), 0) }

func (c *frameCredit) isLong(ahead int) bool {
	n := (c.next + uint32(ahead)) & wire.MaxReceives
	return c.long[n/64]&(1<<(n%64)) != 0
}

// covers is how many of n requests from first would find the receives that they need.
func (c *frameCredit) covers(first *request, n int) int {
	frames, left := 0, c.left()
	for i, r := 0, first; i < n; i, r = i+1, r.next {
		if r.op != driver.OpSend {
			continue
		}
		if frames == left || r.needsLong() && !c.isLong(frames) {
			return i
		}
		frames++
	}
	return n
}

// spend counts the receives that these requests take.
func (c *frameCredit) spend(wrs []driver.SendWR) {
	for i := range wrs {
		if op := wrs[i].Op; op == driver.OpSend || op == driver.OpSendImm {
			c.next++
		}
	}
}

// shortAhead counts the announced receives before the first long one.
func (c *frameCredit) shortAhead() (n int) {
	for n < c.left() && !c.isLong(n) {
		n++
	}
	return n
}

// unwanted counts the receives that the peer has asked to have used up.
func (c *frameCredit) unwanted() int {
	if n := c.reclaimed - c.next; n <= uint32(c.left()) {
		return int(n)
	}
	c.reclaimed = c.next
	return 0
}

// announce takes a SignalPosted or a SignalReclaim.
func (c *frameCredit) announce(s wire.Signal) error {
	known, ahead := c.left(), int(int32(s.Posted-c.next))
	if !c.limited || int32(s.Posted-c.posted) < 0 || ahead > wire.MaxReceives {
		return wire.Violation(fmt.Sprintf("it announced receives up to %d, after %d and with %d used", s.Posted, c.posted, c.next))
	}
	for i := known; i < ahead; i++ {
		n := (c.next + uint32(i)) & wire.MaxReceives
		if c.long[n/64] &^= 1 << (n % 64); i >= ahead-s.Long {
			c.long[n/64] |= 1 << (n % 64)
		}
	}
	if c.posted = s.Posted; s.Kind == wire.SignalReclaim {
		c.reclaimed = s.Posted
	}
	return nil
}
