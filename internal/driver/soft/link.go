//go:build linux

package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/race"
)

// A wire carries a link's packets, reliably and in order.
type wire interface {
	// send copies a packet with n bytes of payload. If there is no room it returns false, and sees
	// to it that the link is woken when there is.
	send(h *header, payload [][]byte, n int) bool
	// flush ends a run of sends, and puts what is left of them on its way.
	flush()
	// receive delivers what has arrived, within the device's budget, and reports whether more has.
	// It ends the link when the peer has gone and everything is delivered.
	receive() (more bool)
	// doze asks to be woken for the next arrival, and reports whether something has arrived already.
	doze() (pending bool)
	// unused says that the link's last local user has gone.
	unused()
	close()
}

const (
	// turnBytes is what a queue pair sends before the next one has its turn.
	turnBytes = 32 << 10
	// packetCost is what a packet counts for in a budget of bytes, beyond its payload.
	packetCost = 128
	// Deferred acks are sent when their debt reaches this. A request adds 1, and 1 more for each
	// debtBytes of its length; a poll adds 1.
	maxDebt   = 16
	debtBytes = 4 << 10
	// The most notices that wait on a ring and on a stream. Beyond that the peer is not reading.
	ringNotices   = 1 << 16
	streamNotices = 16
)

// A link leads to another context, and is shared by all the queue pairs that talk to it.
type link struct {
	dev    *Device
	wire   wire
	step   uint32 // the most payload in a packet
	stream bool

	hot    bool // scanned by polls
	listed bool // in dev.hot, which a link leaves a little after it cools
	used   bool // since the last sweep
	full   bool // the last send found no room
	jammed bool // datagrams have waited too long for room, and are dropped until there is some
	sent   int  // bytes, in this transmit
	err    error

	firstSender, lastSender *qp      // have something to send
	notices                 []header // replies on behalf of queue pairs that cannot send their own
	debtors                 []*qp    // may owe an ack
	debt                    int

	qps     []*qp
	users   int // queue pairs and address handles
	gid     driver.GID
	domains map[*pd]int // that have address handles for a stream
}

func (l *link) wake() {
	l.used = true
	if l.hot || l.err != nil {
		return
	}
	l.hot = true
	if !l.listed {
		l.listed = true
		l.dev.hot = append(l.dev.hot, l)
	}
}

func (l *link) cool() { l.hot, l.dev.cooled = false, true }

func (l *link) hasOutput() bool { return l.firstSender != nil || len(l.notices) > 0 }

// pump is a link's turn in a poll. It reports whether the link could go on.
func (l *link) pump() (more bool) {
	if len(l.debtors) > 0 {
		if l.debt++; l.debt >= maxDebt {
			l.releaseAcks()
			l.transmit(pollBytes)
		}
	}
	if !l.dev.deaf {
		more = l.wire.receive()
	}
	if l.hasOutput() {
		more = l.transmit(pollBytes) || more
	}
	if l.stream && !more && len(l.debtors) == 0 {
		l.cool()
	}
	return more
}

// send sends the device's outgoing header, with the n bytes in its spans. An ended link takes
// everything and delivers nothing.
func (l *link) send(n int) bool {
	d := l.dev
	if l.err == nil && (d.switches.stalled || !l.wire.send(&d.tx, d.spans, n)) {
		l.full = true
		return false
	}
	l.sent += n + packetCost
	d.moved = true
	return true
}

// transmit sends about budget bytes at most, and reports whether it could have sent more.
func (l *link) transmit(budget int) (more bool) {
	l.full, l.sent = false, 0
	for len(l.notices) > 0 && !l.full {
		if l.dev.tx = l.notices[0]; l.send(0) {
			if l.notices = l.notices[1:]; len(l.notices) == 0 {
				l.notices = nil
			}
		}
	}
	for l.firstSender != nil && !l.full && l.sent < budget {
		q, before := l.firstSender, l.sent
		l.firstSender, q.nextSender, q.queuedOn = q.nextSender, nil, nil
		if q.turn(l) && q.queuedOn == nil {
			// One that found no room keeps its place, or small packets could shut out large ones.
			l.enqueue(q, l.sent == before)
		}
	}
	if l.err == nil {
		l.wire.flush()
	}
	return l.firstSender != nil && !l.full
}

func (l *link) enqueue(q *qp, atFront bool) {
	q.queuedOn = l
	switch {
	case l.firstSender == nil:
		l.firstSender, l.lastSender = q, q
	case atFront:
		l.firstSender, q.nextSender = q, l.firstSender
	default:
		l.lastSender.nextSender, l.lastSender = q, q
	}
}

// schedule gives the queue pair a turn in the link's next transmit.
func (q *qp) schedule(l *link) {
	if q.queuedOn == nil {
		l.enqueue(q, false)
	}
	l.wake()
}

