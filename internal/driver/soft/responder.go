//go:build linux

package soft

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A responder is the receiving half of a queue pair. Links lose nothing, so it sees no request
// twice: it either carries one out or says why not.
type responder struct {
	expected uint32 // the PSN of the request that is arriving, or of the next
	attempt  uint8  // of the latest request
	refusing bool   // the rest of that attempt is ignored

	// The message that is arriving.
	active         bool
	holding        bool // it is among the holders of an SRQ
	op             driver.Op
	flags          uint8
	offset, length uint32
	imm, key       uint32
	addr           uint64
	receive        *receive

	answers, lastAnswer *request // reads and atomics, oldest first
	answerCount         uint8
	answerOffset        uint32

	unacked    bool  // requests are done that the peer has not been told of
	ackDue     bool  // and it waits for one of them
	listed     bool  // among the link's debtors
	reply      uint8 // the kind of packet to send after the answers, or 0
	replyCode  uint8
	refusedPSN uint32
}

// admitRequest acts on a packet from the requester, and reports whether its payload is wanted.
func (q *qp) admitRequest(h *header, n uint32) bool {
	in := &q.in
	in.refusing, in.attempt = false, h.attempt
	first := h.flags&flagFirst != 0
	if first && q.typ == driver.UC {
		in.expected = h.psn
	}
	switch {
	case q.dev.cut || h.psn != in.expected || first && q.exceedsPath(h.length):
		return q.refuse(kindLost, 0, h.psn)
	case first:
		if !q.beginRequest(h, n) {
			return false
		}
	case !in.active || h.length != in.offset:
		return q.reject(driver.StatusRemoteInvalidRequest)
	}
	if n > in.length-in.offset {
		return q.reject(driver.StatusRemoteInvalidRequest)
	}

	if among(in.op, opsSend) {
		if !q.rq.pd.gather(in.receive.sges, in.offset, n, driver.AccessLocalWrite) {
			return q.spoilReceive(driver.StatusLocalProtection, driver.StatusRemoteOperation)
		}
		return true
	}
	memory, ok := q.remote(in.key, in.addr, uint64(in.length), driver.AccessRemoteWrite)
	if !ok {
		return q.reject(driver.StatusRemoteAccess)
	}
	q.dev.spans = append(q.dev.spans[:0], memory[in.offset:in.offset+n])
	return true
}

// beginRequest starts a request, and reports whether it is a message whose payload is wanted.
func (q *qp) beginRequest(h *header, n uint32) bool {
	in, op := &q.in, driver.Op(h.kind)
	if in.active {
		q.dropMessage()
	}
	in.flags, in.length = h.flags, h.length
	switch {
	case int64(h.length) > q.dev.model.MaxMessage:
		return q.reject(driver.StatusRemoteInvalidRequest)
	case !among(op, opsPayload):
		if n > 0 || q.typ != driver.RC {
			return q.reject(driver.StatusRemoteInvalidRequest)
		}
		if status := q.perform(h); status != driver.StatusSuccess {
			return q.reject(status)
		}
		q.requestDone()
		return false
	case among(op, opsWrite) && q.attr.Access&driver.AccessRemoteWrite == 0:
		return q.reject(driver.StatusRemoteInvalidRequest)
	}

	if among(op, opsReceived) {
		if in.receive = q.rq.take(); in.receive == nil {
			return q.refuse(kindRNR, q.attr.MinRNRTimer, h.psn)
		}
		if op != driver.OpWriteImm && uint64(h.length) > in.receive.room {
			return q.spoilReceive(driver.StatusLocalLength, driver.StatusRemoteInvalidRequest)
		}
	}
	in.active, in.op, in.offset = true, op, 0
	in.imm, in.key, in.addr = h.imm, h.key, h.addr
	return true
}

