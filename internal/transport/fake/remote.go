package fake

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Remote implements transport.Remote, for reads only. It is as harsh as the seam allows: an invalidation
// takes effect at once, and a read fetches its bytes only when it ends, so that frames overtake it.
// Its methods need the send lock, but for Pin.
type Remote struct {
	// These stand for the device's choices. Each is nil for one that needs no pin and refuses nothing.
	NeedsPin     func() bool
	RefusesOffer func() bool
	PinLength    func(wanted int) (int, error)

	exposed   map[exposure]mem.View
	lastKey   exposure
	reads     []transport.Operation
	bytesRead uint64
}

type exposure uint32

func (e exposure) Key() uint32       { return uint32(e) }
func (e exposure) Route() wire.Route { return wire.Route{} }

// A Pin implements transport.Pin.
type Pin struct {
	// Spent says that it has been used or closed. A second use panics.
	Spent bool
	n     int
}

// Len implements transport.Pin.
func (p *Pin) Len() int { return p.n }

// Close implements transport.Pin.
func (p *Pin) Close() {
	if p.Spent {
		panic("a pin was used twice")
	}
	p.Spent = true
}

// Abilities implements transport.Remote.
func (r *Remote) Abilities() transport.Abilities { return transport.Abilities{Reads: true} }

// Slicing implements transport.Remote.
func (r *Remote) Slicing() transport.Slicing { return transport.SlicingFor(16) }

// CanOffer implements transport.Remote.
func (r *Remote) CanOffer(mem.View) bool { return r.RefusesOffer == nil || !r.RefusesOffer() }

// Pin returns a *Pin.
func (r *Remote) Pin(view mem.View, use transport.Use) (_ transport.Pin, err error) {
	n := len(view.Data)
	if r.PinLength != nil && use.Partial {
		if n, err = r.PinLength(n); err != nil {
			return nil, err
		}
	}
	return &Pin{n: n}, nil
}

// reaches spends the pin, if there is one.
func (r *Remote) reaches(view mem.View, pin transport.Pin) bool {
	if pin == nil {
		return r.NeedsPin == nil || !r.NeedsPin()
	}
	if len(view.Data) > pin.Len() {
		panic("a view is longer than its pin")
	}
	pin.Close()
	return true
}

// Expose implements transport.Remote.
func (r *Remote) Expose(view mem.View, _ transport.Use, pin transport.Pin) transport.Exposure {
	if !r.reaches(view, pin) {
		return nil
	}
	if r.exposed == nil {
		r.exposed = map[exposure]mem.View{}
	}
	view.Block.Ref(1)
	r.lastKey++
	r.exposed[r.lastKey] = view
	return r.lastKey
}

// Invalidate panics unless e is open.
func (r *Remote) Invalidate(e transport.Exposure, done func()) {
	key := exposure(e.Key())
	view, open := r.exposed[key]
	if !open {
		panic("an exposure was invalidated twice")
	}
	delete(r.exposed, key)
	view.Block.Unref()
	if done != nil {
		done()
	}
}

// Post takes every operation for a read.
func (r *Remote) Post(op transport.Operation, pin transport.Pin) bool {
	if !r.reaches(op.Local, pin) {
		return false
	}
	r.reads = append(r.reads, op)
	return true
}

// Abandon implements transport.Remote.
func (r *Remote) Abandon(error) {}

// Exposed counts the exposures that are open.
func (r *Remote) Exposed() int { return len(r.exposed) }

// Reads counts the reads in flight.
func (r *Remote) Reads() int { return len(r.reads) }

// FinishRead ends the oldest read. It fails unless peer has those bytes open under that key.
func (r *Remote) FinishRead(peer *Remote) (transport.Operation, error) {
	op := r.reads[0]
	r.reads = r.reads[1:]
	defer op.Local.Block.Unref()
	view, open := peer.exposed[exposure(op.Key)]
	if !open {
		return op, fmt.Errorf("read with key %d, which is closed", op.Key)
	}
	offset := op.Addr - mem.Addr(view.Data)
	if size := uint64(len(view.Data)); offset > size || uint64(len(op.Local.Data)) > size-offset {
		return op, fmt.Errorf("read of %d bytes at offset %d of %d", len(op.Local.Data), offset, size)
	}
	r.bytesRead += uint64(copy(op.Local.Data, view.Data[offset:]))
	return op, nil
}

// Close releases what is exposed or being read into, as a link's teardown does.
func (r *Remote) Close() {
	for _, view := range r.exposed {
		view.Block.Unref()
	}
	for _, op := range r.reads {
		op.Local.Block.Unref()
	}
	r.exposed, r.reads = nil, nil
}
