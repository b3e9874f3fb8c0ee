//go:build linux

package soft

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// maxUnasked is how many unsignalled requests go out before one asks for an ack anyway. It bounds
// what an idle queue pair keeps.
const maxUnasked = 32

// Why a send queue stands still.
type pause uint8

const (
	running  pause = iota
	halted         // a failed request waits for those before it to complete
	rnrWait        // the peer had no receive
	lostWait       // a request reached nobody, and the ack timeout is running
	jamWait        // a datagram waits for room
)

// A requester is the sending half of a queue pair. Its list runs from the oldest request that is
// not complete. Those before next have been sent, under consecutive PSNs from headPSN.
type requester struct {
	head, next, tail *request
	slots            *slots
	silent           int32 // requests that ended with no completion, whose slots the next one frees

	headPSN  uint32
	sent     uint32 // requests before next
	offset   uint32 // bytes of next that have been sent
	answered uint32 // bytes of head's answer that have arrived
	reads    uint8  // sent requests that await an answer
	unasked  uint8
	attempt  uint8

	pause               pause
	retries, rnrRetries uint8 // spent since the last progress
	resumeAt            time.Duration
	timerIndex          int
}

func (o *requester) push(r *request) {
	if o.head == nil {
		o.head = r
	} else {
		o.tail.next = r
	}
	o.tail = r
	o.slots.used++
}

// flagsFor gives the packet flags that depend on the next request's own.
func (o *requester) flagsFor(flags driver.SendFlags) (packet uint8) {
	if flags&driver.Signaled != 0 || o.unasked == maxUnasked {
		packet = flagWantsAck
	}
	if flags&driver.Solicited != 0 {
		packet |= flagSolicited
	}
	return packet
}

func (o *requester) countSent(flags driver.SendFlags) {
	o.sent++
	if o.unasked++; flags&driver.Signaled != 0 || o.unasked > maxUnasked {
		o.unasked = 0
	}
}

func (o *requester) pop() *request {
	r := o.head
	if o.head = r.next; o.next == r {
		o.next, o.offset = r.next, 0
	}
	return r
}

// sendRequests sends for one turn, and reports whether it needs another.
func (q *qp) sendRequests(l *link) (more bool) {
	o, reliable := &q.out, q.typ == driver.RC
	for end := l.sent + turnBytes; o.next != nil && o.pause == running; {
		if l.sent >= end {
			return true
		}
		r := o.next
		answered := among(r.op, opsAnswered)
		if o.reads > 0 && (r.flags&driver.Fence != 0 || answered && o.reads >= q.attr.MaxReadsOut) {
			return false
		}
		var n uint32
		local := r.status != driver.StatusSuccess
		switch {
		case local:
		case among(r.op, opsPayload):
			if n = min(r.length-o.offset, l.step); !q.load(r, o.offset, n) {
				local, n = true, 0
			}
		case among(r.op, opsLocal):
			local = true
			q.execute(r)
		}

		lost := q.dev.cut || !local && q.exceedsPath(r.length)
		switch {
		case local && r == o.head:
			q.retire(r.status)
			continue
		case reliable && l.err != nil:
			q.losePeer()
			return false
		case reliable && lost:
			q.awaitTimeout()
			return false
		}
		q.head(r, local)
		if !lost && !l.send(int(n)) {
			return true
		}
		q.ackSent()
		if o.offset += n; !local && among(r.op, opsPayload) && o.offset < r.length {
			continue
		}
		o.next, o.offset = r.next, 0
		o.countSent(r.flags)
		switch {
		case !reliable:
			q.advance(driver.StatusSuccess)
		case r.status != driver.StatusSuccess:
			o.pause = halted
		case answered:
			o.reads++
		}
	}
	return false
}

