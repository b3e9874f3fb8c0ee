package rc

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A stall says why a send queue has requests that it has not posted.
//
//	                  +--> holdingBack ---------- a completion, or enough messages --+
//	flowing --Push----+--> awaitingCompletion --- a completion ----------------------+--> flowing
//	                  +--> awaitingEntries ------ its turn in that wait queue -------+
//	                  +--> awaitingStaging ------ its turn in that wait queue -------+
//
// A send queue that lacks a resource waits for its own next completion if one is due, and joins the
// wait queue only otherwise. So one that has just had its share goes to the back.
type stall uint8

const (
	flowing            stall = iota
	holdingBack              // for more messages to share the doorbell
	awaitingCompletion       // for a send slot or frame credit, or before it asks again for something scarce
	awaitingEntries
	awaitingStaging
)

// A sendQueue numbers requests as they are queued, and posts and retires them in that order. It
// implements transport.Link. A message joins it only after its credit is spent, so nothing in it waits
// for the peer's application, and control frames cannot be stuck behind data. Frame credit, which they may
// wait for, comes from the peer's poller.
//
//	retired <= signalled <= posted <= queued, modulo 2^32
type sendQueue struct {
	mu *sync.Mutex // the send lock

	queued, posted, retired      transport.Ticket
	signalled                    transport.Ticket // the last request that will be reported
	reached                      transport.Ticket // the last that has succeeded
	depth                        transport.Ticket
	stall                        stall
	backlog                      bool        // it is counted among the completion queue's sleepers
	waiting                      requestList // queued and not posted
	inFlight                     requestList // posted, and holding something
	spare                        requestCache
	coalescer                    coalescer
	framer                       framer
	credit                       frameCredit
	signals                      signaller
	released                     []mem.View // room for the views of one run of completions
	doorbells, bytesRead         uint64
	bytesDelivered, bytesWritten uint64
	abandonErr                   error // for operations, once the link has ended

	shared   *sendResources
	poll     *completion.Queue
	handler  transport.Handler
	failure  *failure
	remote   *remoteAccess
	probe    *probe
	lifeline *lifeline
}

// Next implements transport.Link.
func (q *sendQueue) Next(kind wire.Kind, size int) *transport.Frame {
	r := q.enqueue(driver.OpSend)
	r.Kind = kind
	q.coalescer.add(kind, size)
	return &r.Frame
}

// enqueueOther appends a request that is not a frame. It is always signalled but for a bind, which
// the frame behind it covers.
func (q *sendQueue) enqueueOther(op driver.Op) *request {
	r := q.enqueue(op)
	r.Kind, r.Confirm = 0, op != driver.OpBind
	q.coalescer.add(0, 0)
	return r
}

func (q *sendQueue) enqueue(op driver.Op) *request {
	r := q.spare.get()
	q.queued++
	r.op, r.Ticket = op, q.queued
	q.waiting.push(r)
	if q.queued-q.posted > maxQueued {
		q.Abort(transport.Definite, wire.Violation("it asks for answers and does not take them"))
	}
	return r
}

// Last implements transport.Link.
func (q *sendQueue) Last() *transport.Frame {
	if q.waiting.tail == nil || q.failure.Stopping() {
		return nil
	}
	return &q.waiting.tail.Frame
}

// Room keeps the last slot for control frames.
func (q *sendQueue) Room() bool {
	return q.queued-q.retired < q.depth-1 && !q.failure.Stopping()
}

// Reached implements transport.Link.
func (q *sendQueue) Reached(t transport.Ticket) bool { return int32(q.reached-t) >= 0 }

// Abort implements transport.Link.
func (q *sendQueue) Abort(sign transport.Certainty, cause error) { q.failure.Abort(sign, cause) }

// Stats implements transport.Link.
func (q *sendQueue) Stats() transport.Stats {
	return transport.Stats{
		Doorbells: q.doorbells, BytesCopied: q.framer.bytesCopied, BytesRead: q.bytesRead, BytesWritten: q.bytesWritten,
		InFlight: int(q.posted - q.retired), Unsent: int(q.queued - q.posted), Reported: q.framer.reported,
		Trickled: q.lifeline.trickled(),
	}
}

// Delivered implements transport.Link. It leaves out packs, whose completions are not asked for.
func (q *sendQueue) Delivered() uint64 { return q.bytesDelivered }

// Shrink implements transport.Link.
func (q *sendQueue) Shrink() {
	q.spare, q.released, q.framer.wrs = requestCache{}, nil, nil
	q.remote.closeSpareWindows()
}

func (q *sendQueue) dueCompletion() bool { return int32(q.signalled-q.retired) > 0 }

// Push asks for a poll when requests start to wait, and after each doorbell that leaves some waiting.
// A sender that goes on sending thus collects its own completions, and one that does not leaves the
// completion queue armed.
func (q *sendQueue) Push(urgency transport.Urgency) (poll bool) {
	posted := q.posted
	switch last := q.waiting.tail; {
	case last == nil:
		return false
	case q.abandonErr != nil:
		q.abandon(q.abandonErr, true) // the device never saw these
		return false
	case q.stall == holdingBack && urgency == transport.Soon && q.coalescer.release(last.Kind, int(q.queued-q.posted)) == 0:
		return false
	case last == q.waiting.head && !q.backlog && q.postLone(last):
		return false
	case q.stall <= holdingBack:
		q.flow(urgency)
	}
	return q.noteBacklog() || q.backlog && q.posted != posted
}

