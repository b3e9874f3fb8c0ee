package bond

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// privateAccess is a rail's way into the peer's private domain, and the peer's into ours. Each is made when it
// is first needed. Neither is probed, since the rail's main link has proved the path.
type privateAccess struct {
	rail *rail

	out      lane
	outLink  *rc.Link
	stopped  chan struct{} // closed when that link's queue pair has stopped
	opening  bool
	answered bool
	ready    bool
	refusal  error // of the way out, for good

	asked  bool // for the way in
	mu     sync.Mutex
	domain *rc.PrivateDomain
}

// lane returns the way out, or else nil and starts to make it.
func (a *privateAccess) lane() *lane {
	r := a.rail
	switch {
	case a.ready:
		return &a.out
	case a.refusal != nil:
		r.later(func() {}, func() { a.fail(a.refusal) })
	case !a.opening:
		a.opening = true
		var err error
		r.later(func() { err = a.makeLink() }, func() {
			if err != nil {
				a.fail(err)
				return
			}
			f := r.control(wire.KindPrivateOpen, wire.Control{})
			f.Body = (&wire.RailEnd{Attach: *a.outLink.Attach(), Address: r.local}).Append(f.Body)
		})
	}
	return nil
}

func (a *privateAccess) makeLink() error {
	r := a.rail
	link, err := r.link.Sibling()
	if err != nil {
		return err
	}
	return r.start(&a.out, link, func() {
		a.outLink, a.stopped = link, make(chan struct{})
		a.out.init(r, link)
	})
}

func (a *privateAccess) fail(cause error) {
	a.refusal = cause
	a.rail.courier.refuse(cause, func(j *job) bool {
		key, _ := a.rail.courier.key(j)
		return key.private
	})
}

func (a *privateAccess) receive(f *wire.Frame) error {
	r, opens := a.rail, f.Kind == wire.KindPrivateOpen
	if opens && a.asked || !opens && (a.outLink == nil || a.answered) {
		return outOfTurn(f)
	}
	if a.asked, a.answered = a.asked || opens, a.answered || !opens; !opens && f.Flags&wire.FlagRefused != 0 {
		a.fail(peersRefusal(f))
		return nil
	}
	theirs, err := wire.ParseRailEnd(f.Payload)
	if err != nil {
		return err
	}
	if opens {
		a.accept(&theirs.Attach)
		return nil
	}
	var failure error
	r.later(func() { failure = a.outLink.Connect(&theirs.Attach) }, func() {
		if a.ready = failure == nil; !a.ready {
			a.fail(failure)
		}
	})
	return nil
}

func (a *privateAccess) accept(theirs *wire.Attach) {
	r := a.rail
	p, err := r.beginPin() // it keeps the device open
	if err != nil {
		return
	}
	var ours *wire.Attach
	r.later(func() {
		defer p.used()
		var domain *rc.PrivateDomain
		if domain, err = a.openDomain(); err == nil {
			ours, err = domain.Connect(theirs)
		}
	}, func() {
		if err != nil {
			r.refuse(wire.KindPrivateAccept, 0, err)
			return
		}
		f := r.control(wire.KindPrivateAccept, wire.Control{})
		f.Body = (&wire.RailEnd{Attach: *ours, Address: r.local}).Append(f.Body)
	})
}

// openDomain is called under no lock, by the holder of a pin.
func (a *privateAccess) openDomain() (_ *rc.PrivateDomain, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.domain == nil {
		a.domain, err = a.rail.link.NewPrivateDomain()
	}
	return a.domain, err
}

func (r *rail) openRegion(view mem.View, use transport.Use) (transport.Pin, error) {
	domain, err := r.private.openDomain()
	if err != nil {
		return nil, err
	}
	region, err := domain.Open(view, use)
	if err != nil {
		return nil, err
	}
	return region, nil
}

// close is called once no pin is left. It reports whether the peer is shut out.
func (a *privateAccess) close() (fenced bool) { return a.domain == nil || a.domain.Close() }