func (q *qp) requestPlaced(n uint32) {
	in := &q.in
	if in.offset += n; in.offset < in.length {
		if s := q.rq.shared; s != nil && in.receive != nil && !in.holding {
			in.holding = true
			s.holders[q] = holding{}
		}
		return
	}
	in.active = false
	if in.receive != nil {
		e := entry{solicited: in.flags&flagSolicited != 0}
		e.wc.Op, e.wc.Length = driver.WCRecv, in.length
		switch in.op {
		case driver.OpSendImm:
			e.wc.Flags, e.wc.Imm = driver.WCHasImm, in.imm
		case driver.OpWriteImm:
			e.wc.Op, e.wc.Flags, e.wc.Imm = driver.WCRecvWriteImm, driver.WCHasImm, in.imm
		case driver.OpSendInvalidate:
			if !q.invalidate(in.key) {
				q.spoilReceive(driver.StatusRemoteInvalidRequest, driver.StatusRemoteInvalidRequest)
				return
			}
			e.wc.Flags, e.wc.Imm = driver.WCHasInvalidated, in.key
		}
		q.completeReceive(&e)
	}
	q.requestDone()
}

// requestDone moves on to the next PSN, and defers the ack if one is wanted.
func (q *qp) requestDone() {
	in, l := &q.in, q.link
	in.expected = (in.expected + 1) & psnMask
	if q.typ != driver.RC {
		return
	}
	in.unacked = true
	if in.flags&flagWantsAck != 0 {
		in.ackDue, q.dev.owing = true, true
		if !in.listed {
			in.listed = true
			l.debtors = append(l.debtors, q)
			l.wake()
		}
	}
	if in.listed {
		l.debt += 1 + int(in.length/debtBytes)
	}
}

// ackSent notes that a packet made by address has gone.
func (q *qp) ackSent() {
	if in := &q.in; in.unacked && in.answers == nil {
		in.unacked, in.ackDue = false, false
		if in.reply == kindAck {
			in.reply = 0
		}
	}
}

// perform carries out a request that has no payload.
func (q *qp) perform(h *header) driver.Status {
	op := driver.Op(h.kind)
	var need driver.Access
	length := uint64(8)
	switch {
	case h.kind == kindNop:
		return driver.StatusSuccess
	case !among(op, q.dev.model.operations(driver.RC, true)&^opsLocal),
		among(op, opsAnswered) && q.in.answerCount >= q.attr.MaxReadsIn:
		return driver.StatusRemoteInvalidRequest
	case op == driver.OpRead:
		need, length = driver.AccessRemoteRead, uint64(h.length)
	case op == driver.OpFlush:
		need, length = driver.Access(h.imm)&flushRights, h.operand
	case h.addr%8 != 0:
		return driver.StatusRemoteInvalidRequest
	case op == driver.OpAtomicWrite:
		need = driver.AccessRemoteWrite
	default:
		need = driver.AccessRemoteAtomic
	}
	if need == 0 || q.attr.Access&need != need {
		return driver.StatusRemoteInvalidRequest
	}
	memory, ok := q.remote(h.key, h.addr, length, need)
	if !ok {
		return driver.StatusRemoteAccess
	}

	switch op {
	case driver.OpRead:
		r := q.newAnswer(op, h.length)
		r.key, r.addr = h.key, h.addr
	case driver.OpFetchAdd:
		q.answerAtomic(op, word(memory).Add(h.operand)-h.operand)
	case driver.OpCompareSwap:
		old := word(memory).Load()
		for old == h.operand && !word(memory).CompareAndSwap(old, h.swap) {
			old = word(memory).Load()
		}
		q.answerAtomic(op, old)
	case driver.OpAtomicWrite:
		word(memory).Store(h.operand)
	case driver.OpFlush: // earlier writes are visible already
		if need&driver.AccessFlushPersistence != 0 && length > 0 && onPages(unix.SYS_MSYNC, memory, unix.MS_SYNC) != 0 {
			return driver.StatusRemoteOperation
		}
	}
	return driver.StatusSuccess
}

func (q *qp) newAnswer(op driver.Op, length uint32) *request {
	in, r := &q.in, q.dev.requests.get()
	r.next, r.op, r.psn, r.length = nil, op, in.expected, length
	if in.answers == nil {
		in.answers = r
	} else {
		in.lastAnswer.next = r
	}
	in.lastAnswer = r
	in.answerCount++
	in.flags &^= flagWantsAck // the answer says as much
	q.schedule(q.link)
	return r
}

