package qp

import (
	"errors"
	"fmt"
	"slices"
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
	qp  *QP
	srq *SRQ // in place of qp
	err error

	sends, recvs requestList
	sendWRs      []driver.SendWR
	recvWRs      []driver.RecvWR
	sges         []driver.SGE // what the work requests point into
	inline       []byte       // likewise
}

type requestList struct {
	requests []verbs.Request
	ids      []uint64
}

// add keeps the room that an earlier request in the same place had for its blocks.
func (l *requestList) add(op driver.Op) *verbs.Request {
	l.requests = slices.Grow(l.requests, 1)[:len(l.requests)+1]
	request := &l.requests[len(l.requests)-1]
	*request = verbs.Request{Op: op, Blocks: request.Blocks[:0]}
	return request
}

// end abandons the requests that no slot has taken over.
func (l *requestList) end(err error) {
	for i := range l.requests[len(l.ids):] {
		l.requests[len(l.ids)+i].Abandon(err)
	}
	l.requests, l.ids = l.requests[:0], l.ids[:0]
}

var spareBatches = sync.Pool{New: func() any { return new(Batch) }}

func newBatch(q *QP, srq *SRQ) *Batch {
	b, _ := spareBatches.Get().(*Batch)
	b.qp, b.srq = q, srq
	return b
}

// end is deferred, so that a panic aborts the batch too.
func (b *Batch) end() {
	if b.err == nil {
		b.err = errAborted
	}
	b.sends.end(b.err)
	b.recvs.end(b.err)
	clear(b.sendWRs)
	b.sendWRs, b.recvWRs, b.sges, b.inline = b.sendWRs[:0], b.recvWRs[:0], b.sges[:0], b.inline[:0]
	b.qp, b.srq, b.err = nil, nil, nil
	spareBatches.Put(b)
}

func (b *Batch) refuse(op driver.Op, err error) {
	if err != nil && b.err == nil {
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
	return b.err
}

func (q *QP) post(b *Batch) error {
	if len(b.recvWRs) > 0 {
		q.recv.mu.Lock()
		defer q.recv.mu.Unlock()
	}
	if len(b.sendWRs) > 0 || len(b.recvWRs) == 0 {
		q.send.mu.Lock()
		defer q.send.mu.Unlock()
	}
	if err := q.checkState(len(b.sendWRs) > 0); err != nil {
		return err
	}
	if err := b.recvs.occupy(q.recv.slots, "RecvDepth"); err != nil {
		return err
	}
	if err := b.sends.occupy(q.send.slots, "SendDepth"); err != nil {
		b.recvs.withdraw(q.recv.slots, 0, err)
		return err
	}
	err := b.postRecvs(q.raw, q.recv.slots)
	if err != nil {
		b.sends.withdraw(q.send.slots, 0, err)
	} else {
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
	if len(l.requests) == 0 {
		return nil
	}
	if len(l.requests) > work.Depth {
		return fmt.Errorf("a batch of %d requests can never fit: %s is %d", len(l.requests), field, work.Depth)
	}
	l.ids, err = work.Add(l.requests, l.ids)
	return err
}

// withdraw fails the requests after those that the device took.
func (l *requestList) withdraw(work *verbs.WorkQueue, taken int, err error) {
	if taken < len(l.ids) {
		work.Withdraw(l.ids[taken:], err)
	}
}

type receiver interface {
	PostRecv([]driver.RecvWR) (int, error)
}

func (b *Batch) postRecvs(to receiver, work *verbs.WorkQueue) error {
	if len(b.recvWRs) == 0 {
		return nil
	}
	for i, id := range b.recvs.ids {
		b.recvWRs[i].ID = id
	}
	taken, err := to.PostRecv(b.recvWRs)
	if err != nil {
		err = fmt.Errorf("the device took %d of %d receives: %w", taken, len(b.recvWRs), err)
		b.recvs.withdraw(work, taken, err)
	}
	return err
}

func (q *QP) postSends(b *Batch) error {
	if len(b.sendWRs) == 0 {
		return nil
	}
	for i, id := range b.sends.ids {
		b.sendWRs[i].ID = id
	}
	b.sendWRs[len(b.sendWRs)-1].Flags |= driver.Signaled
	taken, err := q.raw.PostSend(b.sendWRs)
	if err != nil {
		err = fmt.Errorf("the device took %d of %d requests: %w", taken, len(b.sendWRs), err)
		b.sends.withdraw(q.send.slots, taken, err)
	}
	return err
}
