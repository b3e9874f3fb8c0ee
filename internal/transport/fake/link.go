// Package fake is a transport in memory, for the tests of the packages above the seam. Nothing
// moves by itself: the test decides when a frame arrives, when a read ends and when a link fails.
package fake

import (
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Link implements transport.Link. Its own methods take the send lock themselves.
type Link struct {
	// Handler may be nil, unless Acknowledge or End is called.
	Handler transport.Handler
	// Depth is how many frames may be unacknowledged before there is no Room. Zero is no limit.
	Depth  int
	Memory *Memory
	Remote Remote
	// Progress is what Delivered returns.
	Progress atomic.Uint64
	// Unsent is what Stats reports as such.
	Unsent int

	mu                    sync.Mutex
	queued                []*transport.Frame
	sent                  []wire.Frame
	last, pushed, reached transport.Ticket
	reported              uint32
	cause                 atomic.Pointer[error]
}

// Parts has no completion queue, so waiters only sleep.
func (l *Link) Parts() transport.Parts {
	return transport.Parts{Link: l, SendLock: &l.mu, Memory: l.Memory, Remote: &l.Remote}
}

// Next implements transport.Link.
func (l *Link) Next(kind wire.Kind, _ int) *transport.Frame {
	l.last++
	l.queued = append(l.queued, &transport.Frame{Kind: kind, Ticket: l.last})
	return l.Last()
}

// Last implements transport.Link.
func (l *Link) Last() *transport.Frame {
	if len(l.queued) == 0 {
		return nil
	}
	return l.queued[len(l.queued)-1]
}

// Room implements transport.Link.
func (l *Link) Room() bool {
	return l.Cause() == nil && (l.Depth == 0 || int(l.last-l.reached) < l.Depth)
}

// Push copies every queued frame onto the wire, where Take finds it.
func (l *Link) Push(transport.Urgency) (poll bool) {
	for _, f := range l.queued {
		out := wire.Frame{Trailer: wire.Trailer{Kind: f.Kind, Flags: f.Flags}, Control: f.Control}
		if l.Handler != nil {
			consumed, window := l.Handler.Stamp()
			out.Consumed, l.reported = consumed, consumed
			if f.Kind == wire.KindCredit {
				out.Length = uint64(window)
			}
		}
		for _, view := range f.Views {
			out.Payload = append(out.Payload, view.Data...)
		}
		mem.UnrefAll(f.Views)
		split := len(f.Body) - f.HeaderLen
		out.Payload, out.Header = append(out.Payload, f.Body[:split]...), f.Body[split:]
		l.sent = append(l.sent, out)
	}
	l.queued, l.pushed = nil, l.last
	return false
}

// Reached implements transport.Link.
func (l *Link) Reached(t transport.Ticket) bool { return t <= l.reached }

// Stats implements transport.Link.
func (l *Link) Stats() transport.Stats {
	return transport.Stats{BytesRead: l.Remote.bytesRead, InFlight: int(l.pushed - l.reached), Unsent: l.Unsent, Reported: l.reported}
}

// Delivered is what the test has set.
func (l *Link) Delivered() uint64 { return l.Progress.Load() }

// Shrink implements transport.Link.
func (l *Link) Shrink() {}

// Abort only notes the first cause. End does the rest.
func (l *Link) Abort(_ transport.Certainty, cause error) { l.cause.CompareAndSwap(nil, &cause) }

// Cause is nil until Abort has been called.
func (l *Link) Cause() error {
	if cause := l.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Take removes the frames that have been pushed.
func (l *Link) Take() []wire.Frame {
	l.mu.Lock()
	defer l.mu.Unlock()
	frames := l.sent
	l.sent = nil
	return frames
}

// Acknowledge says that the peer's device has every frame that was pushed.
func (l *Link) Acknowledge() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reached = l.pushed
	l.Handler.Progress()
	l.Push(transport.Soon)
}

// CompleteRead ends the oldest read with bytes that peer has exposed, and tells the handler.
func (l *Link) CompleteRead(peer *Remote) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	op, err := l.Remote.FinishRead(peer)
	l.Handler.Completed(&op, err)
	l.Push(transport.Soon)
	return err
}

// End tears the link down, for this cause unless Abort has given one.
func (l *Link) End(cause error) {
	l.Abort(transport.Definite, cause)
	_ = l.Handler.Ended(l.Cause()) // no operation here has a future
	l.mu.Lock()
	l.Remote.Close()
	l.mu.Unlock()
	l.Handler.Freed()
}
