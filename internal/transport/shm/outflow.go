//go:build linux

package shm

import (
	"encoding/binary"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
)

const (
	idSize   = 4
	loanSize = 8
	// turnBytes is about how much a link writes before others, and pollers who need the lock, get a turn.
	turnBytes = 128 << 10
)

// An outflow writes the packets of all a peer's links into one ring. When that is full, the links wait
// in order of arrival, and the poller serves them as the peer reads.
type outflow struct {
	mu    sync.Mutex // the send lock
	ring  ringWriter
	arena *arena // may be nil
	bell  *doorbell
	queue *completion.Queue

	first, last *medium
	// backlog says that links wait, or are about to. It is our copy of the ring's wantsRoom.
	backlog atomic.Bool
}

// push writes a link's packets, unless others wait. It reports whether the link now waits.
func (o *outflow) push(m *medium) (waits bool) {
	if o.first == nil {
		before := o.ring.head
		done := o.writeLonePack(m) || o.write(m)
		o.announce(m, before)
		if done {
			o.setBacklog(false)
			return false
		}
	}
	o.enqueue(m)
	return true
}

// pushClose lets a link that has only its close left overtake the others, and reports whether that is done.
func (o *outflow) pushClose(m *medium) bool {
	defer o.announce(m, o.ring.head)
	for m.Pending() {
		if !o.writeRecord(m, 0) {
			return false
		}
	}
	return true
}

// writeLonePack is the short path. It reports false, and changes nothing, for anything but one pack that fits.
func (o *outflow) writeLonePack(m *medium) bool {
	n := m.LonePack()
	if n == 0 || idSize+n > maxRecord {
		return false
	}
	record := o.ring.reserve(idSize+n, closeRoom)
	if record == nil {
		return false
	}
	m.TakePack(record[idSize:])
	binary.LittleEndian.PutUint32(record, m.link.id)
	o.ring.publish(bytesRecord, len(record))
	return true
}

func (o *outflow) enqueue(m *medium) {
	if m.waiting, m.next = true, nil; o.first == nil {
		o.first = m
	} else {
		o.last.next = m
	}
	o.last = m
}

// serve gives the first link that waits a turn. It is for the poller, and reports whether it got anywhere.
func (o *outflow) serve() (busy bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	m, before := o.first, o.ring.head
	if m == nil {
		return false
	}
	done := o.write(m)
	if !done && o.ring.head == before {
		return false
	}
	o.announce(m, before)
	if o.first, m.waiting = m.next, false; !done {
		o.enqueue(m)
	}
	o.setBacklog(o.first != nil)
	if !m.link.Stopping() {
		m.link.Progress()
	}
	return true
}

// announce follows a link's turn, which began with the ring's head at before.
func (o *outflow) announce(m *medium, before uint32) {
	if o.ring.head != before {
		m.CountDoorbell()
		o.bell.ring()
		o.queue.Posted()
	}
}

func (o *outflow) setBacklog(backlog bool) {
	if backlog != o.backlog.Load() {
		o.changeBacklog(backlog)
	}
}

func (o *outflow) changeBacklog(backlog bool) {
	o.backlog.Store(backlog)
	if backlog {
		o.ring.control.wantsRoom.Store(1)
		o.queue.AddSleepers(1)
	} else {
		o.ring.control.wantsRoom.Store(0)
		o.queue.AddSleepers(-1)
	}
}

// write gives a link one turn, and reports whether it has nothing left.
//
// The reader looks at wantsRoom after it has read records. So a turn that is cut short sets that word
// first and then tries one more record: the reader either gets that one, or has a full ring still to read.
func (o *outflow) write(m *medium) (done bool) {
	for start, last := o.ring.head, false; m.Pending(); {
		if last {
			return false
		}
		if o.ring.head-start >= turnBytes || !o.writeRecord(m, closeRoom) {
			o.setBacklog(true)
			o.writeRecord(m, closeRoom)
			last = true
		}
	}
	return true
}

// writeRecord writes the next part of a link's first packet, unless the ring is full.
func (o *outflow) writeRecord(m *medium, spare uint32) bool {
	p := m.First()
	kind, prefix := bytesRecord, idSize
	if p.Lend {
		kind, prefix = loanRecord, idSize+loanSize
	}
	n := min(p.Unsent(), maxRecord-prefix)
	record := o.ring.reserve(prefix+n, spare)
	if record == nil {
		return false
	}
	binary.LittleEndian.PutUint32(record, m.link.id)
	if p.Lend {
		view := p.TakeLoan()
		binary.LittleEndian.PutUint64(record[idSize:], uint64(o.arena.lend(view))|uint64(len(view.Data))<<32)
		m.CountLoan(len(view.Data))
	}
	if err := copyPacket(record[prefix:], p); err != nil {
		m.Abort(transport.Definite, err)
		return true
	}
	o.ring.publish(kind, len(record))
	m.Advance(n)
	return true
}

// copyPacket fills into with a packet's next bytes. A head always fits.
func copyPacket(into []byte, p *packet.Packet) error {
	offset := p.Sent() - p.HeadLen()
	if offset < 0 {
		into, offset = into[len(p.AppendHead(into[:0])):], 0
	}
	for len(into) > 0 {
		var n int
		if part, userOwned := p.Payload(offset); !userOwned {
			n = copy(into, part)
		} else if err := mem.Guard(func() { n = copy(into, part) }); err != nil {
			return err
		}
		into, offset = into[n:], offset+n
	}
	return nil
}
