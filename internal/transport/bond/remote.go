package bond

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// remote is the bond as a transport.Remote.
type remote Bond

func (a *remote) Abilities() transport.Abilities { return (*Bond)(a).abilities() }

// abilities are the first rail's, which the opener makes sure that the others have too.
func (b *Bond) abilities() transport.Abilities {
	can := b.firstRemote.Abilities()
	return transport.Abilities{Reads: can.Reads, Atomics: can.Atomics, ReadOnly: true, AnySize: true}
}

func (a *remote) Slicing() transport.Slicing {
	slicing := a.rails.carrier.main.parts.Remote.Slicing()
	if a.config.Movable {
		// Slices are reported in order, so up to half of them have ended and wait for a slower one.
		slicing.InFlight *= 2 * spareSlices * len(a.rails.all)
	}
	return slicing
}

func (a *remote) CanOffer(view mem.View) bool {
	if r := a.rails.carrier; r.link.CanBind(view) {
		return r.main.parts.Remote.CanOffer(view)
	}
	return len(view.Data) >= minPrivateOffer && a.exposed.privateOffers < maxPrivateOffers
}

// Pin prepares the carrier. Other rails pin what they need by themselves.
func (a *remote) Pin(view mem.View, use transport.Use) (transport.Pin, error) {
	for {
		a.mu.Lock()
		r := a.rails.carrier
		p, err := r.beginPin()
		a.mu.Unlock()
		if err != nil {
			return nil, err
		}
		private := func() bool { return use.Rights != 0 && !r.link.CanBind(view) }
		wasPrivate := private()
		if err = p.fill(view, use, wasPrivate); err == nil {
			return p, nil
		}
		a.mu.Lock()
		moved := r != a.rails.carrier
		a.mu.Unlock()
		if !moved && private() == wasPrivate { // the failure may have shown that no window can cover the memory
			return nil, err
		}
	}
}

func (a *remote) Expose(view mem.View, use transport.Use, prepared transport.Pin) transport.Exposure {
	p, _ := prepared.(*pin)
	r := a.rails.carrier
	private := p != nil && p.private || p == nil && !r.link.CanBind(view)
	if !a.config.Movable && !private {
		defer p.used()
		return r.main.parts.Remote.Expose(view, use, p.unwrap())
	}
	if e := a.exposed.open(view, use, private, p); e != nil {
		return e
	}
	return nil
}

func (a *remote) Invalidate(exposed transport.Exposure, done func()) {
	if e, ours := exposed.(*exposure); ours {
		a.exposed.close(e, done)
	} else {
		a.rails.carrier.main.parts.Remote.Invalidate(exposed, done)
	}
}

func (a *remote) Post(op transport.Operation, prepared transport.Pin) bool {
	p, _ := prepared.(*pin)
	routed := op.Route.Exposure != 0
	if a.direct != nil && !routed {
		posted := a.firstRemote.Post(op, p.unwrap())
		p.used()
		return posted
	}
	r := a.rails.carrier
	if p == nil && !r.link.Registered(op.Local) {
		return false
	}
	if p != nil && p.rail.state >= railLost { // too late for dropPins
		p.Close()
		p = nil
	}
	if a.config.Movable && !routed {
		(*Bond)(a).violation("it opened memory without a route")
	}
	if a.direct != nil {
		a.replay.takeOver()
		a.direct = nil
	}
	j := newJob(&op, p)
	if op.Bulk() {
		a.bulk.add(j)
	} else {
		a.ordered.addJob(j)
	}
	return true
}

func (a *remote) Abandon(err error) {
	if !a.config.Movable {
		a.rails.carrier.main.parts.Remote.Abandon(err)
	}
	a.ordered.abandonFutures(err)
}