// head sets the device's outgoing header for the next packet of r.
func (q *qp) head(r *request, local bool) {
	o, h := &q.out, q.address(uint8(r.op))
	h.attempt, h.psn = o.attempt, (o.headPSN+o.sent)&psnMask
	switch {
	case local:
		h.kind = kindNop
		h.flags |= flagFirst | flagWantsAck
		return
	case o.offset > 0:
		h.length = o.offset
		return
	}
	h.flags |= flagFirst | o.flagsFor(r.flags)
	h.length = r.length
	if r.op != driver.OpSend {
		h.flags |= flagExtended
		h.extension = r.extension
	}
}

// address starts the device's outgoing header, for a packet to the queue pair's peer.
func (q *qp) address(kind uint8) *header {
	h := &q.dev.tx
	h.kind, h.flags, h.attempt, h.code = kind, 0, 0, 0
	h.dest, h.source, h.psn, h.ack, h.length = q.attr.DestQP, q.num, 0, q.in.expected, 0
	if q.typ == driver.RC {
		h.flags = flagReliable | flagHasAck
	}
	if q.in.answers != nil {
		h.ack = q.in.answers.psn
	}
	return h
}

func (q *qp) execute(r *request) {
	if r.executed {
		return
	}
	r.executed = true
	if r.op == driver.OpBind {
		if !q.bind(r) {
			r.status = driver.StatusWindowBind
		}
	} else if !q.invalidate(r.key) {
		r.status = driver.StatusLocalOperation
	}
}

var completionOps = [...]driver.WCOp{
	driver.OpWrite:           driver.WCWrite,
	driver.OpWriteImm:        driver.WCWrite,
	driver.OpSend:            driver.WCSend,
	driver.OpSendImm:         driver.WCSend,
	driver.OpRead:            driver.WCRead,
	driver.OpCompareSwap:     driver.WCCompareSwap,
	driver.OpFetchAdd:        driver.WCFetchAdd,
	driver.OpLocalInvalidate: driver.WCLocalInvalidate,
	driver.OpBind:            driver.WCBind,
	driver.OpSendInvalidate:  driver.WCSend,
	driver.OpFlush:           driver.WCFlush,
	driver.OpAtomicWrite:     driver.WCAtomicWrite,
}

// completeSend removes the oldest request, with a completion if it failed or was signalled.
func (q *qp) completeSend(status driver.Status) {
	o := &q.out
	r := o.pop()
	o.silent++
	if status != driver.StatusSuccess || r.flags&driver.Signaled != 0 {
		e := entry{slots: o.slots, frees: o.silent}
		e.wc.ID, e.wc.Status, e.wc.Op, e.wc.QP = r.id, status, completionOps[r.op], q.num
		if status == driver.StatusRetriesExceeded && q.link != nil && q.link.err != nil {
			e.wc.Vendor = VendorLinkEnded
		}
		if among(r.op, opsAnswered) {
			e.wc.Length = r.length
		}
		o.silent = 0
		q.sendCQ.complete(&e, SendCompletions)
	}
	q.dev.freeRequest(r)
}

// retire completes the oldest request. A failure stops an RC queue pair, and the send queue of any other.
func (q *qp) retire(status driver.Status) {
	q.completeSend(status)
	switch {
	case status == driver.StatusSuccess:
	case q.typ == driver.RC:
		q.stop()
	default:
		q.attr.State = driver.StateSQError
		q.flushSends()
	}
}

// advance retires the oldest request, which has been sent.
func (q *qp) advance(status driver.Status) {
	o := &q.out
	o.sent--
	o.headPSN = (o.headPSN + 1) & psnMask
	o.retries, o.rnrRetries = 0, 0
	q.retire(status)
}

func (q *qp) flushSends() {
	o := &q.out
	for o.head != nil {
		q.completeSend(driver.StatusFlushed)
	}
	o.sent, o.answered, o.reads, o.pause = 0, 0, 0, running
	q.stopTimer()
}

// acknowledged completes the requests before a PSN.
func (q *qp) acknowledged(psn uint32) {
	o := &q.out
	n := (psn - o.headPSN) & psnMask
	if n > o.sent {
		return
	}
	for ; n > 0 && o.sent > 0; n-- {
		status := o.head.status
		if status == driver.StatusSuccess && among(o.head.op, opsAnswered) {
			status = driver.StatusBadResponse
		}
		q.advance(status)
	}
	o.unasked = uint8(min(uint32(o.unasked), o.sent))
}

