package bond

import (
	"encoding/binary"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A replay puts frames on the carrier. If the bond can move, it numbers them, and keeps each until the peer's
// runtime has confirmed it: a NIC's acknowledgement is no proof, since a NIC can fail with a frame inside.
type replay struct {
	bond      *Bond
	kept      queue[*entry]
	bytes     int    // that those hold
	confirmed uint64 // the number of the first of them
	epoch     uint32 // counts the changes of carrier
	reported  uint32 // credit that a numbered frame is sure to have returned

	// Somebody waits for the frames before the number awaited, and a ping has asked for those before asked.
	awaited, asked uint64

	fin     *entry // while it is kept
	reached transport.Ticket
	watched queue[watch] // the frames with Confirm that the peer's NIC may not have yet

	// The carrier may hold the last pack back for more messages. The session then adds them to the carrier's
	// copy, and grown says that ours lacks them.
	pack       *transport.Frame
	packTicket transport.Ticket
	grown      bool
}

// A watch pairs a frame's ticket with the one that it has on the carrier.
type watch struct{ ours, carriers transport.Ticket }

// takeOver carries on from the tickets that a direct bond's link has given out.
func (p *replay) takeOver() {
	carrier := p.bond.rails.carrier
	carrier.sendPing()
	p.bond.ordered.last, p.reached = carrier.pingTicket, carrier.pingTicket-1<<30
	p.watched.push(watch{carrier.pingTicket, carrier.pingTicket})
	p.reported = carrier.main.parts.Link.Stats().Reported
}

func (p *replay) hasRoom() bool { return p.kept.len() < keptFrames && p.bytes < keptBytes }

// sendOwn sends a frame of the bond's own, which needs to outlast the carrier but no place among the session's.
func (p *replay) sendOwn(kind wire.Kind, control wire.Control, payload []byte) {
	e := newEntry()
	e.Kind, e.Control, e.Body, e.own = kind, control, append(e.Body, payload...), true
	p.send(e)
}

// send takes an entry.
func (p *replay) send(e *entry) {
	b := p.bond
	p.catchUp()
	p.transmit(e)
	if !e.own {
		p.reported, _ = b.handler.Stamp()
		if p.watched.len() == 0 {
			p.reached = e.Ticket
		}
	}
	if !b.config.Movable {
		e.release()
		return
	}
	e.held = e.holds()
	p.bytes += e.held
	if p.kept.push(e); p.kept.len() > maxKept {
		b.violation("it does not confirm our frames")
	}
	if e.Kind == wire.KindFin {
		p.fin = e
	}
	if e.awaited() || p.bytes >= keptBytes/2 {
		p.awaited = p.confirmed + uint64(p.kept.len())
		p.ask()
	}
	b.watchdog.arm()
}

// ask keeps one ping at a time on its way, until what is awaited has been confirmed.
func (p *replay) ask() {
	if p.asked <= p.confirmed && p.awaited > p.confirmed {
		p.asked = p.confirmed + uint64(p.kept.len())
		p.bond.rails.carrier.sendPing()
	}
}

// awaited reports whether somebody may be waiting for the frame's confirmation, or for its memory.
func (e *entry) awaited() bool {
	for i := range e.Views {
		if e.Views[i].Block.Chunk().UserManaged() {
			return true
		}
	}
	return e.Confirm
}

// holds is how much memory the frame keeps from being reused. A piece keeps all of its message.
func (e *entry) holds() int {
	if e.Kind == wire.KindPiece && len(e.Views) == 1 && !e.awaited() {
		return len(e.Views[0].Block.Bytes())
	}
	return len(e.Body) + mem.TotalLen(e.Views)
}

// hasReached takes no NIC's word for a Fin, after which the frames before it could not be sent again.
func (p *replay) hasReached(t transport.Ticket) bool {
	return int32(p.reached-t) >= 0 && (p.fin == nil || p.fin.Ticket != t)
}

func (p *replay) transmit(e *entry) {
	carrier := p.bond.rails.carrier
	f := carrier.main.parts.Link.Next(e.Kind, e.size)
	f.Flags, f.Confirm, f.Fence, f.Control, f.HeaderLen = e.Flags, e.Confirm, e.Fence, e.Control, e.HeaderLen
	f.Views, f.Body = append(f.Views, e.Views...), append(f.Body, e.Body...)
	for i := range e.Views {
		e.Views[i].Block.Ref(1)
	}
	if e.Confirm {
		p.watched.push(watch{e.Ticket, f.Ticket})
	}
	if p.pack = nil; e.Kind == wire.KindPack {
		p.pack, p.packTicket = f, f.Ticket
	}
	carrier.unsettled = true
}

// openPack returns the last pack, if the carrier still holds it.
func (p *replay) openPack() *transport.Frame {
	f := p.bond.rails.carrier.main.parts.Link.Last()
	if f == nil || f != p.pack || f.Ticket != p.packTicket {
		return nil
	}
	p.grown = p.bond.config.Movable
	return f
}

// catchUp copies what has been added to the last pack. It is called before the carrier can let go of that.
func (p *replay) catchUp() {
	if p.grown {
		e := p.kept.at(p.kept.len() - 1)
		added := p.pack.Body[len(e.Body):]
		e.Body, p.grown = append(e.Body, added...), false
		e.held += len(added)
		p.bytes += len(added)
	}
}

// progress is called when the carrier has completions.
func (p *replay) progress(carrier transport.Link) {
	for p.watched.len() > 0 && carrier.Reached(p.watched.at(0).carriers) {
		p.reach(p.watched.pop().ours)
	}
}

func (p *replay) reach(t transport.Ticket) {
	if int32(t-p.reached) > 0 {
		p.reached = t
	}
}

// confirm handles an Ack. One on a lost rail may come after a later one.
func (p *replay) confirm(count uint64) {
	p.catchUp()
	if count > p.confirmed+uint64(p.kept.len()) {
		p.bond.violation("it confirmed frames that were not sent")
		return
	}
	for ; p.confirmed < count; p.confirmed++ {
		e := p.kept.pop()
		if !e.own {
			p.reach(e.Ticket)
		}
		if p.bytes -= e.held; e == p.fin {
			p.fin = nil
		}
		e.release()
	}
	if p.kept.len() == 0 {
		p.pack = nil
	}
	p.ask()
}

// resume sends all that is unconfirmed on the new carrier. The peer drops what it has had.
func (p *replay) resume() {
	b, carrier := p.bond, p.bond.rails.carrier
	p.epoch++
	f := carrier.control(wire.KindResume, wire.Control{ID: p.epoch, Offset: p.confirmed})
	// The frames that follow may hold keys that were never bound, so the peer must stop using those rails first.
	for _, r := range b.rails.all {
		if r.state >= railLost {
			f.Body = binary.LittleEndian.AppendUint32(f.Body, r.id)
		}
	}
	p.watched, p.pack = queue[watch]{}, nil
	for i := range p.kept.len() {
		p.transmit(p.kept.at(i))
	}
	carrier.sendAck(0)
	carrier.sendPing()
}

func (p *replay) dropAll() {
	for p.kept.len() > 0 {
		if e := p.kept.pop(); e != p.fin {
			e.release()
		}
	}
	p.bytes, p.pack, p.grown = 0, nil, false
}

func (p *replay) shrink() {
	p.kept.shrink()
	p.watched.shrink()
}
