package packet

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// depth is how many packets may wait to leave, or for an answer, before senders have to wait.
	depth = 128
	// maxQueued bounds the answers that we owe a peer which takes none.
	maxQueued = 1 << 16
)

// An Outbox holds a link's packets until they have left and, if they ask for one, have their answer.
// With a Push from its medium, it implements transport.Link. The send lock guards it.
type Outbox struct {
	link *Link
	// FinsReachAtOnce says that what has left is in the peer's memory, so that a close needs no answer.
	FinsReachAtOnce bool

	waiting, awaiting packetList
	coalescer         coalescer
	spare             *Packet
	last, reached     transport.Ticket
	stats             transport.Stats
	payloadSent       uint64
	abandonErr        error // for operations, once the link has ended
}

// Next implements transport.Link.
func (o *Outbox) Next(kind wire.Kind, size int) *transport.Frame {
	if kind == wire.KindData {
		o.coalescer.bytes += size
	}
	return &o.enqueue(kind).Frame
}

func (o *Outbox) enqueue(kind wire.Kind) *Packet {
	p := o.spare
	if p == nil {
		p = new(Packet)
	}
	o.spare = p.next
	o.last++
	p.Kind, p.Ticket = kind, o.last
	if o.waiting.push(p); o.waiting.len > maxQueued {
		o.Abort(transport.Definite, wire.Violation("it asks for answers and does not take them"))
	}
	return p
}

// Last implements transport.Link.
func (o *Outbox) Last() *transport.Frame {
	if p := o.waiting.last; p != nil && !p.sealed && !o.link.Stopping() {
		return &p.Frame
	}
	return nil
}

// Room implements transport.Link.
func (o *Outbox) Room() bool { return o.waiting.len+o.awaiting.len < depth && !o.link.Stopping() }

// Reached implements transport.Link.
func (o *Outbox) Reached(t transport.Ticket) bool { return int32(o.reached-t) >= 0 }

// Stats implements transport.Link.
func (o *Outbox) Stats() transport.Stats {
	stats := o.stats
	stats.InFlight, stats.Unsent = o.awaiting.len, o.waiting.len
	stats.Trickled = o.link.trickled.Load()
	return stats
}

// Delivered counts the bytes of our own payloads that have left.
func (o *Outbox) Delivered() uint64 { return o.payloadSent }

// Shrink implements transport.Link.
func (o *Outbox) Shrink() { o.spare, o.link.remote.spare = nil, nil }

// Abort implements transport.Link.
func (o *Outbox) Abort(sign transport.Certainty, cause error) { o.link.Abort(sign, cause) }

// CountDoorbell is called for each write to the medium, of one packet or more.
func (o *Outbox) CountDoorbell() { o.stats.Doorbells++ }

// CountLoan is called for a payload that leaves without its bytes being sent.
func (o *Outbox) CountLoan(n int) { o.payloadSent += uint64(n) }

// Pending reports whether a packet waits to leave, and may. A medium's Push calls it first.
func (o *Outbox) Pending() bool {
	if o.waiting.first == nil {
		return false
	}
	if o.link.Stopping() {
		if o.abandonErr != nil {
			o.abandon(o.abandonErr)
		}
		return false
	}
	// An invalidation waits only for the answers before it, which may read its memory.
	for p := o.waiting.first; p != nil && p.Kind == kindInvalidate; p = o.waiting.first {
		e := p.exposure
		o.recycle(o.waiting.pop())
		o.link.remote.close(e)
	}
	return o.waiting.first != nil
}

// OnlyCloseLeft reports whether the packets that wait have no payload, and end with a Fin or a FinAck.
func (o *Outbox) OnlyCloseLeft() bool {
	if kind := o.waiting.last.Kind; kind != wire.KindFin && kind != wire.KindFinAck {
		return false
	}
	for p := o.waiting.first; p != nil; p = p.next {
		if len(p.Views)+len(p.Body) > 0 {
			return false
		}
	}
	return true
}

// First seals and returns the packet that leaves next, after Pending has said that there is one.
func (o *Outbox) First() *Packet { return o.seal(o.waiting.first) }

// After seals and returns the packet behind p, if that can leave with it.
func (o *Outbox) After(p *Packet) *Packet {
	if p.next == nil || p.next.Kind == kindInvalidate {
		return nil
	}
	return o.seal(p.next)
}

