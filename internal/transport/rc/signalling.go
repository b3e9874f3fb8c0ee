package rc

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// useSignals sets send slots aside for signals, before anything is sent. Receives is the peer's first
// announcement, or 0 if it has a shared receive queue.
func (q *sendQueue) useSignals(receives int) error {
	if q.depth < idleReceives {
		return fmt.Errorf("a send queue of %d is too short for a peer without a shared receive queue: %w", q.depth, errors.ErrUnsupported)
	}
	q.signals.slots = min(max(int(q.depth)/signalShare, 1), maxSignalSlots)
	q.depth -= transport.Ticket(q.signals.slots)
	q.credit.limited, q.credit.posted = receives > 0, uint32(receives)
	return nil
}

// announce tells the peer of our receives. It takes the send lock itself.
func (q *sendQueue) announce(s wire.Signal) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.signals.owe(s)
	q.resume()
}

// takeCredit takes the peer's announcement.
func (q *sendQueue) takeCredit(s wire.Signal) error {
	err := q.credit.announce(s)
	if err == nil {
		q.resume()
	}
	return err
}

// resume posts what has been waiting for credit or for a signal's slot, and leaves alone what is held back or
// corked. Frames go first, so that no signal takes the receive that one needs.
func (q *sendQueue) resume() {
	posted := q.posted
	if q.stall == awaitingCompletion {
		q.stall = flowing
		q.Push(transport.Soon)
	}
	q.signal()
	if q.posted != posted {
		q.handler.Progress() // a stream's writer waits for its bytes to leave
	}
}

// signal posts the signals that are due, and reports whether there were any.
func (q *sendQueue) signal() bool {
	if q.signals.slots == 0 || q.failure.Stopping() {
		return false
	}
	n, rest := q.signals.due(&q.credit, q.waiting.head != nil && q.waiting.head.needsLong())
	if n == 0 {
		return false
	}
	if n = q.shared.takeSignalEntries(q, n, q.signals.inFlight > 0); n > 0 {
		q.ring(q.signals.describe(n, rest, q.framer.id, q.framer.peerID))
	}
	return n > 0
}
