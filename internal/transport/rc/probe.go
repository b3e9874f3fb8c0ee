package rc

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A probe is the first frame each way, which shows that the path works. The send lock guards it.
type probe struct {
	peerNonce []byte
	heard     bool  // one of the peer's has come
	received  bool  // all of them have
	ended     error // the link's final cause
	changed   completion.Cond
}

// arrived is called by the poller.
func (p *probe) arrived(q *sendQueue, last bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	p.heard, p.received = true, last
	p.changed.Broadcast()
}

// AwaitProbe waits for the peer's probe, which shows that its queue pair is ready for ours.
func (l *Link) AwaitProbe(ctx context.Context) error {
	l.sendQueue.mu.Lock()
	defer l.sendQueue.mu.Unlock()
	return l.awaitProbe(ctx, func() bool { return l.probe.heard })
}

// awaitProbe waits, with the send lock, until ready is true.
func (l *Link) awaitProbe(ctx context.Context, ready func() bool) error {
	q, p := &l.sendQueue, &l.probe
	for l.failure.Stopping() || !ready() {
		if p.ended != nil {
			return p.ended
		}
		if p.changed.Wait(ctx, q.poll, q.mu) != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// Probe sends the peer its nonce and waits for ours, or else returns the context's cause. On a NIC the
// frame fills a packet, since a path can pass small packets and drop full ones. If a short probe goes first, the
// error of such a path matches wire.ErrFullPacketsLost.
func (l *Link) Probe(ctx context.Context) error { return l.ProbeBriefly(ctx, 0) }

// ProbeBriefly is Probe, but unless wait is 0, it gives the full probes only that long once the short ones have crossed.
func (l *Link) ProbeBriefly(ctx context.Context, wait time.Duration) error {
	q, p := &l.sendQueue, &l.probe
	q.mu.Lock()
	defer q.mu.Unlock()
	if p.ended != nil {
		return p.ended
	}
	if l.path.ShortProbe { // a device may fail at once on a full packet, and flush what went before
		short := l.sendProbe(0)
		if err := l.awaitProbe(ctx, func() bool { return q.Reached(short) && p.heard }); err != nil {
			return err
		}
		if wait > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeoutCause(ctx, wait, wire.Timeout("a probe message got no answer within "+wait.String(), syscall.ETIMEDOUT))
			defer cancel()
		}
	}
	size := 0
	if l.path.Transport == wire.RDMA {
		size = l.mtu
	}
	full := l.sendProbe(size)
	err := l.awaitProbe(ctx, func() bool { return p.received && q.Reached(full) })
	if err != nil && l.path.ShortProbe {
		return fmt.Errorf("%w: %w", wire.ErrFullPacketsLost, err)
	}
	if err == nil {
		q.Shrink() // the request has room for a packet, which an idle link should not keep
	}
	return err
}

// sendProbe pads the frame to size.
func (l *Link) sendProbe(size int) transport.Ticket {
	q := &l.sendQueue
	f := q.Next(wire.KindProbe, 0)
	f.Confirm, f.Body = true, append(f.Body, l.probe.peerNonce...)
	f.Body = append(f.Body, make([]byte, max(size-len(f.Body)-wire.TrailerSize, 0))...)
	ticket := f.Ticket
	q.Push(transport.Now) // the wait that follows polls
	return ticket
}
