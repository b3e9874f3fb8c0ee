package packet

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An inflow is the packet that a link is receiving. The poll lock guards it.
type inflow struct {
	head    head
	rest    []byte     // where the bytes go that have yet to arrive
	block   *mem.Block // that holds rest, unless that is an operation's of ours
	guarded bool       // rest is the user's own memory
	broken  bool       // the link is ending, and what arrives is dropped
}

func (in *inflow) drop() {
	if in.block != nil {
		in.block.Unref()
	}
	*in = inflow{broken: true}
}

// Rest is where the next bytes of a payload belong, or empty between packets. A medium may read into
// it, and then calls Parser.Filled. It needs the poll lock.
func (l *Link) Rest() []byte { return l.inflow.rest }

// A Parser turns the bytes that arrive into calls of their links' handlers. It gathers a run of one
// link's frames for each call, so a medium calls Flush at the end of a poll. The poll lock guards it.
type Parser struct {
	memory *Memory

	link     *Link // of the run
	arrivals [completion.PollBatch]transport.Arrival
	count    int
	scratch  *mem.Block // holds the bytes of the run's last frame, which is not a message
	confirms int        // answers that the run has asked for
	push     bool       // the run may have queued packets
	packets  int        // since the last Flush
}

// Feed takes bytes that have arrived for a link. It returns how many are left at the end of data,
// because they are only part of a head.
func (p *Parser) Feed(l *Link, data []byte) (left int) {
	for in := &l.inflow; len(data) > 0 && !in.broken; {
		if len(in.rest) > 0 {
			data = data[p.fill(l, data):]
			continue
		}
		n, err := in.head.parse(data)
		if n == 0 && err == nil {
			return len(data)
		}
		if err == nil {
			err = p.begin(l)
		}
		if err != nil {
			p.Fail(l, err)
		} else if len(in.rest) == 0 {
			p.end(l)
		}
		data = data[n:]
	}
	return 0
}

func (p *Parser) fill(l *Link, data []byte) (n int) {
	in := &l.inflow
	if !in.guarded {
		n = copy(in.rest, data)
	} else if err := mem.Guard(func() { n = copy(in.rest, data) }); err != nil {
		p.Fail(l, err)
		return 0
	}
	p.Filled(l, n)
	return n
}

// Filled notes that n bytes, which is more than none, have been put at the start of the link's Rest.
func (p *Parser) Filled(l *Link, n int) {
	if l.inflow.rest = l.inflow.rest[n:]; len(l.inflow.rest) == 0 {
		p.end(l)
	} else {
		l.trickled.Add(uint64(n))
	}
}

// FeedLoan takes a message whose payload the peer has lent, and the reference of its block. Data is its head.
func (p *Parser) FeedLoan(l *Link, data []byte, block *mem.Block) {
	in, h := &l.inflow, &l.inflow.head
	if in.broken {
		block.Unref()
		return
	}
	n, err := h.parse(data)
	if err == nil && (n == 0 || len(in.rest) > 0 || h.Kind != wire.KindData && h.Kind != wire.KindLoan) {
		err = wire.Violation("it lent memory for something other than a message")
	}
	if err != nil {
		block.Unref()
		p.Fail(l, err)
		return
	}
	in.block, h.Payload, h.Header = block, block.Bytes(), block.KeepHeader(h.Header)
	p.join(l)
	p.addFrame(l, true)
}

// Fail ends a link over what it has received. The frames before that still count.
func (p *Parser) Fail(l *Link, err error) {
	p.deliver()
	l.inflow.drop()
	l.Abort(transport.Definite, err)
}

// begin finds the place for the payload of the packet whose head has just been parsed.
func (p *Parser) begin(l *Link) (err error) {
	in, h := &l.inflow, &l.inflow.head
	if !isFrame(h.Kind) {
		return p.beginOperation(l)
	}
	if h.size > wire.MaxPayload && (h.Kind != wire.KindData || h.size > p.longestFrame(l)) {
		return wire.Violation(fmt.Sprintf("frame of kind %d and %d bytes", h.Kind, h.size))
	}
	total := h.size + len(h.Header)
	if total == 0 && h.Kind != wire.KindData && h.Kind != wire.KindPack {
		h.Payload, h.Header = nil, nil
		return nil
	}
	if in.block, err = p.memory.allocArrival(total, h.Kind == wire.KindPack); err != nil {
		return fmt.Errorf("receive a message of %d bytes: %w", h.size, err)
	}
	data := in.block.Bytes()
	copy(data[h.size:], h.Header)
	in.rest, in.guarded, h.Payload, h.Header = data[:h.size], false, data[:h.size], data[h.size:]
	return nil
}

