package proto

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A fetch is how far the bytes of an inbound message have got.
type fetch struct {
	supplied int  // bytes that the sender has offered or sent
	pulled   bool // it owes an offer or pieces, from there
	offers   [maxOffers]offer
	open     int // offers, oldest first
	reads    int // in flight
	pin      pinState
	// failed says that a read has, so that the message must start again in pieces, and piecesOnly that it has.
	failed, piecesOnly bool
}

// pinState is that of the memory which a message is read into.
type pinState uint8

const (
	pinIdle    pinState = iota
	pinning             // the Pinner has it
	pinLater            // the Pinner failed, and may not once a read in flight has freed its own pin
	unpinnable          // the sender has to send pieces
)

// An offer is what is left to read of an extent.
type offer struct {
	offset, end int
	addr        uint64
	key         uint32
	route       wire.Route
	reads       int // in flight
}

func (f *fetch) addOffer(c *wire.Frame) {
	f.offers[f.open] = offer{offset: f.supplied, end: f.supplied + int(c.Length), addr: c.Addr, key: c.Key, route: wire.ParseRoute(c.Payload)}
	f.supplied += int(c.Length)
	f.open++
	f.pulled = false
}

// unread returns the first offer that has bytes which no read covers, or nil.
func (f *fetch) unread() *offer {
	for i := range f.open {
		if o := &f.offers[i]; o.offset < o.end {
			return o
		}
	}
	return nil
}

// endRead counts a read out. Reads end in order, so it was of the oldest offer.
func (f *fetch) endRead() {
	f.reads--
	if f.pin == pinLater {
		f.pin = pinIdle
	}
	oldest := &f.offers[0]
	if oldest.reads--; oldest.reads == 0 && oldest.offset == oldest.end {
		copy(f.offers[:], f.offers[1:])
		f.open--
	}
}

// advance does whatever a message is ready for: it reads what is offered, and then pulls or finishes.
func (s *Inbounds) advance(in *inbound) {
	if in.state != moving {
		return
	}
	f := &in.fetch
	for f.pin == pinIdle && !f.failed && f.unread() != nil {
		size, reads := s.peer.readLimits(f.unread().route.Spread || in.unordered)
		if f.reads >= reads {
			break
		}
		if view := in.nextView(size); !s.read(in, view, nil) {
			s.pinForRead(in, view)
			break
		}
	}
	switch {
	case f.pulled, f.failed && (f.reads > 0 || f.pin == pinning):
	case f.failed:
		*f = fetch{piecesOnly: true}
		s.pull(in, 0)
	case f.pin == unpinnable:
		f.supplied, f.open, f.pin = f.offers[0].offset, 0, pinIdle
		s.pull(in, wire.FlagCopy)
	case f.supplied == in.size:
		if f.open == 0 {
			s.finish(in)
		}
	case f.open == 0:
		s.pull(in, 0)
	case f.open < maxOffers && s.peer.PullAhead:
		s.pull(in, wire.FlagAhead)
	}
}

func (s *Inbounds) pull(in *inbound, flags wire.Flags) {
	if in.fetch.pulled = true; in.fetch.piecesOnly {
		flags = wire.FlagCopy
	}
	transport.SendControl(s.peer.Link, wire.KindPull, flags, wire.Control{ID: in.id, Offset: uint64(in.fetch.supplied)})
}

// nextView is where the next read lands.
func (in *inbound) nextView(size int) mem.View {
	o := in.fetch.unread()
	return mem.View{Block: in.block, Data: in.data[o.offset:min(o.end, o.offset+size)]}
}

// read posts the next read, unless that needs a pin.
func (s *Inbounds) read(in *inbound, view mem.View, pin transport.Pin) bool {
	o := in.fetch.unread()
	view.Block.Ref(1)
	if !s.peer.Remote.Post(transport.Operation{Op: driver.OpRead, Local: view, Addr: o.addr, Key: o.key, Route: o.route, Message: in.id}, pin) {
		view.Block.Unref()
		return false
	}
	o.offset += len(view.Data)
	o.addr += uint64(len(view.Data))
	o.reads++
	in.fetch.reads++
	return true
}

func (s *Inbounds) pinForRead(in *inbound, view mem.View) {
	if in.fetch.reads >= maxPinnedReads {
		return
	}
	in.fetch.pin = pinning
	id, alone := in.id, in.fetch.reads == 0
	s.peer.Pinner.PinLater(view, fetchUse, func(pin transport.Pin, err error) (used bool) {
		in := s.byID[id]
		if in == nil || in.state != moving {
			return false
		}
		in.fetch.pin = pinIdle
		switch {
		case err == nil:
			used = s.read(in, mem.View{Block: view.Block, Data: view.Data[:pin.Len()]}, pin)
		case alone:
			in.fetch.pin = unpinnable
		case in.fetch.reads > 0:
			in.fetch.pin = pinLater
		}
		s.advance(in)
		return used
	})
}

// Fetched is called when a read for a message has ended, and the link goes on.
func (s *Inbounds) Fetched(id uint32, succeeded bool) {
	in := s.byID[id]
	if in == nil {
		return
	}
	in.fetch.endRead()
	in.fetch.failed = in.fetch.failed || !succeeded
	if in.state == withdrawn {
		s.withdraw(in)
	} else {
		s.advance(in)
	}
}
