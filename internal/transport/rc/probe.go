package rc

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A probe is the first frame each way, which shows that the path works. The send lock guards it.
type probe struct {
	peerNonce []byte
	received  bool  // the peer's
	ended     error // the link's final cause
	changed   completion.Cond
}

// arrived is called by the poller.
func (p *probe) arrived(q *sendQueue) {
	q.mu.Lock()
	defer q.mu.Unlock()
	p.received = true
	p.changed.Broadcast()
}

// AwaitProbe waits for the peer's probe, which shows that its queue pair is ready for ours.
func (l *Link) AwaitProbe(ctx context.Context) error {
	l.sendQueue.mu.Lock()
	defer l.sendQueue.mu.Unlock()
	return l.awaitProbe(ctx, func() bool { return true })
}

// awaitProbe waits, with the send lock, until the peer's probe has come and ready is true.
func (l *Link) awaitProbe(ctx context.Context, ready func() bool) error {
	q, p := &l.sendQueue, &l.probe
	for l.failure.Stopping() || !p.received || !ready() {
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
// frame fills a packet, since a path can pass small packets and drop full ones.
func (l *Link) Probe(ctx context.Context) error {
	q, p := &l.sendQueue, &l.probe
	q.mu.Lock()
	defer q.mu.Unlock()
	if p.ended != nil {
		return p.ended
	}
	f := q.Next(wire.KindProbe, 0)
	f.Confirm, f.Body = true, append(f.Body, p.peerNonce...)
	if l.path.Transport == wire.RDMA {
		f.Body = append(f.Body, make([]byte, l.mtu)...)
	}
	ticket := f.Ticket
	q.Push(transport.Now) // the wait below polls
	if err := l.awaitProbe(ctx, func() bool { return q.Reached(ticket) }); err != nil {
		return err
	}
	q.Shrink() // the request has room for a packet, which an idle link should not keep
	return nil
}
