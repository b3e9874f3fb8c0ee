package bond

import (
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A binding opens an exposure on one rail, by a memory window or by a region of the private domain. While it
// has neither, it is being pinned.
type binding struct {
	exposure *exposure
	rail     *rail
	private  bool
	window   transport.Exposure
	region   *rc.Region
	unbind   func()
	sent     bool // in a Key frame, so the peer keeps its key until it is told to forget it
}

func (b *binding) init(e *exposure) {
	b.exposure, b.unbind = e, func() { b.rail.bond.exposed.unbind(b) }
}

func (b *binding) key() uint32 {
	if b.region != nil {
		return b.region.Key()
	}
	return b.window.Key()
}

// open takes the pin, which may be nil. It reports false if it needs one.
func (b *binding) open(p *pin) bool {
	defer p.used()
	e := b.exposure
	if b.private {
		b.region, _ = p.unwrap().(*rc.Region)
		return b.region != nil
	}
	b.window = b.rail.main.parts.Remote.Expose(e.view, e.use, p.unwrap())
	b.rail.due = true
	return b.window != nil
}

// close leaves a binding of a lost rail to dropAll, and one that is being pinned to pinLater.
func (b *binding) close() {
	r := b.rail
	switch {
	case r.state >= railLost:
		return
	case b.window != nil:
		r.main.parts.Remote.Invalidate(b.window, b.unbind)
		r.due = true
	case b.region != nil:
		var err error
		r.later(func() { err = b.region.Revoke() }, func() {
			if err != nil {
				r.bond.abort(transport.Definite, err)
			} else {
				b.unbind()
			}
		})
	default:
		return
	}
	if b.sent {
		r.control(wire.KindForgetKey, wire.Control{ID: b.exposure.route.Exposure})
	}
}

// bindings answers the peer's requests for keys on one rail.
type bindings struct{ rail *rail }

var (
	errPartlyPinned = errors.New("its memlock limit does not allow that")
	errClosed       = errors.New("it has closed that memory")
)

func (s *bindings) ask(id uint32) {
	r := s.rail
	switch e := r.bond.exposed.byID[id]; {
	case e == nil || e.closing:
		r.refuse(wire.KindKey, id, errClosed)
	case !slices.ContainsFunc(e.bindings, func(b *binding) bool { return b.rail == r }): // otherwise the key is on its way
		s.give(e)
	}
}

// give opens an exposure on the rail, and sends the peer its key.
func (s *bindings) give(e *exposure) {
	r := s.rail
	b := &binding{rail: r, sent: true, private: !r.link.CanBind(e.view)}
	b.init(e)
	e.bindings, e.shared = append(e.bindings, b), true
	if b.open(nil) {
		b.answer()
	} else {
		b.pinLater()
	}
}

// answer follows the bind on its queue pair, so the key works when it arrives.
func (b *binding) answer() {
	f := b.rail.control(wire.KindKey, wire.Control{ID: b.exposure.route.Exposure, Key: b.key()})
	if b.private {
		f.Control.Offset = 1
	}
}

func (b *binding) pinLater() {
	r, e := b.rail, b.exposure
	p, err := r.beginPin()
	if err != nil {
		return
	}
	private := b.private
	r.later(func() {
		if !private { // later uses of that memory then need no pin, unless the kernel refuses it
			r.main.parts.Memory.Register(e.view.Block)
			private = !r.link.CanBind(e.view)
		}
		err = p.fill(e.view, e.use, private)
	}, func() {
		switch {
		case err != nil:
			p = nil
		case r.state >= railLost || e.closing:
			err = errClosed
		case p.Len() < len(e.view.Data):
			err = errPartlyPinned
		default:
			b.private = private
			b.open(p)
			b.answer()
			return
		}
		p.Close()
		r.refuse(wire.KindKey, e.route.Exposure, err)
		b.unbind()
	})
}

// dropAll is called once the rail has been freed, and its windows and regions with it.
func (s *bindings) dropAll() {
	exposed := &s.rail.bond.exposed
	for _, e := range exposed.byID {
		if i := slices.IndexFunc(e.bindings, func(b *binding) bool { return b.rail == s.rail }); i >= 0 {
			exposed.unbind(e.bindings[i])
		}
	}
}
