package bond

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A pin is what one rail has prepared. Whoever holds it ends it once: with Close, or else by passing unwrap's
// result to the rail's link and calling used. The teardown of the rail's main link waits for that, so that the
// device stays open. Hence nothing may keep a pin of a lost rail.
type pin struct {
	rail    *rail
	private bool          // inner is a region of the rail's private domain
	inner   transport.Pin // nil until it is filled
}

// beginPin needs the send lock.
func (r *rail) beginPin() (*pin, error) {
	if r.state >= railLost {
		return nil, r.cause
	}
	r.pins.Add(1)
	return &pin{rail: r}, nil
}

// fill makes the system calls, under no lock. If it fails, the pin is spent.
func (p *pin) fill(view mem.View, use transport.Use, private bool) (err error) {
	if p.private = private; private {
		p.inner, err = p.rail.openRegion(view, use)
	} else {
		p.inner, err = p.rail.main.parts.Remote.Pin(view, use)
	}
	if err != nil {
		p.used()
	}
	return err
}

// Len implements transport.Pin.
func (p *pin) Len() int { return p.inner.Len() }

// Close implements transport.Pin. Like the two methods below, it accepts a nil pin.
func (p *pin) Close() {
	if p != nil {
		p.inner.Close()
		p.used()
	}
}

func (p *pin) unwrap() transport.Pin {
	if p == nil {
		return nil
	}
	return p.inner
}

func (p *pin) used() {
	if p != nil {
		p.rail.pins.Done()
	}
}

// dropPins closes the pins that jobs have for a lost rail, since its teardown waits for them.
func (b *Bond) dropPins(r *rail) {
	drop := func(j *job) {
		if j.pin != nil && j.pin.rail == r {
			j.unassign()
		}
	}
	b.ordered.eachJob(drop)
	for i := range b.bulk.jobs.len() {
		drop(b.bulk.jobs.at(i))
	}
}
