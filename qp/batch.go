package qp

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

var errAborted = errors.New("the batch was aborted")

// A Batch collects requests that are posted together. Its methods are those of [QP], but return no
// error: the first refusal aborts the batch, and is the error of [QP.Batch].
//
// A Batch is valid only within the function that it is passed to, and for one goroutine. Do not
// wait for its futures there, since nothing has been posted yet.
type Batch struct {
	qp     *QP
	srq    *SRQ // in place of qp
	err    error
	posted bool // all of it

	sends, recvs requestList
	sendWRs      []driver.SendWR
	recvWRs      []driver.RecvWR
	sges         []driver.SGE // what the work requests point into
	inline       []byte       // likewise
}

// A requestList is what a batch keeps for the requests of one direction.
type requestList struct {
	requests []verbs.Request
	placed   bool // whether slots have taken them over
}

// add reuses an earlier request's place, which holds nothing by now but room for blocks.
func (l *requestList) add(op driver.Op) *verbs.Request {
	request := extend(&l.requests)
	request.Op, request.Length = op, 0
	return request
}

// extend lengthens a list by one element, which is as its last user left it.
func extend[T any](list *[]T) *T {
	n := len(*list)
	if n < cap(*list) {
		*list = (*list)[:n+1]
	} else {
		*list = append(*list, *new(T))
	}
	return &(*list)[n]
}

// abandon ends the requests, unless slots have taken them over.
func (l *requestList) abandon(err error) {
	for i := 0; i < len(l.requests) && !l.placed; i++ {
		l.requests[i].Abandon(err)
	}
}

func (l *requestList) reset() { l.requests, l.placed = l.requests[:0], false }

var spareBatches = sync.Pool{New: func() any { return new(Batch) }}

func newBatch(q *QP, srq *SRQ) *Batch {
	b, _ := spareBatches.Get().(*Batch)
	b.qp, b.srq = q, srq
	return b
}

// end is deferred, so that a panic aborts the batch too.
func (b *Batch) end() {
	if !b.posted {
		err := cmp.Or(b.err, errAborted)
		b.sends.abandon(err)
		b.recvs.abandon(err)
	}
	b.sends.reset()
	b.recvs.reset()
	b.sendWRs, b.recvWRs, b.sges, b.inline = b.sendWRs[:0], b.recvWRs[:0], b.sges[:0], b.inline[:0]
	b.qp, b.srq, b.err, b.posted = nil, nil, nil, false
	spareBatches.Put(b)
}

func (b *Batch) refuse(op driver.Op, err error) {
	if err != nil {
		b.fail(op, err)
	}
}

func (b *Batch) fail(op driver.Op, err error) {
	if b.err == nil {
		b.err = fmt.Errorf("post %v: %w", op, err)
	}
}

// Batch calls build, and posts the requests that it adds with one doorbell for each direction,
// receives first.
//
// If build returns an error or panics, a request is refused, or the queue lacks room for them all,
// the batch is aborted: nothing is posted, no memory stays held, and its futures fail and need not
// be consumed. If the device takes only the first requests, those complete as usual and the rest
// fail. Either way Batch returns the error.
func (q *QP) Batch(build func(*Batch) error) error { return newBatch(q, nil).run(build) }

func (b *Batch) run(build func(*Batch) error) error {
	defer b.end()
	if err := build(b); err != nil {
		b.err = fmt.Errorf("%w: %s", errAborted, err.Error()) // wrapping a context's error would mislead Wait's caller
		return err
	}
	return b.post()
}

// postOne posts a batch of one request, and keeps its future unless that fails.
func (b *Batch) postOne(future cq.Future) (cq.Future, error) {
	err := b.post()
	if err != nil && !future.IsZero() {
		future.Discard()
		return cq.Future{}, err
	}
	return future, err
}

func (b *Batch) post() error {
	if b.err == nil && b.srq != nil {
		b.err = b.srq.post(b)
	} else if b.err == nil {
		b.err = b.qp.post(b)
	}
	b.posted = b.err == nil
	return b.err
}

// post locks the directions that b has requests for, and the send queue for an empty batch.
func (q *QP) post(b *Batch) (err error) {
	switch {
	case len(b.recvWRs) == 0:
		q.send.mu.Lock()
		err = q.postLocked(b)
		q.send.mu.Unlock()
	case len(b.sendWRs) == 0:
		q.recv.mu.Lock()
		err = q.postLocked(b)
		q.recv.mu.Unlock()
	default:
		q.change(func() { err = q.postLocked(b) })
	}
	return err
}

func (q *QP) postLocked(b *Batch) (err error) {
	sending, receiving := len(b.sendWRs) > 0, len(b.recvWRs) > 0
	if err := q.checkState(sending); err != nil {
		return err
	}
	if receiving {
		err = b.recvs.occupy(q.recv.slots, "RecvDepth")
	}
	if sending && err == nil {
		if err = b.sends.occupy(q.send.slots, "SendDepth"); err != nil {
			b.recvs.withdraw(q.recv.slots, 0, err)
		}
	}
	if receiving && err == nil {
		if err = b.postRecvs(q.raw, q.recv.slots); err != nil {
			b.sends.withdraw(q.send.slots, 0, err)
		}
	}
	if sending && err == nil {
		err = q.postSends(b)
	}
	if err != nil && errors.Is(err, driver.ErrDoorbell) {
		q.monitor.Fail(err)
	}
	return err
}

func (q *QP) checkState(sending bool) error {
	if q.owner != q {
		return errClosed
	}
	if cause := q.monitor.Err(); cause != nil {
		return fmt.Errorf("the queue pair has stopped: %w", cause)
	}
	if q.state == StateReset || sending && q.state != StateRTS {
		return fmt.Errorf("the queue pair is not connected: its state is %v", q.state)
	}
	return nil
}

// occupy gives every request a slot, or none.
func (l *requestList) occupy(work *verbs.WorkQueue, field string) (err error) {
	if len(l.requests) > work.Depth {
		return fmt.Errorf("a batch of %d requests can never fit: %s is %d", len(l.requests), field, work.Depth)
	}
	err = work.Add(l.requests)
	l.placed = err == nil
	return err
}

// withdraw fails the requests after those that the device took.
func (l *requestList) withdraw(work *verbs.WorkQueue, taken int, err error) {
	if l.placed {
		work.Withdraw(l.requests[taken:], err)
	}
}

type receiver interface {
	PostRecv([]driver.RecvWR) (int, error)
}

func (b *Batch) postRecvs(to receiver, work *verbs.WorkQueue) error {
	for i := range b.recvWRs {
		b.recvWRs[i].ID = b.recvs.requests[i].ID
	}
	taken, err := to.PostRecv(b.recvWRs)
	if err != nil {
		err = fmt.Errorf("the device took %d of %d receives: %w", taken, len(b.recvWRs), err)
		b.recvs.withdraw(work, taken, err)
	}
	return err
}

func (q *QP) postSends(b *Batch) error {
	for i := range b.sendWRs {
		b.sendWRs[i].ID = b.sends.requests[i].ID
	}
	b.sendWRs[len(b.sendWRs)-1].Flags |= driver.Signaled
	taken, err := q.raw.PostSend(b.sendWRs)
	if err != nil {
		err = fmt.Errorf("the device took %d of %d requests: %w", taken, len(b.sendWRs), err)
		b.sends.withdraw(q.send.slots, taken, err)
	}
	return err
}
