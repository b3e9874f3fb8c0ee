package rc

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A wr_id holds its request's operation, since a failed completion does not. The rest is the low bits of the
// link's id and the request's ticket or, for a receive of the shared queue, its slot.
const (
	idOpShift   = 56
	idLinkShift = 32
	idLinkMask  = 1<<(idOpShift-idLinkShift) - 1
)

func requestID(op driver.Op, link, number uint32) uint64 {
	return uint64(op)<<idOpShift | uint64(link&idLinkMask)<<idLinkShift | uint64(number)
}

func requestOp(id uint64) driver.Op { return driver.Op(id >> idOpShift) }

// isFor tells a link's completions from those of an earlier one that had its queue pair's number.
func isFor(id uint64, link uint32) bool { return uint32(id>>idLinkShift)&idLinkMask == link&idLinkMask }

// A router takes a completion queue's entries to their links. It is the queue's completion.Sink, and
// the poll lock guards it.
type router struct {
	poll   sync.Locker
	slots  *receiveQueue
	stock  *receiveStock
	memory *memory
	send   *sendResources
	failed func(error) // records the failure of the whole context

	links    map[uint32]*Link // by queue pair number
	recent   *Link            // the last one looked up
	failures map[driver.Status]uint64
	arrivals [completion.PollBatch]transport.Arrival
}

func newRouter(c *deviceContext) *router {
	return &router{
		slots: c.slots, stock: c.stock, memory: c.memory, send: c.send, failed: c.noteFailure,
		links: map[uint32]*Link{}, failures: map[driver.Status]uint64{},
	}
}

// Complete handles one poll's completions, a run for one queue pair at a time.
func (r *router) Complete(completions []driver.WC) {
	batch := maxRepost
	if len(completions) == 0 {
		batch = idleRepost
	}
	for len(completions) > 0 {
		n := 1
		for n < len(completions) && completions[n].QP == completions[0].QP {
			n++
		}
		r.route(r.linkOf(completions[0].QP), completions[:n])
		completions = completions[n:]
	}
	if r.slots != nil {
		r.slots.repost(batch)
	} else {
		r.stock.serve()
	}
	r.send.serve()
}

// route handles the completions of one link, which is nil if it is gone.
func (r *router) route(l *Link, run []driver.WC) {
	var violation error
	arrived, sends := 0, 0
	for i := range run {
		wc := &run[i]
		if wc.Status != driver.StatusSuccess {
			r.failures[wc.Status]++
		}
		if requestOp(wc.ID) != driver.OpRecv {
			sends++
		} else if ok, err := r.receive(l, wc, &r.arrivals[arrived]); ok {
			arrived++
		} else if err != nil {
			violation, l.inflow.state = err, dropFrames
		}
	}
	if arrived > 0 {
		l.handler.Receive(r.arrivals[:arrived])
	}
	if violation != nil {
		l.failure.Abort(transport.Definite, violation)
	}
	if sends > 0 && l != nil {
		l.sendQueue.complete(run)
	}
	if sends < len(run) && l != nil && l.own != nil {
		l.own.refill()
	}
}

// receive fills in a, if a receive completion has a frame for the link's handler.
func (r *router) receive(l *Link, wc *driver.WC, a *transport.Arrival) (ok bool, err error) {
	a.Block, a.Copied = nil, false
	if r.slots != nil {
		ok, err = r.receiveShared(l, wc, a)
	} else if l != nil && isFor(wc.ID, l.id) {
		ok, err = receiveOwn(l, wc, a)
	}
	if ok && a.Block == nil && (a.Kind == wire.KindData || a.Kind == wire.KindPack) {
		size, total := len(a.Payload), len(a.Payload)+len(a.Header)
		if a.Block, err = r.memory.copyOut(a.Payload[:total], a.Kind == wire.KindData && size >= wire.AlignedFrom); err != nil {
			return false, err
		}
		a.Payload, a.Header, a.Copied = a.Block.Bytes()[:size], a.Block.Bytes()[size:], a.Kind == wire.KindData
	}
	return ok, err
}

// receiveShared leaves a.Block nil unless a message keeps its slot's memory.
func (r *router) receiveShared(l *Link, wc *driver.WC, a *transport.Arrival) (ok bool, err error) {
	slot := uint32(wc.ID)
	if l != nil {
		ok, err = l.parse(wc, r.slots.data(slot), &a.Frame)
	}
	if ok && a.Kind == wire.KindData {
		a.Block = r.slots.lend(slot, len(a.Payload))
	}
	if a.Block == nil {
		r.slots.recycle(slot)
	}
	return ok, err
}

// receiveOwn is receiveShared for a link that has receives of its own.
func receiveOwn(l *Link, wc *driver.WC, a *transport.Arrival) (ok bool, err error) {
	block := l.own.take()
	if ok, err = l.parse(wc, block.Bytes(), &a.Frame); ok {
		l.own.arrived(int(wc.Length))
	}
	if ok && a.Kind == wire.KindData && l.own.lend(block, len(a.Payload)) {
		a.Block = block
	} else {
		l.own.recycle(block)
	}
	return ok, err
}

func (r *router) linkOf(qp uint32) *Link {
	if r.recent == nil || r.recent.attach.QP != qp {
		r.recent = r.links[qp]
	}
	return r.recent
}

// Fail ends the context and its links.
func (r *router) Fail(err error) {
	r.failed(err)
	for _, l := range r.links {
		l.failure.Abort(transport.Refused, err)
	}
}

// The methods below take the poll lock themselves.

func (r *router) add(l *Link) {
	r.poll.Lock()
	defer r.poll.Unlock()
	r.links[l.attach.QP], r.recent = l, nil
	r.countLinks()
}

func (r *router) countLinks() {
	if r.slots != nil {
		r.slots.links = len(r.links)
	}
}

// remove stops routing to a link, before its queue pair's number can be reused.
func (r *router) remove(l *Link) {
	r.poll.Lock()
	defer r.poll.Unlock()
	delete(r.links, l.attach.QP)
	r.recent = nil
	r.countLinks()
}

// passOn gives others what a link held until its teardown.
func (r *router) passOn(l *Link) {
	r.poll.Lock()
	defer r.poll.Unlock()
	if l.own != nil {
		l.own.close(l.fenced)
	}
	r.send.serve()
}

func (r *router) with(qp uint32, visit func(*Link)) {
	r.poll.Lock()
	defer r.poll.Unlock()
	if l := r.linkOf(qp); l != nil {
		visit(l)
	}
}

func (r *router) each(visit func(*Link)) {
	r.poll.Lock()
	defer r.poll.Unlock()
	for _, l := range r.links {
		visit(l)
	}
}

// failureCounts counts the failed completions, by the text of their status.
func (r *router) failureCounts() map[string]uint64 {
	r.poll.Lock()
	defer r.poll.Unlock()
	counts := map[string]uint64{}
	for status, n := range r.failures {
		counts[status.String()] = n
	}
	return counts
}