// longestFrame keeps a peer from having us allocate more than its credit window.
func (p *Parser) longestFrame(l *Link) int {
	if !l.limits.LongFrames {
		return 0
	}
	l.sendLock.Lock()
	defer l.sendLock.Unlock()
	_, window := l.handler.Stamp()
	return window
}

func (p *Parser) end(l *Link) {
	p.join(l)
	if kind := l.inflow.head.Kind; isFrame(kind) {
		p.addFrame(l, kind == wire.KindData || kind == wire.KindPack)
	} else if err := p.endOperation(l); err != nil {
		p.Fail(l, err)
	}
}

// join counts a packet, and makes its link that of the run.
func (p *Parser) join(l *Link) {
	p.packets++
	if p.link != l {
		p.endRun()
		p.link = l
	}
}

func (p *Parser) addFrame(l *Link, isMessage bool) {
	in, a := &l.inflow, &p.arrivals[p.count]
	p.count++
	a.Frame, a.Block = in.head.Frame, in.block
	if !isMessage {
		a.Block, p.scratch = nil, in.block
	}
	if in.block = nil; in.head.confirm {
		p.confirms++
	}
	if p.count == len(p.arrivals) || p.scratch != nil {
		p.deliver()
	}
}

// deliver hands over the run's frames, and only then answers those that asked.
func (p *Parser) deliver() {
	if p.count == 0 {
		return
	}
	l := p.link
	l.handler.Receive(p.arrivals[:p.count])
	if p.count = 0; p.scratch != nil {
		p.scratch.Unref()
		p.scratch = nil
	}
	if p.confirms > 0 {
		l.sendLock.Lock()
		for ; p.confirms > 0; p.confirms-- {
			l.Outbox.enqueue(kindAnswer)
		}
		l.sendLock.Unlock()
		p.push = true
	}
}

func (p *Parser) endRun() {
	p.deliver()
	if l := p.link; p.push {
		l.sendLock.Lock()
		l.medium.Push(transport.Now)
		l.handler.Progress()
		l.sendLock.Unlock()
		p.push = false
	}
	p.link = nil
}

// Flush delivers what has been gathered, and returns how many packets have arrived since its last call.
func (p *Parser) Flush() (packets int) {
	if p.packets > 0 {
		p.endRun()
	}
	packets, p.packets = p.packets, 0
	return packets
}

// beginOperation finds the place for the bytes of a write, or of the answer to a read.
//
// The bytes land by plain stores. The send lock is released after one write and taken before the next, and
// arm64 keeps that pair in order, so a user who sees a flag of the later write also sees the earlier one.
func (p *Parser) beginOperation(l *Link) error {
	in, h := &l.inflow, &l.inflow.head
	p.deliver() // an operation comes after the frames before it
	l.sendLock.Lock()
	defer l.sendLock.Unlock()
	var into mem.View
	switch asked := l.Outbox.awaiting.first; {
	case h.Kind == kindWrite:
		var ok bool
		if into, ok = l.remote.open(&h.Control, uint64(h.size), driver.AccessRemoteWrite); !ok {
			return refuse(l)
		}
		in.block = into.Block
	case h.Kind >= kindAnswer && asked == nil:
		return wire.Violation("it answered what was not asked")
	case h.Kind == kindAnswer && asked.Kind == kindRead:
		into = asked.local
	}
	if h.size != len(into.Data) {
		return wire.Violation(fmt.Sprintf("packet of kind %d and %d bytes, where %d were due", h.Kind, h.size, len(into.Data)))
	}
	in.rest, in.guarded = into.Data, h.size > 0 && into.Block.Chunk().UserOwned()
	return nil
}

func (p *Parser) endOperation(l *Link) error {
	in, h := &l.inflow, &l.inflow.head
	p.push = true
	l.sendLock.Lock()
	defer l.sendLock.Unlock()
	switch h.Kind {
	case kindAnswer:
		l.Outbox.answered(h.Offset, nil)
	case kindRefusal:
		err := &driver.CompletionError{Op: l.Outbox.awaiting.first.operation.Op, Status: driver.StatusRemoteAccess}
		l.Outbox.answered(0, err)
		return err
	case kindWrite:
		in.block.Unref()
		in.block = nil
		l.Outbox.enqueue(kindAnswer)
	default:
		if !l.remote.serve(h) {
			return refuse(l)
		}
	}
	return nil
}

// refuse tells the peer why its link ends, if the medium has room for that. It needs the send lock.
func refuse(l *Link) error {
	l.Outbox.enqueue(kindRefusal)
	l.medium.Push(transport.Now)
	return wire.Violation("it reached for memory that is not open to it")
}
