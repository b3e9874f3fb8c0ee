package packet

import (
	"encoding/binary"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Packet waits in an Outbox. Once it is sealed, its bytes no longer change.
type Packet struct {
	transport.Frame
	next *Packet

	sealed   bool
	consumed uint32 // the credit that it returns
	size     int    // of its payload, unless that is lent
	sent     int    // bytes of its head and payload that the medium has taken

	operation transport.Operation // that it asks for
	local     mem.View            // the part of that operation's memory which this request is for
	exposure  *exposure           // that it invalidates
}

// HeadLen is the length of the head.
func (p *Packet) HeadLen() int {
	if hasControl(p.Kind) {
		return fixedSize + wire.ControlSize + p.HeaderLen
	}
	return fixedSize + p.HeaderLen
}

// Sent is how many bytes of the head and the payload have left.
func (p *Packet) Sent() int { return p.sent }

// Unsent is how many have not.
func (p *Packet) Unsent() int { return p.HeadLen() + p.size - p.sent }

// AppendHead encodes the head.
func (p *Packet) AppendHead(dst []byte) []byte {
	var fixed [fixedSize]byte
	p.putFixed(&fixed)
	dst = append(dst, fixed[:]...)
	if hasControl(p.Kind) {
		dst = p.Control.Append(dst)
	}
	if p.HeaderLen > 0 {
		dst = append(dst, p.Body[len(p.Body)-p.HeaderLen:]...)
	}
	return dst
}

func (p *Packet) putFixed(into *[fixedSize]byte) {
	kind := p.Kind
	if p.Confirm {
		kind |= confirmBit
	}
	binary.LittleEndian.PutUint64(into[:], uint64(p.size)|uint64(p.consumed)<<32)
	binary.LittleEndian.PutUint32(into[8:], uint32(p.HeaderLen)|uint32(p.Flags)<<16|uint32(kind)<<24)
}

// Payload returns the payload from an offset to the end of the part that holds it, and whether that is
// the user's own memory. It returns nothing at the payload's end.
func (p *Packet) Payload(offset int) (part []byte, userOwned bool) {
	if offset >= p.size {
		return nil, false
	}
	for i := range p.Views {
		view := &p.Views[i]
		if offset < len(view.Data) {
			return view.Data[offset:], view.Block.Chunk().UserOwned()
		}
		offset -= len(view.Data)
	}
	return p.Body[offset : len(p.Body)-p.HeaderLen], false
}

// TakeLoan gives the caller the view of a packet that has Lend set, with its reference.
func (p *Packet) TakeLoan() mem.View {
	view := p.Views[0]
	p.Views[0], p.Views = mem.View{}, p.Views[:0]
	return view
}

func (p *Packet) isOperation() bool { return p.Kind >= kindRead && p.Kind < kindAnswer }

func (p *Packet) releaseViews() {
	if len(p.Views) > 0 {
		mem.UnrefAll(p.Views)
		clear(p.Views)
		p.Views = p.Views[:0]
	}
}

// A packetList is first in, first out.
type packetList struct {
	first, last *Packet
	len         int
}

func (l *packetList) push(p *Packet) {
	if l.last == nil {
		l.first = p
	} else {
		l.last.next = p
	}
	p.next, l.last = nil, p
	l.len++
}

func (l *packetList) pop() *Packet {
	p := l.first
	if l.first = p.next; l.first == nil {
		l.last = nil
	}
	l.len--
	return p
}
