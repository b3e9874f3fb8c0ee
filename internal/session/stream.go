package session

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// stuckAfter is how long a stream's writer waits with no credit coming back, before it asks for a larger
// window. TCP takes a few megabytes that nobody reads, and programs rely on that.
const stuckAfter = 5 * time.Millisecond

// FrameLimit is the most bytes of a stream that one frame carries.
func (s *Sender) FrameLimit() int { return max(1, min(wire.MaxPayload, s.limit)) }

// Write sends a copy of p as the bytes of a stream. If it returns nil, they have left the process.
func (s *Sender) Write(p []byte) (n int, err error) {
	if len(p) == 0 {
		return 0, s.Refusal()
	}
	if err := mem.CheckMapped(p); err != nil {
		return 0, err
	}
	for n < len(p) {
		part := p[n:min(len(p), n+s.FrameLimit())]
		if err := s.SendCopy(context.Background(), part); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, s.AwaitDeparture()
}

// AwaitDeparture waits until nothing is queued on the link, or the deadline has passed.
func (s *Sender) AwaitDeparture() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.link.Stats().Unsent == 0 {
		return nil
	}
	s.link.Push(transport.Now)
	_ = s.flushes.Await(context.Background(), s.queue.Load(), s.mu, func() bool { // the context never ends
		return s.link.Stats().Unsent == 0 || s.refusal() != nil
	})
	if s.link.Stats().Unsent == 0 || s.closing.PeerClosed() { // it may have read everything, and wants no more
		return s.closing.Loss()
	}
	return s.refusal()
}

// A stuckWatch finds a stream's writer that gets no credit. The send lock guards it. Its timer is left
// running when credit comes, which is cheaper than stopping it for each stall of a busy stream.
type stuckWatch struct {
	enabled  bool
	running  bool
	returned uint32 // the credit when the timer was set
	timer    *time.Timer
}

// watchStall is called when a writer finds no credit.
func (a *admission) watchStall() {
	w := &a.stuck
	if !w.enabled || w.running {
		return
	}
	w.running, w.returned = true, a.credit.Returned()
	if w.timer == nil {
		w.timer = time.AfterFunc(stuckAfter, a.checkStall)
	} else {
		w.timer.Reset(stuckAfter)
	}
}

// checkStall asks once. If the window grows, the writer goes on, and its next stall starts another watch.
func (a *admission) checkStall() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stuck.running = false
	switch {
	case a.closing.SendErr != nil || a.forMessages.waiters.Empty() || a.credit.Open():
	case a.credit.Returned() != a.stuck.returned:
		a.watchStall()
	default:
		a.link.Next(wire.KindCredit, 0).Flags = wire.FlagStarved
		a.link.Push(transport.Now)
	}
}
