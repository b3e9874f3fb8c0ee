package channel

import (
	"net"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
)

// A deadline sets a flag, and wakes those who wait, when its time comes. It is guarded by the
// connection's lock.
type deadline struct {
	at    time.Time // zero if it is not pending
	timer *time.Timer
}

// set is called with the same flag and cond every time.
func (d *deadline) set(c *Conn, at time.Time, passed *bool, cond *completion.Cond) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.closing {
		return c.opError("set", net.ErrClosed)
	}
	d.stop()
	d.at, *passed = at, false
	d.update(c, passed, cond)
	return nil
}

// update goes by the clock, since a timer may fire for a deadline that has since been moved.
func (d *deadline) update(c *Conn, passed *bool, cond *completion.Cond) {
	if d.at.IsZero() {
		return
	}
	switch left := time.Until(d.at); {
	case left <= 0:
		d.at, *passed = time.Time{}, true
		cond.Broadcast()
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			d.update(c, passed, cond)
		})
	}
}

func (d *deadline) stop() {
	if !d.at.IsZero() {
		d.at = time.Time{}
		d.timer.Stop()
	}
}
