//go:build linux

package soft

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/race"
)

// The layout of a ring. Positions count lines, and wrap at 2^32.
const (
	lineSize  = 64
	ringLines = 8192
	stampSize = 8
	ringStep  = 32<<10 + 256 // so that 64 KiB and a header above make two packets
	maxPacket = longHeader + ringStep

	// A record that starts near the end runs on into the slack, and so is never split.
	ringSlack   = 36 << 10
	ringBytes   = ringLines*lineSize + ringSlack
	controlSize = 4 << 10
	segmentSize = controlSize + 2*ringBytes

	// The reader publishes its position each time that it has come so far.
	publishLines = ringLines / 16
)

// A padded word has two cache lines to itself, since processors fetch them in pairs.
type padded struct {
	atomic.Uint64
	_ [2*lineSize - 8]byte
}

// ringControl is the shared state of one direction.
type ringControl struct {
	consumed  padded // the reader's position, lagging
	wantsData padded // not 0 if the reader wants the doorbell for the next record
	wantsRoom padded // if not 0, its low half is the position at which the writer wants the doorbell
}

// segmentControl starts a segment. Ring 0 is written by the side that dialled.
type segmentControl struct {
	users padded
	rings [2]ringControl
}

// The bits of segmentControl.users.
const (
	usedByDialler uint64 = 1 << iota
	usedByListener
	retired
)

// A ring is one end's view of one direction. The peer can write to all of it at any time.
type ring struct {
	memory   []byte
	control  *ringControl
	position uint32 // of the next record
	consumed uint32 // as last published
}

func controlOf(segment []byte) *segmentControl {
	return (*segmentControl)(unsafe.Pointer(&segment[0]))
}

func ringOf(segment []byte, index int, start uint32) ring {
	return ring{
		memory:   segment[controlSize+index*ringBytes:][:ringBytes],
		control:  &controlOf(segment).rings[index],
		position: start,
		consumed: start,
	}
}

func (r *ring) record(position uint32) []byte { return r.memory[position%ringLines*lineSize:] }

// A record's stamp is its position, a set bit, and the size of its packet in 31 bits.
func stampFor(position uint32, size int) uint64 { return uint64(position)<<32 | 1<<31 | uint64(size) }

func stamped(stamp uint64, position uint32) bool { return stamp>>31 == uint64(position)<<1|1 }

func linesFor(size int) uint32 { return uint32(stampSize+size+lineSize-1) / lineSize }

// A ringWire is the wire of a shared-memory link.
type ringWire struct {
	link    link
	in, out ring

	askedData bool
	askedRoom uint64
	ending    error // why the link ends, once what has arrived is delivered

	segment        []byte
	socket         int // only a sign of life; -1 on a context's link to itself
	bell, peerBell epoll.Bell
	usedBit        uint64
	serial         uint64
}

func (w *ringWire) send(h *header, payload [][]byte, n int) bool {
	head := headerSize(h.flags)
	record := w.reserve(head + n)
	if record == nil {
		return false
	}
	if n > 0 {
		body := record[stampSize+head:]
		for _, span := range payload {
			body = body[copy(body, span):]
		}
	}
	h.encode(record[stampSize:])
	w.publish(record, head+n)
	return true
}

// reserve returns the record for a packet of this size, or nil if there is no room.
func (w *ringWire) reserve(size int) []byte {
	out := &w.out
	end := out.position + linesFor(size)
	if end-out.consumed > ringLines && !w.findRoom(end) {
		return nil
	}
	// An old payload where the next record will start must not pass for its stamp.
	if next := word(out.record(end)); stamped(next.Load(), end) {
		next.Store(0)
	}
	return out.record(out.position)
}

// findRoom reports whether the ring has room up to end. If not, it asks for the doorbell when half
// is free, which a writer that keeps the ring full never hears.
func (w *ringWire) findRoom(end uint32) bool {
	out := &w.out
	for {
		consumed := uint32(out.control.consumed.Load())
		if out.position-consumed > ringLines {
			w.hangUp(fmt.Errorf("%w: its position %d is outside the ring", errProtocol, consumed))
			w.link.dev.kick()
			return false
		}
		if out.consumed = consumed; end-consumed <= ringLines {
			return true
		}
		want := 1<<32 | uint64(out.position-ringLines/2)
		if w.askedRoom == want {
			return false
		}
		// The reader stores its position and then loads this, so one of us sees the other.
		w.askedRoom = want
		out.control.wantsRoom.Store(want)
	}
}

func (w *ringWire) flush() {
	if w.askedRoom != 0 && !w.link.full && !w.link.hasOutput() {
		w.askedRoom = 0
		w.out.control.wantsRoom.Store(0)
	}
}

func (w *ringWire) publish(record []byte, size int) {
	race.Sending()
	word(record).Store(stampFor(w.out.position, size))
	w.out.position += linesFor(size)
	// The reader stores this and then loads the stamp, so one of us sees the other.
	if wants := &w.out.control.wantsData; wants.Load() != 0 && wants.Swap(0) != 0 {
		w.peerBell.Ring()
	}
}

func (w *ringWire) receive() (more bool) {
	l, in := &w.link, &w.in
	d := l.dev
	for start := in.position; ; {
		record := in.record(in.position)
		stamp := word(record).Load()
		if !stamped(stamp, in.position) {
			break
		}
		if d.budget <= 0 || in.position-start >= pollBytes/lineSize {
			return true
		}
		size, head := int(stamp&(1<<31-1)), 0
		if size <= maxPacket {
			head = d.rx.decode(record[stampSize : stampSize+size])
		}
		if head == 0 {
			l.end(fmt.Errorf("%w: a malformed record of %d bytes", errProtocol, size))
			return false
		}
		l.deliver(&d.rx, record[stampSize+head:stampSize+size])
		if in.position += linesFor(size); in.position-in.consumed >= publishLines {
			w.publishPosition()
		}
	}
	switch {
	case w.ending != nil && !d.cut:
		if l.users > 0 && w.twinHasInput() {
			return true
		}
		l.end(w.ending)
	case d.sleepers > 0:
		return w.doze()
	case w.askedData:
		w.askedData = false
		in.control.wantsData.Store(0)
	}
	return false
}

func (w *ringWire) publishPosition() {
	in := &w.in
	in.consumed = in.position
	in.control.consumed.Store(uint64(in.position))
	wants := &in.control.wantsRoom
	if want := wants.Load(); want != 0 && int32(in.position-uint32(want)) >= 0 && wants.CompareAndSwap(want, 0) {
		w.peerBell.Ring()
	}
}

func (w *ringWire) arrived() bool {
	return stamped(word(w.in.record(w.in.position)).Load(), w.in.position)
}

func (w *ringWire) doze() (pending bool) {
	w.askedData = true
	if wants := &w.in.control.wantsData; wants.Load() == 0 {
		wants.Store(1)
	}
	return w.arrived() || w.ending != nil && !w.link.dev.cut
}

func (w *ringWire) hangUp(reason error) {
	if w.ending == nil {
		w.ending = reason
	}
	w.link.wake()
}
