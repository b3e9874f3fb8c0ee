//go:build linux

package soft

import (
	"fmt"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// A receive is a posted receive request.
type receive struct {
	next *receive
	id   uint64
	room uint64
	sges []driver.SGE
	one  [1]driver.SGE // backs sges until it grows
}

// A recvQueue is the receive queue of a queue pair, or a shared one.
type recvQueue struct {
	head, tail    *receive
	posted        int // in the list
	slots         slots
	depth, maxSGE int
	pd            *pd
	shared        *srq
}

func (rq *recvQueue) post(wrs []driver.RecvWR) (int, error) {
	d := rq.pd.dev
	for i := range wrs {
		wr := &wrs[i]
		if len(wr.SGEs) > rq.maxSGE {
			return i, invalid("a receive has %d SGEs, and the queue takes %d", len(wr.SGEs), rq.maxSGE)
		}
		if rq.slots.used == rq.depth {
			return i, fmt.Errorf("all %d slots of the receive queue are taken: %w", rq.depth, syscall.ENOMEM)
		}
		rq.slots.used++
		r := d.receives.get()
		if r.sges == nil {
			r.sges = r.one[:]
		}
		r.id, r.room, r.sges = wr.ID, 0, r.sges[:0]
		for _, sge := range wr.SGEs {
			r.sges = append(r.sges, sge)
			r.room += uint64(sge.Length)
		}
		if rq.shared != nil || rq.head == nil {
			rq.pushFront(r) // the buffer posted last is the likeliest to be in the cache
		} else {
			r.next, rq.tail.next, rq.tail = nil, r, r
			rq.posted++
		}
	}
	return len(wrs), nil
}

func (rq *recvQueue) pushFront(r *receive) {
	if r.next = rq.head; r.next == nil {
		rq.tail = r
	}
	rq.head = r
	rq.posted++
}

func (rq *recvQueue) take() *receive {
	s := rq.shared
	if rq.head == nil && s != nil {
		s.reclaim()
	}
	r := rq.head
	if r == nil {
		return nil
	}
	rq.head = r.next
	rq.posted--
	if s != nil && rq.posted < s.limit {
		s.limit = 0
		rq.pd.dev.raise(driver.Event{Type: driver.EventSRQLimit, Tag: s.tag})
	}
	return r
}

func (d *Device) showReceives(wrs []driver.RecvWR) {
	if d.faults != nil {
		for _, wr := range wrs {
			d.faults.showPost(driver.OpRecv, wr.SGEs)
		}
	}
}

func (q *qp) PostRecv(wrs []driver.RecvWR) (int, error) {
	d := q.dev
	d.showReceives(wrs)
	if err := d.begin(CallPostRecv); err != nil {
		return 0, err
	}
	defer d.finish(CallPostRecv)
	switch {
	case q.closed:
		return 0, d.rejected(errClosed)
	case q.rq.shared != nil:
		return 0, d.rejected(invalid("the queue pair takes its receives from a shared queue"))
	case q.attr.State == driver.StateReset, q.refusesLatePosts():
		return 0, d.rejected(invalid("cannot post a receive in state %v", q.attr.State))
	}
	if q.typ != driver.RC && q.rq.head == nil {
		d.catchUp() // what came while nothing was posted is lost
	}
	n, err := q.rq.post(wrs)
	if q.attr.State == driver.StateError {
		q.flushReceives()
	}
	return n, d.rejected(err)
}

// completeReceive finishes the receive that the queue pair holds.
func (q *qp) completeReceive(e *entry) {
	r := q.letGo()
	e.wc.ID, e.wc.QP, e.slots, e.frees = r.id, q.num, &q.rq.slots, 1
	q.recvCQ.complete(e, RecvCompletions)
	q.dev.receives.put(r)
	q.dev.budget--
}

func (q *qp) failReceive(status driver.Status) {
	q.completeReceive(&entry{wc: driver.WC{Status: status, Op: driver.WCRecv}})
}

func (q *qp) flushReceives() {
	switch {
	case q.in.receive == nil:
	case q.rq.shared != nil && q.dev.model.Attr.Quirks.Has(driver.QuirkLosesSRQReceives):
		q.dev.receives.put(q.letGo())
		q.rq.slots.used--
	default:
		q.failReceive(driver.StatusFlushed)
	}
	for q.rq.shared == nil && q.rq.head != nil {
		q.in.receive = q.rq.take()
		q.failReceive(driver.StatusFlushed)
	}
}

// dropMessage forgets the message that is arriving, and returns its receive to the queue.
func (q *qp) dropMessage() {
	q.in.active = false
	if q.in.receive != nil {
		q.rq.pushFront(q.letGo())
	}
}

func (q *qp) letGo() *receive {
	r := q.in.receive
	q.in.receive = nil
	if q.in.holding {
		q.in.holding = false
		delete(q.rq.shared.holders, q)
	}
	return r
}

type srq struct {
	queue   recvQueue
	limit   int
	holders map[*qp]holding // of a receive, for a message that has partly arrived
	tag     uint32
	users   int
	locked  uint64
	item    *track.Item
	closed  bool
}

// holding is how far a message had come when that was last seen to change.
type holding struct {
	offset uint32
	since  time.Duration
}

// stallLimit is how long a message may stand still and keep a receive that others need.
const stallLimit = 250 * time.Millisecond

// reclaim takes back the receives of stalled messages, which their senders must then repeat.
func (s *srq) reclaim() {
	if len(s.holders) == 0 {
		return
	}
	d := s.queue.pd.dev
	now := d.now()
	for q, seen := range s.holders {
		if seen.since == 0 || seen.offset != q.in.offset {
			s.holders[q] = holding{q.in.offset, now}
		} else if now-seen.since > stallLimit {
			q.refuse(kindRNR, q.attr.MinRNRTimer, q.in.expected)
			d.unsettled = true
		}
	}
}

func (p *pd) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	d := p.dev
	if err := p.begin(CallCreateSRQ); err != nil {
		return nil, err
	}
	defer d.finish(CallCreateSRQ)
	if d.model.Attr.MaxSRQDepth == 0 {
		return nil, unsupported("shared receive queues")
	}
	err := checkLimits(
		limit{"the SRQ's depth", config.Depth, 1, d.model.Attr.MaxSRQDepth},
		limit{"the SRQ's number of SGEs", config.MaxSGE, 0, d.model.Attr.MaxSRQSGE})
	if err != nil {
		return nil, err
	}
	s := &srq{tag: config.Tag, holders: make(map[*qp]holding), locked: wholePages(config.Depth * 32)}
	s.queue = recvQueue{depth: config.Depth, maxSGE: max(config.MaxSGE, 1), pd: p, shared: s}
	if err := d.faults.lock(s.locked); err != nil {
		return nil, err
	}
	p.users++
	s.item = track.Begin("shared receive queue")
	return s, nil
}