// admitReply acts on a packet from the responder, and reports whether its payload is wanted.
func (q *qp) admitReply(h *header, n uint32) bool {
	o := &q.out
	r := o.head
	switch h.kind {
	case kindAnswer:
		switch {
		case h.psn != o.headPSN || o.sent == 0:
		case !among(r.op, opsAnswered) || r.status != driver.StatusSuccess || h.length != o.answered || n > r.length-o.answered:
			q.retire(driver.StatusBadResponse)
		case !q.pd.gather(r.sges, o.answered, n, driver.AccessLocalWrite):
			q.retire(driver.StatusLocalProtection)
		default:
			return true
		}
	case kindError:
		if h.psn == o.headPSN {
			status := driver.Status(h.code)
			if status < driver.StatusRemoteInvalidRequest || status > driver.StatusRemoteOperation {
				status = driver.StatusBadResponse
			}
			q.retire(status)
		}
	case kindRNR:
		if q.goBack(h) {
			q.awaitReceive(h.code)
		}
	case kindLost:
		if q.goBack(h) {
			q.awaitTimeout()
		}
	}
	return false
}

func (q *qp) answerPlaced(n uint32) {
	o := &q.out
	if o.answered += n; o.answered < o.head.length {
		return
	}
	o.answered = 0
	o.reads--
	q.advance(driver.StatusSuccess)
	if o.next != nil {
		q.schedule(q.link)
	}
}

// goBack makes a refused request the next to send, unless the refusal is stale.
func (q *qp) goBack(h *header) bool {
	o := &q.out
	kept := (h.psn - o.headPSN) & psnMask
	if h.attempt != o.attempt || kept > o.sent || kept == o.sent && o.next == nil {
		return false
	}
	o.attempt++
	o.next, o.sent, o.offset, o.reads = o.head, kept, 0, 0
	if kept == 0 {
		o.answered = 0
	}
	for range kept {
		if among(o.next.op, opsAnswered) && o.next.status == driver.StatusSuccess {
			o.reads++
		}
		o.next = o.next.next
	}
	return true
}

func (q *qp) awaitReceive(timer uint8) {
	const forever = 7
	o := &q.out
	if q.attr.RNRRetries != forever {
		if o.rnrRetries == q.attr.RNRRetries {
			q.retire(driver.StatusRNRRetriesExceeded)
			return
		}
		o.rnrRetries++
	}
	o.pause, o.retries = rnrWait, 0
	q.startTimer(rnrDelay(timer))
}

func (q *qp) awaitTimeout() {
	q.out.pause = lostWait
	if q.stopTimer(); q.attr.Timeout != 0 {
		q.startTimer(ackTimeout(q.attr.Timeout))
	}
}

// losePeer fails the oldest request on a link that has ended. A context with Faults plays a NIC, which cannot know
// that its peer has gone, and so spends its retries first.
func (q *qp) losePeer() {
	if q.dev.faults == nil {
		q.retire(driver.StatusRetriesExceeded)
		return
	}
	tries := q.attr.Retries - q.out.retries + 1
	q.out.pause, q.out.retries = lostWait, q.attr.Retries
	if q.stopTimer(); q.attr.Timeout != 0 {
		q.startTimer(time.Duration(tries) * ackTimeout(q.attr.Timeout))
	}
}

// resume ends a pause whose time is up.
func (q *qp) resume() {
	o := &q.out
	was := o.pause
	o.pause = running
	switch {
	case o.head == nil:
		return
	case was == jamWait && q.queuedOn != nil:
		q.queuedOn.jammed = true
	case was == rnrWait && q.dev.faults != nil:
		q.dev.faults.rnrRetries.Add(1)
	case was == lostWait && o.retries == q.attr.Retries:
		q.retire(driver.StatusRetriesExceeded)
		return
	case was == lostWait:
		o.retries++
	}
	q.startSending()
}
