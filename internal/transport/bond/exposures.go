package bond

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An exposure is memory that the peer may reach on any rail. It implements transport.Exposure.
type exposure struct {
	route    wire.Route
	key      uint32   // on the rail that the route names
	view     mem.View // with a reference of its own
	use      transport.Use
	bindings []*binding
	shared   bool // it has had bindings besides its first
	closing  bool
	closed   func() // may be nil

	first binding // on the carrier
	next  *exposure
}

func (e *exposure) Key() uint32       { return e.key }
func (e *exposure) Route() wire.Route { return e.route }

// exposures holds those that have not been closed on every rail.
type exposures struct {
	bond          *Bond
	byID          map[uint32]*exposure
	lastID        uint32
	privateOffers int
	spare         *exposure
}

// open binds view on the carrier at once, so that the peer need not ask for that key. It returns nil if that
// needs a pin.
func (s *exposures) open(view mem.View, use transport.Use, private bool, p *pin) *exposure {
	r := s.bond.rails.carrier
	e := s.newExposure()
	spread := !use.Partial || len(view.Data) > max(r.slicing.Bytes, int(r.gbps/8*float64(spreadFrom)))
	e.view, e.use, e.route = view, use, wire.Route{Private: private, Spread: spread && s.bond.config.Movable}
	e.first.rail, e.first.private = r, private
	if r.state >= railLost || p != nil && p.rail != r {
		p.Close()
	} else if b := &e.first; b.open(p) {
		e.route.Rail, e.key, e.bindings = r.id, b.key(), append(e.bindings, b)
	} else {
		s.recycle(e)
		return nil
	}
	for e.route.Exposure == 0 || s.byID[e.route.Exposure] != nil {
		s.lastID++
		e.route.Exposure = s.lastID
	}
	if s.byID == nil {
		s.byID = map[uint32]*exposure{}
	}
	s.byID[e.route.Exposure] = e
	view.Block.Ref(1)
	if private && use.Partial {
		s.privateOffers++
	}
	if use.Partial && e.route.Spread { // the peer is about to read it all
		for _, other := range s.bond.rails.all {
			if other != r && other.state == railUp && other.gbps*slowRatio >= r.gbps {
				other.bindings.give(e)
			}
		}
	}
	return e
}

func (s *exposures) close(e *exposure, closed func()) {
	e.closing, e.closed = true, closed
	for _, b := range e.bindings { // none of them ends at once
		b.close()
	}
	if len(e.bindings) == 0 {
		s.finish(e)
	}
}

// unbind is called once the peer cannot use a binding any more.
func (s *exposures) unbind(b *binding) {
	e := b.exposure
	if i := slices.Index(e.bindings, b); i >= 0 {
		if e.bindings = slices.Delete(e.bindings, i, i+1); e.closing && len(e.bindings) == 0 {
			s.finish(e)
		}
	}
}

func (s *exposures) finish(e *exposure) {
	if s.byID[e.route.Exposure] != e {
		return
	}
	delete(s.byID, e.route.Exposure)
	if e.route.Private && e.use.Partial {
		s.privateOffers--
	}
	e.view.Block.Unref()
	if e.closed != nil && !s.bond.stopping.Load() {
		e.closed()
	}
	// Only a window's invalidation is sure to be the last that refers to its exposure.
	if e.first.window != nil && !e.shared && e.first.rail.state == railUp {
		s.recycle(e)
	}
}

func (s *exposures) newExposure() *exposure {
	e := s.spare
	if e == nil {
		e = new(exposure)
		e.first.init(e)
	}
	s.spare = e.next
	return e
}

func (s *exposures) recycle(e *exposure) {
	*e = exposure{bindings: e.bindings[:0], first: binding{exposure: e, unbind: e.first.unbind}, next: s.spare}
	s.spare = e
}

func (s *exposures) shrink() { s.spare = nil }

func (s *exposures) dropAll() {
	for _, e := range s.byID {
		s.finish(e)
	}
}