func (s *srq) Depth() int { return s.queue.depth }

func (s *srq) PostRecv(wrs []driver.RecvWR) (n int, err error) {
	d := s.queue.pd.dev
	d.showReceives(wrs)
	if err := d.begin(CallPostRecv); err != nil {
		return 0, err
	}
	if err = errClosed; !s.closed {
		n, err = s.queue.post(wrs)
	}
	d.finish(CallPostRecv)
	return n, d.rejected(err)
}

func (s *srq) SetLimit(low int) error {
	d := s.queue.pd.dev
	if err := d.begin(CallModify); err != nil {
		return err
	}
	defer d.finish(CallModify)
	if err := checkLimits(limit{"the SRQ's limit", low, 0, s.queue.depth}); err != nil {
		return err
	}
	s.limit = low
	return nil
}

func (s *srq) Close() error {
	d := s.queue.pd.dev
	d.mu.Lock()
	defer d.unlock()
	if s.closed {
		return errClosed
	}
	if s.users > 0 {
		return inUse("shared receive queue is still used by %d queue pairs", s.users)
	}
	s.closed = true
	d.dropEvents(func(e driver.Event) bool { return e.Type == driver.EventSRQLimit && e.Tag == s.tag })
	d.faults.unlock(s.locked)
	s.queue.pd.users--
	s.item.End()
	return nil
}
