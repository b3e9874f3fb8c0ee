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
	closing  bool
	closed   func() // may be nil
}

func (e *exposure) Key() uint32       { return e.key }
func (e *exposure) Route() wire.Route { return e.route }

// exposures holds those that have not been closed on every rail.
type exposures struct {
	bond          *Bond
	byID          map[uint32]*exposure
	lastID        uint32
	privateOffers int
}

// open binds view on the carrier at once, so that the peer need not ask for that key. It returns nil if that
// needs a pin.
func (s *exposures) open(view mem.View, use transport.Use, private bool, p *pin) *exposure {
	r := s.bond.rails.carrier
	e := &exposure{view: view, use: use, route: wire.Route{Private: private}}
	if r.state >= railLost || p != nil && p.rail != r {
		p.Close()
	} else if b := (&binding{exposure: e, rail: r, private: private}); b.open(p) {
		e.route.Rail, e.key, e.bindings = r.id, b.key(), append(e.bindings, b)
	} else {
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
	// The peer is about to read all of a message, and the carrier takes only so much of it at once.
	if use.Partial && len(view.Data) > r.slicing.Bytes*r.slicing.InFlight {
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
	if len(e.bindings) == 0 {
		s.finish(e)
	}
	for _, b := range slices.Clone(e.bindings) {
		b.close()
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
}

func (s *exposures) dropAll() {
	for _, e := range s.byID {
		s.finish(e)
	}
}