func (o *Outbox) seal(p *Packet) *Packet {
	if p.sealed {
		return p
	}
	p.sealed = true
	if !p.Lend {
		p.size = mem.TotalLen(p.Views) + len(p.Body) - p.HeaderLen
	}
	if isFrame(p.Kind) {
		if window := o.stamp(p); p.Kind == wire.KindCredit {
			p.Control = wire.Control{Length: uint64(window)}
		}
	}
	return p
}

// stamp gives a frame the credit to return. Credit that has moved shows that our reader got messages.
func (o *Outbox) stamp(p *Packet) (window int) {
	if p.consumed, window = o.link.handler.Stamp(); p.consumed != o.stats.Reported {
		o.stats.Reported = p.consumed
		o.coalescer.endBurst()
	}
	return window
}

// LonePack is the short path. If all that waits is one pack, and it may leave, LonePack returns its length
// as a packet. The medium may then call TakePack in place of First and Advance. Otherwise it returns 0.
func (o *Outbox) LonePack() int {
	if p := o.waiting.first; o.waiting.len == 1 && p.Kind == wire.KindPack && !p.sealed && !p.Confirm && p.HeaderLen+len(p.Views) == 0 && !o.link.Stopping() {
		return fixedSize + len(p.Body)
	}
	return 0
}

// TakePack moves the lone pack into the bytes that LonePack asked for.
func (o *Outbox) TakePack(into []byte) {
	p := o.waiting.first
	o.stamp(p)
	p.size = copy(into[fixedSize:], p.Body)
	p.putFixed((*[fixedSize]byte)(into))
	o.payloadSent += uint64(p.size)
	o.waiting = packetList{}
	o.forget(p)
}

// Advance notes that n more bytes of the first packet have left.
func (o *Outbox) Advance(n int) {
	p := o.waiting.first
	if p.sent += n; p.size > 0 && p.Kind != kindAnswer { // a peer can ask for answers without end
		o.payloadSent += uint64(n)
	}
	if p.Unsent() > 0 {
		return
	}
	o.waiting.pop()
	p.releaseViews()
	if !p.Confirm && !p.isOperation() {
		o.forget(p)
		return
	}
	o.awaiting.push(p)
	if o.FinsReachAtOnce && (p.Kind == wire.KindFin || p.Kind == wire.KindFinAck) {
		o.reached = p.Ticket
		o.link.handler.Progress()
	}
}

// forget ends a packet that has left and gets no answer. It keeps reached within sight of the tickets,
// which wrap, while none is outstanding.
func (o *Outbox) forget(p *Packet) {
	if o.awaiting.first == nil {
		o.reached = p.Ticket
	}
	o.recycle(p)
}

// answered retires the oldest packet that awaits an answer.
func (o *Outbox) answered(value uint64, err error) {
	p := o.awaiting.pop()
	if err == nil && !o.Reached(p.Ticket) {
		o.reached = p.Ticket
	}
	if err == nil && p.Kind == kindRead {
		o.stats.BytesRead += p.Control.Length
	}
	p.operation.Value = value
	o.finish(p, err)
}

// finish gives an operation's memory back first, so that whoever learns of the outcome finds it free.
func (o *Outbox) finish(p *Packet, err error) {
	p.releaseViews()
	if op := &p.operation; op.Local.Block != nil {
		op.Local.Block.Unref()
		o.link.handler.Completed(op, err)
	}
	if p.isOperation() {
		p.operation, p.local = transport.Operation{}, mem.View{}
	}
	o.recycle(p)
}

func (o *Outbox) recycle(p *Packet) {
	p.Flags, p.Confirm, p.Fence, p.Lend, p.Control, p.Body, p.HeaderLen = 0, false, false, false, wire.Control{}, p.Body[:0], 0
	p.sealed, p.consumed, p.size, p.sent, p.exposure = false, 0, 0, 0, nil
	p.next, o.spare = o.spare, p
}

// abandon fails the packets that are left when the link has ended.
func (o *Outbox) abandon(cause error) {
	o.abandonErr = cause
	for _, list := range [...]*packetList{&o.awaiting, &o.waiting} {
		for list.first != nil {
			o.finish(list.pop(), cause)
		}
	}
	o.spare = nil
}