// postLone is the short path, for a pack that waits for nothing, fits inline, and is not to be
// signalled. It reports false, and changes nothing, for any other request.
func (q *sendQueue) postLone(r *request) bool {
	f := &q.framer
	if r.Kind != wire.KindPack || len(r.Body)+wire.TrailerSize > f.inline || !q.coalescer.calm() ||
		r.Ticket-q.signalled >= q.depth/4 || r.Ticket-q.retired > q.depth ||
		q.credit.limited && q.credit.left() == 0 || q.failure.Stopping() || !q.shared.takeSpareEntry() {
		return false
	}
	f.consumed, f.window = q.handler.Stamp()
	wrs := f.workRequests(1)
	wrs[0].ID, wrs[0].Op = requestID(driver.OpSend, f.id, uint32(r.Ticket)), driver.OpSend
	f.describeInline(r, &wrs[0])
	q.post(wrs)
	q.coalescer.ring(f.consumed, wire.KindPack)
	q.coalescer.drained()
	q.waiting = requestList{}
	q.spare.put(r)
	return true
}

func (q *sendQueue) post(wrs []driver.SendWR) {
	q.posted += transport.Ticket(len(wrs))
	q.doorbells++
	q.ring(wrs)
}

func (q *sendQueue) ring(wrs []driver.SendWR) {
	if q.credit.limited {
		q.credit.spend(wrs)
	}
	if _, err := q.framer.qp.PostSend(wrs); err != nil {
		q.Abort(transport.Refused, fmt.Errorf("post to the send queue: %w", err))
	}
	q.poll.Posted()
}

// noteBacklog reports whether requests have just started to wait.
func (q *sendQueue) noteBacklog() (started bool) {
	backlog := q.waiting.head != nil
	if backlog == q.backlog {
		return false
	}
	q.backlog = backlog
	if backlog {
		q.poll.AddSleepers(1)
	} else {
		q.poll.AddSleepers(-1)
	}
	return backlog
}

// flow posts chains until nothing is left or something stalls it.
func (q *sendQueue) flow(urgency transport.Urgency) {
	q.stall = flowing
	for q.waiting.head != nil && !q.failure.Stopping() {
		n := int(q.queued - q.posted)
		if urgency == transport.Soon && q.dueCompletion() {
			n = q.coalescer.release(q.waiting.tail.Kind, n)
		}
		if n == 0 {
			q.stall = holdingBack
			return
		}
		if n = q.postable(n); n == 0 {
			if q.signal() { // they may have cleared the way
				continue
			}
			q.stall = awaitingCompletion
			return
		}
		if lacking := q.postChain(n, false); lacking != nil {
			q.await(lacking)
			return
		}
	}
}

// postable is how many of the first n waiting requests the device can take now.
func (q *sendQueue) postable(n int) int {
	n = min(n, int(q.depth-(q.posted-q.retired)), maxChain)
	if q.credit.limited {
		n = q.credit.covers(q.waiting.head, n)
	}
	if !q.remote.bindsMustLead {
		return n
	}
	for i, r := 0, q.waiting.head; i < n; i, r = i+1, r.next {
		if r.op == driver.OpBind && (i > 0 || q.posted != q.retired || q.signals.inFlight > 0) {
			return i
		}
	}
	return n
}

func (q *sendQueue) await(lacking *waitQueue) {
	if q.dueCompletion() {
		q.stall = awaitingCompletion
		return
	}
	q.stall = lacking.stall
	if lacking.join(q) {
		q.takeTurn(lacking) // the last completion may just have been handled, with nobody there to serve
	}
}

// takeTurn is for the first member of w, and reports whether it has to stay there.
func (q *sendQueue) takeTurn(w *waitQueue) (stuck bool) {
	var lacking *waitQueue
	if n := q.postable(int(q.queued - q.posted)); n > 0 && !q.failure.Stopping() {
		lacking = q.postChain(n, true)
	}
	if lacking == w {
		return true
	}
	w.dropFirst()
	if lacking != nil {
		q.await(lacking)
	} else {
		q.flow(transport.Soon)
	}
	return false
}

// postChain posts between one and n requests with one doorbell, or else names the wait queue for what
// is lacking. Unless it is this queue's turn there, it does not overtake those who wait.
func (q *sendQueue) postChain(n int, turn bool) (lacking *waitQueue) {
	shared := q.shared
	if !turn && shared.forEntries.occupied.Load() {
		return &shared.forEntries
	}
	reserved, scarce := shared.entries.take(n, q.dueCompletion())
	if reserved == 0 {
		return &shared.forEntries
	}
	q.framer.consumed, q.framer.window = q.handler.Stamp()
	n = q.framer.stage(q.waiting.head, reserved, turn || !shared.forStaging.occupied.Load())
	shared.entries.give(reserved - n)
	if n == 0 {
		return &shared.forStaging
	}

	wrs := q.framer.describe(q.waiting.head, n)
	signal := q.coalescer.ring(q.framer.consumed, q.waiting.head.Kind) || scarce || turn
	r := q.waiting.head
	for i := range wrs {
		signal = signal || r.holds()
		if r.Confirm || r.Ticket-q.signalled >= q.depth/4 || i == n-1 && (signal || r.next != nil) {
			wrs[i].Flags |= driver.Signaled
			q.signalled = r.Ticket
		}
		r = r.next
	}
	q.post(wrs)

	for range n {
		if r := q.waiting.pop(); r.holds() {
			q.inFlight.push(r)
		} else {
			q.spare.put(r)
		}
	}
	if q.waiting.head == nil {
		q.coalescer.drained()
	}
	return nil
}
