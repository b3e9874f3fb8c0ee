package proto

import (
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// ErrPeerOutOfMemory is the error of a lazy message that its receiver has refused.
var ErrPeerOutOfMemory = errors.New("the peer has no memory for the message")

// Outbounds holds the large messages that a connection is sending. Its methods need the send lock.
type Outbounds struct {
	peer   *Peer
	byID   map[uint32]*outbound
	lastID uint32
	held   int // bytes of the messages whose Send has returned

	ending endingOffers
}

// An outbound holds its parts until the peer's Done.
type outbound struct {
	id      uint32
	parts   parts
	lazy    bool
	lent    bool     // it is lazy, and its one part is lendable
	header  []byte   // if it is lent
	verdict *Verdict // of a lazy message, until it is settled
	offers  [maxOffers]transport.Exposure
	pinning bool // the answer to a Pull waits for the Pinner
}

// A Verdict is what the Send of a lazy message waits for.
type Verdict struct {
	Signal  Signal
	Settled bool
	Err     error // unless the message was committed
	id      uint32
}

var spareOutbounds = sync.Pool{New: func() any { return new(outbound) }}

// Init is called before any other method.
func (o *Outbounds) Init(peer *Peer) { o.peer = peer }

// Holds reports whether window bytes wait for the peer's Done. Credit alone does not bound them,
// since a peer could return it and never say Done.
func (o *Outbounds) Holds(window int) bool { return o.held >= window }

// Len counts the messages that the peer has not let go of.
func (o *Outbounds) Len() int { return len(o.byID) }

// LastID is that of the latest message.
func (o *Outbounds) LastID() uint32 { return o.lastID }

// SendingUpTo reports whether an eager message with at most this id is still being read.
func (o *Outbounds) SendingUpTo(last uint32) bool {
	for id, out := range o.byID {
		if !out.lazy && int32(last-id) >= 0 {
			return true
		}
	}
	return false
}

// Announce starts a message, and takes the references of its views. It is lazy if it has a verdict,
// which the caller keeps until that is settled. Such a message may have wire.FlagLent.
func (o *Outbounds) Announce(header []byte, views []mem.View, size int, flags wire.Flags, verdict *Verdict) {
	if o.byID == nil {
		o.byID = map[uint32]*outbound{}
		o.ending.init()
	}
	o.lastID++
	out, _ := spareOutbounds.Get().(*outbound)
	out.id, out.lazy, out.verdict = o.lastID, verdict != nil, verdict
	out.parts.views, out.parts.size = append(out.parts.views, views...), size
	o.byID[out.id] = out

	f := transport.SendControl(o.peer.Link, wire.KindAnnounce, flags, wire.Control{ID: out.id, Length: uint64(size)})
	if out.lent = flags&wire.FlagLent != 0; out.lent {
		out.header = append(out.header, header...)
	} else {
		f.Body, f.HeaderLen = append(f.Body, header...), len(header)
	}
	if out.lazy {
		f.Flags, verdict.id = flags|wire.FlagLazy, out.id
		return
	}
	o.held += size
	o.supply(out, 0, true)
}

// Withdraw settles a lazy message with an error, so that it is never delivered.
func (o *Outbounds) Withdraw(verdict *Verdict, cause error) {
	out := o.byID[verdict.id]
	o.settle(out, cause)
	if o.peer.Closing.UseErr == nil { // otherwise a Fin or the teardown says as much
		transport.SendControl(o.peer.Link, wire.KindWithdraw, 0, wire.Control{ID: out.id})
	}
}

// FailLazy settles every lazy message, once Closing has a UseErr.
func (o *Outbounds) FailLazy() {
	for _, out := range o.byID {
		if out.verdict != nil {
			o.settle(out, o.peer.Closing.UseErr)
		}
	}
}

func (o *Outbounds) settle(out *outbound, err error) {
	out.verdict.Settled, out.verdict.Err = true, err
	out.verdict.Signal.Broadcast()
	out.verdict = nil
	o.held += out.parts.size
}

// Receive handles a Pull or a Done.
func (o *Outbounds) Receive(f *wire.Frame) error {
	out := o.byID[f.ID]
	switch {
	case out == nil:
		return outOfTurn(f)
	case f.Kind == wire.KindDone:
		o.finish(out, f.Flags&wire.FlagRefused != 0)
		return nil
	case f.Offset >= uint64(out.parts.size) || out.pinning:
		return outOfTurn(f)
	}
	o.endOffers(out, o.peer.PullAhead && f.Flags&wire.FlagAhead != 0)
	switch {
	case !out.wanted():
	case out.lent:
		o.lend(out)
	default:
		o.supply(out, int(f.Offset), f.Flags&wire.FlagCopy == 0)
	}
	return nil
}

// lend delivers a message, and so ends it.
func (o *Outbounds) lend(out *outbound) {
	f := transport.SendControl(o.peer.Link, wire.KindLoan, 0, wire.Control{ID: out.id})
	f.Lend, f.Views = true, append(f.Views, out.parts.views[0])
	f.Body, f.HeaderLen = append(f.Body, out.header...), len(out.header)
	out.parts.views[0].Block = nil
	o.settle(out, nil)
	o.release(out)
}

// wanted reports whether the message can still be delivered.
func (out *outbound) wanted() bool { return !out.lazy || out.verdict != nil }

// endOffers invalidates the open offers, of which the latest is last.
func (o *Outbounds) endOffers(out *outbound, keepLatest bool) {
	for i, offer := range out.offers {
		if offer != nil && (i < maxOffers-1 || !keepLatest) {
			o.ending.invalidate(o.peer.Remote, offer)
			out.offers[i] = nil
		}
	}
}

func (o *Outbounds) finish(out *outbound, refused bool) {
	o.endOffers(out, false)
	switch {
	case out.verdict == nil:
	case refused:
		o.settle(out, ErrPeerOutOfMemory)
	default:
		transport.SendControl(o.peer.Link, wire.KindCommit, 0, wire.Control{ID: out.id})
		o.settle(out, nil)
	}
	o.release(out)
}

func (o *Outbounds) release(out *outbound) {
	o.held -= out.parts.size
	delete(o.byID, out.id)
	mem.UnrefAll(out.parts.views)
	clear(out.parts.views)
	*out = outbound{parts: parts{views: out.parts.views[:0]}, header: out.header[:0]}
	spareOutbounds.Put(out)
}

// Abandon releases every message, after FailLazy and once the link has ended.
func (o *Outbounds) Abandon() {
	for _, out := range o.byID {
		o.release(out)
	}
}

// supply offers the extent at offset, or else sends it in pieces.
func (o *Outbounds) supply(out *outbound, offset int, mayOffer bool) {
	view, long := out.parts.from(offset)
	if !mayOffer || !o.worthOffering(view, long) {
		o.sendPieces(out, offset, mayOffer)
		return
	}
	if !o.offer(out, offset, view, nil) {
		out.pinning = true
		o.pinAndOffer(out.id, offset, view, o.ending.mark())
	}
}

// pinAndOffer sends pieces if the pin is refused. But if offers up to mark still held their own pins, it
// waits for those to end, and tries once more.
func (o *Outbounds) pinAndOffer(id uint32, offset int, view mem.View, mark uint64) {
	o.peer.Pinner.PinLater(view, offerUse, func(pin transport.Pin, err error) (used bool) {
		out := o.byID[id]
		if out == nil || !out.wanted() {
			return false
		}
		if err != nil && mark != 0 {
			o.ending.after(mark, func() {
				if out := o.byID[id]; out != nil && out.wanted() {
					o.pinAndOffer(id, offset, view, 0)
				}
			})
			return false
		}
		out.pinning = false
		if err != nil {
			o.sendPieces(out, offset, false)
			return false
		}
		return o.offer(out, offset, mem.View{Block: view.Block, Data: view.Data[:pin.Len()]}, pin)
	})
}

func (o *Outbounds) worthOffering(view mem.View, long bool) bool {
	return long && o.peer.canRead() && o.peer.Remote.CanOffer(view)
}

func (o *Outbounds) offer(out *outbound, offset int, view mem.View, pin transport.Pin) bool {
	exposure := o.peer.Remote.Expose(view, offerUse, pin)
	if exposure == nil {
		return false
	}
	copy(out.offers[:], out.offers[1:])
	out.offers[maxOffers-1] = exposure
	sendExposure(o.peer.Link, wire.KindOffer, exposure, view, wire.Control{ID: out.id, Offset: uint64(offset)})
	return true
}

// sendPieces stops early, if mayOffer, before a part that is worth offering.
func (o *Outbounds) sendPieces(out *outbound, offset int, mayOffer bool) {
	view, _ := out.parts.from(offset)
	for pieces := 1; ; pieces++ {
		view.Data = view.Data[:min(len(view.Data), wire.MaxPayload)]
		view.Block.Ref(1)
		f := transport.SendControl(o.peer.Link, wire.KindPiece, 0, wire.Control{ID: out.id, Offset: uint64(offset)})
		f.Views = append(f.Views, view)
		offset += len(view.Data)
		last := offset == out.parts.size || pieces == maxPieces
		if !last {
			var long bool
			view, long = out.parts.from(offset)
			last = mayOffer && o.worthOffering(view, long)
		}
		if last {
			f.Flags = wire.FlagLast
			return
		}
	}
}

// parts is the payload of a message, which is read mostly in order.
type parts struct {
	views        []mem.View
	size         int
	index, start int // of the view where from last looked
}

// from returns the rest of the view that holds offset, and whether that view is long enough to offer.
func (p *parts) from(offset int) (rest mem.View, long bool) {
	if offset < p.start {
		p.index, p.start = 0, 0
	}
	for ; offset-p.start >= len(p.views[p.index].Data); p.index++ {
		p.start += len(p.views[p.index].Data)
	}
	view := p.views[p.index]
	return mem.View{Block: view.Block, Data: view.Data[offset-p.start:]}, len(view.Data) >= MinExtent
}