func (q *qp) answerAtomic(op driver.Op, old uint64) {
	r := q.newAnswer(op, 8)
	r.data = binary.NativeEndian.AppendUint64(r.data[:0], old)
}

// sendAnswers sends for one turn, and reports whether it needs another.
func (q *qp) sendAnswers(l *link) (more bool) {
	d, in := q.dev, &q.in
	for end := l.sent + turnBytes; in.answers != nil; {
		if l.sent >= end {
			return true
		}
		r := in.answers
		memory, ok := r.data, true
		if r.op == driver.OpRead {
			memory, ok = q.remote(r.key, r.addr, uint64(r.length), driver.AccessRemoteRead)
		}
		if !ok { // the key has ended since the read arrived
			in.expected = r.psn
			q.dropAnswers()
			return q.reject(driver.StatusRemoteAccess)
		}
		n := min(r.length-in.answerOffset, l.step)
		d.spans = append(d.spans[:0], memory[in.answerOffset:in.answerOffset+n])
		h := q.address(kindAnswer)
		h.psn, h.length = r.psn, in.answerOffset
		if !l.send(int(n)) {
			return true
		}
		if in.answerOffset += n; in.answerOffset == r.length {
			q.popAnswer()
		}
	}
	return false
}

func (q *qp) popAnswer() {
	in := &q.in
	r := in.answers
	in.answers, in.answerOffset = r.next, 0
	in.answerCount--
	q.dev.freeRequest(r)
}

func (q *qp) dropAnswers() {
	for q.in.answers != nil {
		q.popAnswer()
	}
}

func (q *qp) replyHeader(kind uint8, psn uint32) *header {
	h := q.address(kind)
	h.attempt, h.code, h.psn = q.in.attempt, q.in.replyCode, psn
	return h
}

func (q *qp) sendReply(l *link) (sent bool) {
	q.replyHeader(q.in.reply, q.in.refusedPSN)
	if !l.send(0) {
		return false
	}
	q.in.reply = 0
	q.ackSent()
	return true
}

// refuse turns a request away, and with it the rest of its attempt. UC says nothing. Like reject
// and spoilReceive, it returns false, for the payload is not wanted.
func (q *qp) refuse(kind, code uint8, psn uint32) bool {
	q.dropMessage()
	if in := &q.in; q.typ == driver.RC {
		in.refusing, in.reply, in.replyCode, in.refusedPSN = true, kind, code, psn
		q.schedule(q.link)
	}
	return false
}

// reject refuses the current request for good, which ends an RC connection. Earlier reads are still
// answered.
func (q *qp) reject(status driver.Status) bool {
	q.refuse(kindError, uint8(status), q.in.expected)
	if q.typ == driver.RC && q.attr.State != driver.StateError {
		if status == driver.StatusRemoteAccess {
			q.raise(driver.EventQPAccessError)
		} else {
			q.raise(driver.EventQPRequestError)
		}
		q.enterError()
	}
	return false
}

// spoilReceive fails the current receive, and with it the queue pair.
func (q *qp) spoilReceive(local, remote driver.Status) bool {
	q.failReceive(local)
	q.refuse(kindError, uint8(remote), q.in.expected)
	q.enterError()
	return false
}

// abandon leaves the peer a last word, since it has no timer that would notice silence: how far its
// requests got, and which one will never be finished.
func (q *qp) abandon() {
	in, l := &q.in, q.link
	switch {
	case q.typ != driver.RC || l == nil:
	case in.answers != nil:
		in.expected = in.answers.psn
		l.notify(*q.replyHeader(kindLost, in.expected))
	case in.reply > kindAck:
		l.notify(*q.replyHeader(in.reply, in.refusedPSN))
	case in.active:
		l.notify(*q.replyHeader(kindLost, in.expected))
	case in.unacked:
		l.notify(*q.replyHeader(kindAck, 0))
	}
	q.dropAnswers()
	in.reply, in.active, in.unacked, in.ackDue = 0, false, false, false
}
