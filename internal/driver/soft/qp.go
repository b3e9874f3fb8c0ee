//go:build linux

package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// Queue pair numbers, like PSNs, have 24 bits. As on a NIC, the lowest and the highest are reserved.
const (
	firstQP     = 0x11
	multicastQP = psnMask
)

type qp struct {
	dev            *Device
	pd             *pd
	sendCQ, recvCQ *cq
	rq             *recvQueue
	num            uint32
	typ            driver.QPType
	extended       bool
	closed         bool
	raised         bool // an async event has named it
	allowed        uint32

	link       *link // to the peer of an RC or UC queue pair, from RTR on
	linkIndex  int   // in link.qps
	queuedOn   *link // among whose senders it waits
	nextSender *qp

	out  requester
	in   responder
	attr driver.QPAttr
	caps driver.QPCaps

	windows, groups int
	locked          uint64
	item            *track.Item
}

func (p *pd) CreateQP(config driver.QPConfig) (driver.QP, error) {
	d := p.dev
	if err := p.begin(CallCreateQP); err != nil {
		return nil, err
	}
	defer d.finish(CallCreateQP)
	if err := d.model.Attr.CheckQP(config); err != nil {
		return nil, err
	}
	q := &qp{dev: d, pd: p, typ: config.Type, extended: config.Extended, caps: config.Caps}
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	shared, _ := config.SRQ.(*srq)
	if config.SRQ != nil {
		if shared == nil || shared.queue.pd.dev != d || shared.closed {
			return nil, invalid("the shared receive queue is not an open one of this context")
		}
		q.rq, q.caps.RecvDepth, q.caps.RecvSGE = &shared.queue, 0, 0
	}
	if err := q.checkConfig(); err != nil {
		return nil, err
	}
	q.locked = wholePages(q.caps.SendDepth*128 + q.caps.RecvDepth*32)
	if err := d.faults.lock(q.locked); err != nil {
		return nil, err
	}

	q.allowed = d.model.operations(q.typ, q.extended)
	q.newQueues()
	q.num = d.freeQPNumber()
	d.qps[q.num] = q
	q.countUse(1)
	q.item = track.Begin("queue pair")
	return q, nil
}

func (q *qp) checkConfig() error {
	d := q.dev
	attr := &d.model.Attr
	open := func(c *cq) bool { return c != nil && c.dev == d && !c.closed }
	switch {
	case q.typ != driver.RC && q.typ != driver.UC && q.typ != driver.UD:
		return invalid("queue pair type %v", q.typ)
	case !open(q.sendCQ) || !open(q.recvCQ):
		return invalid("a queue pair needs two open completion queues of its own context")
	case q.typ == driver.UC && q.rq != nil:
		return invalid("a UC queue pair cannot use a shared receive queue")
	case q.extended && !d.model.has(driver.CapExtendedQP):
		return unsupported(driver.CapExtendedQP)
	case len(d.qps) >= min(attr.MaxQP, multicastQP-firstQP):
		return fmt.Errorf("the device's %d queue pairs are all in use: %w", len(d.qps), syscall.ENOMEM)
	}
	return checkLimits(
		limit{"the send depth", q.caps.SendDepth, 0, attr.MaxQPDepth},
		limit{"the receive depth", q.caps.RecvDepth, 0, attr.MaxQPDepth},
		limit{"the number of send SGEs", q.caps.SendSGE, 0, attr.MaxSGE},
		limit{"the number of receive SGEs", q.caps.RecvSGE, 0, attr.MaxSGE},
		limit{"the inline size", q.caps.Inline, 0, d.model.MaxInline})
}

// newQueues gives the queue pair empty queues, whose slots its old completions cannot free.
func (q *qp) newQueues() {
	q.out = requester{slots: new(slots), attempt: q.out.attempt + 1}
	q.in = responder{}
	if q.rq == nil || q.rq.shared == nil {
		q.rq = &recvQueue{depth: q.caps.RecvDepth, maxSGE: q.caps.RecvSGE, pd: q.pd}
	}
}

func (q *qp) countUse(delta int) {
	q.pd.users += delta
	q.sendCQ.users += delta
	q.recvCQ.users += delta
	if s := q.rq.shared; s != nil {
		s.users += delta
	}
}

func (d *Device) freeQPNumber() uint32 {
	if d.model.ReuseQPNumbers {
		d.lastQP = 0
	}
	for {
		if d.lastQP++; d.lastQP < firstQP || d.lastQP >= multicastQP {
			d.lastQP = firstQP
		}
		if d.qps[d.lastQP] == nil {
			return d.lastQP
		}
	}
}

func (q *qp) Num() uint32         { return q.num }
func (q *qp) Caps() driver.QPCaps { return q.caps }
func (q *qp) Extended() bool      { return q.extended }

func (q *qp) Query() (driver.QPAttr, error) {
	if err := q.dev.begin(CallQuery); err != nil {
		return driver.QPAttr{}, err
	}
	defer q.dev.finish(CallQuery)
	if q.closed {
		return driver.QPAttr{}, errClosed
	}
	return q.attr, nil
}

func (q *qp) receiving() bool {
	return q.attr.State >= driver.StateRTR && q.attr.State != driver.StateError
}

func (q *qp) refusesLatePosts() bool {
	return q.attr.State == driver.StateError && q.dev.model.Attr.Quirks.Has(driver.QuirkRefusesLatePosts)
}

func (q *qp) raise(event driver.EventType) {
	q.raised = true
	q.dev.raise(driver.Event{Type: event, QP: q.num})
}

// fatal stops the queue pair for a reason that no completion reports.
func (q *qp) fatal() {
	if q.attr.State != driver.StateError {
		q.raise(driver.EventQPFatal)
		q.stop()
	}
}

// stop moves the queue pair to the error state, and answers its peer no more.
func (q *qp) stop() {
	q.abandon()
	q.enterError()
}

func (q *qp) enterError() {
	if q.attr.State == driver.StateError {
		return
	}
	q.attr.State = driver.StateError
	q.in.active = false
	q.flushSends()
	q.flushReceives()
	if q.rq.shared != nil && !q.dev.model.NoLastWQEReached {
		q.dev.draining = append(q.dev.draining, q)
		q.dev.announceDrained()
	}
}

// reset forgets every request without a completion, and lets go of the link.
func (q *qp) reset() {
	d := q.dev
	q.abandon()
	q.dropMessage()
	q.stopTimer()
	q.unschedule()
	for q.out.head != nil {
		d.freeRequest(q.out.pop())
	}
	if l := q.link; l != nil {
		l.detach(q)
	}
	if d.model.PurgeCompletions {
		q.sendCQ.purge(q.num)
		q.recvCQ.purge(q.num)
	}
	q.attr = driver.QPAttr{}
}

func (q *qp) Close() error {
	d := q.dev
	d.mu.Lock()
	defer d.unlock()
	switch {
	case q.closed:
		return errClosed
	case q.windows > 0:
		return inUse("queue pair still has %d windows bound", q.windows)
	case q.groups > 0:
		return inUse("queue pair is still in %d multicast groups", q.groups)
	}
	q.closed = true
	q.reset()
	if q.raised {
		d.dropEvents(func(e driver.Event) bool { return e.QP == q.num })
	}
	delete(d.qps, q.num)
	q.countUse(-1)
	d.faults.unlock(q.locked)
	q.item.End()
	return nil
}
