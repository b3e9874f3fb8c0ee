package verbs

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// ErrFull means that a work queue has no slot free.
var ErrFull = errors.New("the work queue is full")

// A WorkQueue counts the slots of a send queue, a receive queue or a shared receive queue, and
// keeps its requests in the order of their posting. Its CQ's lock guards it.
type WorkQueue struct {
	CQ    *CQ
	Depth int

	monitor     *Monitor
	first, last *slot
	count       int
	room        completion.Cond
}

// NewWorkQueue reserves an entry of c for each of depth requests.
func (c *CQ) NewWorkQueue(depth int) (*WorkQueue, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.errLocked(); err != nil {
		return nil, err
	}
	if free := c.entries - c.reserved; depth > free {
		return nil, fmt.Errorf("a queue %d deep could overrun its completion queue, where %d of %d entries are "+
			"unreserved; use a larger completion queue or another one", depth, free, c.entries)
	}
	w := &WorkQueue{CQ: c, Depth: depth}
	c.reserved += depth
	c.queues[w] = struct{}{}
	return w, nil
}

// ReportTo names the monitor of the queue's owner.
func (w *WorkQueue) ReportTo(m *Monitor) {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	w.monitor = m
}

// Close gives back the reservation of an empty queue.
func (w *WorkQueue) Close() {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	w.CQ.reserved -= w.Depth
	delete(w.CQ.queues, w)
}

// Add gives each request a slot, and stores its wr_id in it. It takes all of them or none. Calls
// for one queue are serialised, together with the posts that follow them.
func (w *WorkQueue) Add(requests []Request) error {
	c := w.CQ
	c.mu.Lock()
	if len(requests) > w.Depth-w.count || c.unusable() {
		if err := w.makeRoom(len(requests)); err != nil {
			c.mu.Unlock()
			return err
		}
	}
	for i := range requests {
		s := c.occupy(&requests[i])
		s.queue, s.prev, s.next = w, w.last, nil
		if w.last != nil {
			w.last.next = s
		} else {
			w.first = s
		}
		w.last = s
		requests[i].ID = s.id()
	}
	w.count += len(requests)
	c.mu.Unlock()
	return nil
}

// makeRoom tries to free slots for n requests, and says why they cannot be added.
func (w *WorkQueue) makeRoom(n int) error {
	if n > w.Depth-w.count {
		w.CQ.mu.Unlock()
		w.CQ.queue.Drain() // nobody may have polled lately
		w.CQ.mu.Lock()
	}
	if n > w.Depth-w.count {
		return ErrFull
	}
	return w.CQ.errLocked()
}

// Withdraw fails requests that were added, but that the device did not take.
func (w *WorkQueue) Withdraw(requests []Request, err error) {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	for i := range requests {
		if s := w.CQ.lookup(requests[i].ID); s != nil {
			s.Abandon(err)
			w.remove(s)
		}
	}
}

func (w *WorkQueue) remove(s *slot) {
	if s.prev != nil {
		s.prev.next = s.next
	} else {
		w.first = s.next
	}
	if s.next != nil {
		s.next.prev = s.prev
	} else {
		w.last = s.prev
	}
	w.count--
	w.CQ.vacate(s)
	w.room.Broadcast()
}

func (w *WorkQueue) finish(s *slot, result *completion.Result) {
	s.Release(result.Err == nil)
	s.resolve(result)
	w.remove(s)
}

// complete goes by the slot's record of the operation: that of a failed completion is undefined.
func (w *WorkQueue) complete(s *slot, wc *driver.WC) {
	// The sends before this one were unsignalled, and would have reported a failure.
	for s.Op != driver.OpRecv && w.first != s {
		w.finish(w.first, &completion.Result{})
	}
	if wc.Status == driver.StatusSuccess {
		if s.Op == driver.OpRecv && wc.Flags&driver.WCHasInvalidated != 0 {
			w.CQ.device.invalidated(wc.Imm)
		}
		var result completion.Result
		s.describe(&result, wc)
		w.finish(s, &result)
	} else {
		w.fail(s, wc)
	}
}

func (w *WorkQueue) fail(s *slot, wc *driver.WC) {
	pair := w.monitor
	if pair.subject.kind == KindSRQ {
		pair = w.CQ.device.monitor(subject{KindPair, wc.QP})
	}
	err := &driver.CompletionError{Op: s.Op, Status: wc.Status}
	if wc.Status == driver.StatusFlushed {
		err = pair.flushError(s.Op)
	}
	err.Vendor = wc.Vendor
	pair.Fail(err)
	w.finish(s, &completion.Result{Err: err})
}

// FailFutures resolves the futures of requests that will never be reported. The requests keep
// their slots and their memory until Clear.
func (w *WorkQueue) FailFutures(cause error) {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	for s := w.first; s != nil; s = s.next {
		s.resolve(&completion.Result{Err: &driver.CompletionError{Op: s.Op, Status: driver.StatusFlushed, Cause: cause}})
	}
	w.room.Broadcast()
}

// Clear fails and releases every request, once the device has let go of them all.
func (w *WorkQueue) Clear() {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	for w.first != nil {
		w.finish(w.first, &completion.Result{Err: w.monitor.flushError(w.first.Op)})
	}
}

// WaitRoom returns once n more requests fit, or owner has failed.
func (w *WorkQueue) WaitRoom(ctx context.Context, n int, owner *Monitor) error {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	for {
		if err := owner.Err(); err != nil || n <= w.Depth-w.count {
			return err
		}
		if err := w.room.Wait(ctx, w.CQ.queue, &w.CQ.mu); err != nil {
			return err
		}
	}
}

// Err is the failure of the queue's owner.
func (w *WorkQueue) Err() error {
	w.CQ.mu.Lock()
	defer w.CQ.mu.Unlock()
	return w.monitor.Err()
}
