package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// complete handles the send completions in a run, under the poll lock, and posts what they make room for.
func (q *sendQueue) complete(run []driver.WC) {
	q.mu.Lock()
	before := q.retired
	for i := range run {
		switch wc := &run[i]; {
		case requestOp(wc.ID) == driver.OpRecv || !isFor(wc.ID, q.framer.id):
		case requestOp(wc.ID) == signalOp:
			q.retireSignal(wc)
		default:
			q.retire(wc)
		}
	}
	q.releaseViews()
	if q.retired == before {
		q.resume()
		q.mu.Unlock()
		return
	}
	q.shared.entries.give(int(q.retired - before))
	if q.waiting.head == nil && !q.dueCompletion() {
		q.coalescer.caughtUp()
	}
	q.probe.changed.Broadcast()
	q.handler.Progress()
	if q.stall <= awaitingCompletion {
		q.stall = flowing
	}
	q.Push(transport.Soon)
	q.signal()
	q.mu.Unlock()
}

func (q *sendQueue) retireSignal(wc *driver.WC) {
	q.signals.inFlight--
	q.shared.entries.give(1)
	if wc.Status != driver.StatusSuccess {
		_ = q.failure.requestFailed(wc) // no future waits for a signal
	}
}

// retire ends a request, and the unsignalled ones before it.
func (q *sendQueue) retire(wc *driver.WC) {
	ticket := transport.Ticket(wc.ID)
	if count := ticket - q.retired; count == 0 || count > q.posted-q.retired {
		return
	}
	var err error
	if wc.Status == driver.StatusSuccess {
		q.reached = ticket
	} else {
		err = q.failure.requestFailed(wc)
	}
	q.retired = ticket
	for r := q.inFlight.head; r != nil && int32(ticket-r.Ticket) >= 0; r = q.inFlight.head {
		q.finish(q.inFlight.pop(), err)
	}
}

// finish ends a request that the device has let go of. The caller then calls releaseViews.
func (q *sendQueue) finish(r *request, err error) {
	if r.op == driver.OpSend {
		for i := range r.Views {
			q.released = append(q.released, mem.View{Block: r.Views[i].Block})
			q.bytesDelivered += uint64(len(r.Views[i].Data))
		}
		r.dropViews()
		if r.staging != nil {
			q.framer.unstage(r)
		}
	} else {
		if err == nil && len(r.sges) > 0 {
			if r.op == driver.OpRead {
				q.bytesRead += uint64(r.sges[0].Length)
			} else {
				q.bytesWritten += uint64(r.sges[0].Length)
			}
		}
		q.remote.finish(r, err)
	}
	q.spare.put(r)
}

func (q *sendQueue) releaseViews() {
	if len(q.released) > 0 {
		mem.UnrefAll(q.released)
		q.released = q.released[:0]
	}
}

// abandon fails the requests that are left when the link has ended. Unless the queue pair was
// destroyed, the device may still reach their memory, and they keep it for good.
func (q *sendQueue) abandon(cause error, destroyed bool) {
	if destroyed {
		for _, list := range [...]*requestList{&q.inFlight, &q.waiting} {
			for list.head != nil {
				q.finish(list.pop(), cause)
			}
		}
		q.releaseViews()
		q.shared.entries.give(int(q.posted-q.retired) + q.signals.inFlight)
	} else {
		q.remote.abandon(cause, func(op *transport.Operation) bool { return op.Local.Block != nil })
		q.inFlight, q.waiting = requestList{}, requestList{}
	}
	q.queued, q.posted, q.signals.inFlight, q.abandonErr = q.retired, q.retired, 0, cause
	q.spare, q.released, q.framer.wrs = requestCache{}, nil, nil
	q.noteBacklog()
}