func (q *qp) unschedule() {
	l := q.queuedOn
	if l == nil {
		return
	}
	var before *qp
	at := &l.firstSender
	for *at != q {
		before, at = *at, &(*at).nextSender
	}
	*at, q.nextSender, q.queuedOn = q.nextSender, nil, nil
	if l.lastSender == q {
		l.lastSender = before
	}
}

// turn sends some of what the queue pair has, and reports whether it needs another turn.
func (q *qp) turn(l *link) (more bool) {
	if q.typ == driver.UD {
		return q.sendDatagrams(l)
	}
	if q.in.answers != nil {
		more = q.sendAnswers(l)
	}
	if q.out.next != nil {
		more = q.sendRequests(l) || more
	}
	if q.in.reply != 0 && q.in.answers == nil {
		more = !q.sendReply(l) || more
	}
	return more
}

// notify queues a reply that no queue pair will send.
func (l *link) notify(h header) {
	most := ringNotices
	if l.stream {
		most = streamNotices
	}
	if last := len(l.notices) - 1; last >= 0 {
		// The requester heeds only the first refusal of an attempt.
		p := &l.notices[last]
		repeat := p.kind == kindLost && p.dest == h.dest && p.source == h.source && p.attempt == h.attempt
		if repeat || last+1 == most {
			return
		}
	}
	if l.err == nil {
		l.notices = append(l.notices, h)
		l.wake()
		l.dev.unsettled = true
	}
}

// releaseAcks schedules the deferred acks that no other packet has carried.
func (l *link) releaseAcks() {
	for i, q := range l.debtors {
		l.debtors[i] = nil
		if q.link != l {
			continue
		}
		if q.in.listed = false; q.in.ackDue && q.in.reply == 0 {
			q.in.reply = kindAck
			q.schedule(l)
		}
	}
	l.debtors, l.debt = l.debtors[:0], 0
}

// find returns the queue pair that a packet names, if it is connected to the packet's sender.
func (l *link) find(h *header) *qp {
	q := l.dev.qps[h.dest]
	if q == nil || q.link == nil {
		return nil
	}
	// Two contexts that dialled each other at once have two rings, and each sends on its own.
	if q.link != l && (l.stream || q.link.stream || q.link.gid != l.gid) {
		return nil
	}
	if q.attr.DestQP != h.source || (q.typ == driver.RC) != (h.flags&flagReliable != 0) {
		return nil
	}
	return q
}

// admit acts on the header of a packet with n bytes of payload. If it returns a queue pair, the
// device's spans say where the payload goes.
func (l *link) admit(h *header, n int) *qp {
	q := l.find(h)
	if q != nil && h.flags&flagHasAck != 0 && h.ack != q.out.headPSN {
		q.acknowledged(h.ack)
	}
	switch {
	case h.kind >= kindAnswer:
		if q != nil && q.out.head != nil && q.typ == driver.RC && q.admitReply(h, uint32(n)) {
			return q
		}
	case q != nil && q.in.refusing && q.in.attempt == h.attempt:
	case q != nil && q.receiving():
		if q.admitRequest(h, uint32(n)) {
			return q
		}
	case h.flags&flagReliable != 0:
		l.notify(header{kind: kindLost, flags: flagReliable, attempt: h.attempt, dest: h.source, source: h.dest, psn: h.psn})
	}
	return nil
}

func (l *link) deliver(h *header, payload []byte) {
	race.Received()
	l.used, l.dev.moved = true, true
	if h.kind == kindDatagram {
		l.deliverDatagram(h, payload)
	} else if q := l.admit(h, len(payload)); q != nil {
		scatter(l.dev.spans, payload)
		l.dev.placed.fence()
		if n := uint32(len(payload)); h.kind == kindAnswer {
			q.answerPlaced(n)
		} else {
			q.requestPlaced(n)
		}
	}
}

// attach hands the caller's use of the link to q.
func (l *link) attach(q *qp) {
	q.link, q.linkIndex = l, len(l.qps)
	l.qps = append(l.qps, q)
}

func (l *link) detach(q *qp) {
	last := len(l.qps) - 1
	moved := l.qps[last]
	l.qps[q.linkIndex], moved.linkIndex = moved, q.linkIndex
	l.qps[last], l.qps = nil, l.qps[:last]
	q.link = nil
	if l.hasOutput() && l.transmit(pollBytes) { // its last ack
		l.dev.kick()
	}
	l.release()
}

func (l *link) release() {
	if l.users--; l.users == 0 && l.err == nil {
		l.wire.unused()
	}
}

// end frees what the link holds, and fails whatever waits for it.
func (l *link) end(reason error) {
	if l.err != nil {
		return
	}
	l.err = reason
	l.wire.close()
	l.cool()
	l.notices, l.debtors = nil, nil
	for _, q := range l.qps {
		if l.stream {
			q.fatal()
		} else if q.typ == driver.RC && q.out.head != nil {
			q.losePeer()
		}
	}
	for l.firstSender != nil {
		l.transmit(pollBytes)
	}
}
