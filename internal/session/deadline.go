package session

import (
	"sync"
	"time"
)

// A deadline sets a flag, and wakes those who wait, when its time comes. Its owner's lock guards it.
type deadline struct {
	passed bool
	struck bool      // it has failed a call, at any time
	at     time.Time // zero if it is not pending
	timer  *time.Timer
}

// A deadlineOwner is told under its lock.
type deadlineOwner interface{ deadlinePassed() }

// set is called with the same lock and owner every time.
func (d *deadline) set(at time.Time, mu *sync.Mutex, owner deadlineOwner) {
	d.stop()
	d.at, d.passed = at, false
	d.update(mu, owner)
}

// update goes by the clock, since a timer may fire for a deadline that has since been moved.
func (d *deadline) update(mu *sync.Mutex, owner deadlineOwner) {
	if d.at.IsZero() {
		return
	}
	switch left := time.Until(d.at); {
	case left <= 0:
		d.at, d.passed = time.Time{}, true
		owner.deadlinePassed()
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			mu.Lock()
			defer mu.Unlock()
			d.update(mu, owner)
		})
	}
}

func (d *deadline) stop() {
	if !d.at.IsZero() {
		d.at = time.Time{}
		d.timer.Stop()
	}
}
