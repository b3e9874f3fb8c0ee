//go:build linux

package soft

import (
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// injected is a context's side of its switchboard. It is all zero in production.
type injected struct {
	switches switches
	deaf     bool // links are not read
	cut      bool // requests are lost
	gone     bool // the device was removed while this context was open

	held      []heldCompletion
	heldKinds Completions // of those in held
	draining  []*qp       // that are owed EventLastWQEReached
}

type heldCompletion struct {
	cq    *cq
	entry entry
	kind  Completions
	due   time.Duration
}

func (d *Device) adopt(s switches) {
	d.switches = s
	d.deaf = s.holdIncoming || s.stalled
	d.cut = s.cut || s.portDown || s.gidRemoved
}

func (d *Device) inject(fault func()) {
	d.mu.Lock()
	defer d.unlock()
	if !d.closed {
		fault()
	}
}

func (d *Device) reloadSwitches() {
	d.inject(func() {
		old, now := d.switches, d.faults.current()
		d.adopt(now)
		switch {
		case now.portDown && !old.portDown:
			d.raise(driver.Event{Type: driver.EventPortError, Port: 1})
		case old.portDown && !now.portDown:
			d.raise(driver.Event{Type: driver.EventPortActive, Port: 1})
		}
		if now.gidRemoved != old.gidRemoved || now.gidIndex != old.gidIndex {
			d.raise(driver.Event{Type: driver.EventGIDChange, Port: 1})
		}
		if now.removed && !d.gone {
			d.gone = true
			d.raise(driver.Event{Type: driver.EventDeviceFatal})
			for _, q := range d.qps {
				q.stop()
			}
		}
		d.releaseHeld()
		d.retime()
		for _, l := range d.allLinks() {
			l.wake()
			d.kick()
		}
	})
}

func (d *Device) injectEvent(event driver.Event) { d.inject(func() { d.raise(event) }) }

func (d *Device) injectQPFailure(num uint32) {
	d.inject(func() {
		for _, q := range d.qps {
			if num == 0 || num == q.num {
				q.fatal()
			}
		}
	})
}

func (d *Device) injectOverrun() {
	d.inject(func() {
		for c := range d.cqs {
			c.overflow()
		}
	})
}

// hold keeps a completion back if a switch says so, or if an earlier one of its kind is still held.
func (d *Device) hold(c *cq, e *entry, kind Completions) bool {
	if (d.switches.hold|d.switches.delayed|d.heldKinds)&kind == 0 {
		return false
	}
	held := heldCompletion{cq: c, entry: *e, kind: kind}
	if d.switches.delayed&kind != 0 {
		held.due = d.now() + d.switches.delay
		d.timers.held = earlier(d.timers.held, held.due)
		d.retime()
	}
	d.held = append(d.held, held)
	d.heldKinds |= kind
	return true
}

// releaseHeld delivers the completions whose time has come. Retime must follow.
func (d *Device) releaseHeld() {
	now := d.now()
	d.heldKinds, d.timers.held = 0, 0
	d.held = slices.DeleteFunc(d.held, func(h heldCompletion) bool {
		switch {
		case (d.switches.hold|d.heldKinds)&h.kind != 0:
		case d.switches.delayed&h.kind != 0 && h.due > now:
			d.timers.held = earlier(d.timers.held, h.due)
		default:
			h.cq.push(&h.entry)
			return true
		}
		d.heldKinds |= h.kind
		return false
	})
	d.announceDrained()
}

// announceDrained raises EventLastWQEReached, which on a NIC never overtakes the queue pair's completions.
func (d *Device) announceDrained() {
	d.draining = slices.DeleteFunc(d.draining, func(q *qp) bool {
		if slices.ContainsFunc(d.held, func(h heldCompletion) bool { return h.entry.wc.QP == q.num }) {
			return false
		}
		if q.attr.State == driver.StateError && d.qps[q.num] == q {
			q.raise(driver.EventLastWQEReached)
		}
		return true
	})
}

func (d *Device) dropHeld(drop func(*heldCompletion) bool) {
	if len(d.held) > 0 {
		d.held = slices.DeleteFunc(d.held, func(h heldCompletion) bool { return drop(&h) })
		d.releaseHeld()
		d.retime()
	}
}

// rejected counts a refused post and passes its error on.
func (d *Device) rejected(err error) error {
	if d.faults != nil && err != nil {
		d.faults.postsRejected.Add(1)
	}
	return err
}

// exceedsPath reports whether a request of this length needs a packet above the model's PathMTU.
func (q *qp) exceedsPath(length uint32) bool {
	d := q.dev
	return d.model.PathMTU != 0 && q.link.gid != d.gid && min(int64(length), int64(q.attr.MTU)) > int64(d.model.PathMTU)
}

func corrupt(data []byte) {
	for i := range data {
		data[i] = ^data[i]
	}
}
