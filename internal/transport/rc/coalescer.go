package rc

import "github.com/verbena-rdma/verbena/internal/wire"

// A coalescer decides when messages wait for others, to share a frame or a doorbell with them. They
// wait only during a burst (see sizes.go) and only behind a completion that is due, so no timer is
// involved. A lone message leaves at once, and so do requests and replies that take turns.
type coalescer struct {
	packBurst int
	chains    bool // frames other than packs may wait too

	burst    int
	consumed uint32 // the credit that the last doorbell returned
	pending  int    // bytes that wait; chainBytes or more if something else waits among them
}

// add notes a request that was queued.
func (c *coalescer) add(kind wire.Kind, size int) {
	if kind != wire.KindData {
		size = chainBytes
	}
	c.pending += size
}

// drained notes that no request waits any more.
func (c *coalescer) drained() { c.pending = 0 }

// caughtUp ends a burst, because the device has finished all that it was given.
func (c *coalescer) caughtUp() { c.burst = 0 }

// calm reports whether one more doorbell cannot start a burst.
func (c *coalescer) calm() bool { return c.burst+1 < c.packBurst }

// release says how many of the waiting requests should leave now, given the kind of the last.
func (c *coalescer) release(last wire.Kind, waiting int) int {
	switch {
	case last == wire.KindPack && c.burst >= c.packBurst:
		return waiting - 1
	case c.chains && c.burst >= chainBurst && waiting < chainFrames && c.pending < chainBytes:
		return 0
	}
	return waiting
}

// ring notes a doorbell, and reports whether it must be signalled so that the next pack can wait
// behind it. Credit that has moved shows that our reader got messages, which ends a burst.
func (c *coalescer) ring(consumed uint32, first wire.Kind) (signal bool) {
	if consumed != c.consumed {
		c.consumed, c.burst = consumed, 0
	}
	if first != wire.KindPack && first != wire.KindData {
		return false
	}
	c.burst = min(c.burst+1, max(c.packBurst, chainBurst))
	return c.burst >= c.packBurst
}
