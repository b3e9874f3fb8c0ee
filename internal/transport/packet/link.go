package packet

import (
	"context"
	"runtime/pprof"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/transport"
)

// A Medium carries the packets of one link. It embeds that link's Outbox, and adds a Push.
type Medium interface {
	transport.Link
	// Detach delivers what has arrived, and then stops feeding the link. It is called once, under no lock.
	Detach()
	// Close follows Detach, and frees the rest.
	Close() error
}

// A Link is the part of a connection that does not depend on its medium. Any sign of failure, or the
// handler's own Abort, stops it and begins its teardown. That is the only way in which a link ends.
type Link struct {
	transport.Failure
	Outbox Outbox

	shard    *Shard
	medium   Medium
	sendLock *sync.Mutex
	handler  transport.Handler
	limits   transport.Limits
	remote   remote
	inflow   inflow
	trickled atomic.Uint64
}

// Init is called first. Links may share a send lock.
func (l *Link) Init(shard *Shard, medium Medium, sendLock *sync.Mutex, limits transport.Limits, coalescing Coalescing) {
	l.shard, l.medium, l.sendLock, l.limits = shard, medium, sendLock, limits
	l.Outbox.link, l.remote.outbox, l.TearDown = l, &l.Outbox, l.tearDown
	l.Outbox.coalescer.Coalescing = coalescing
	shard.links.Add(1)
}

// Parts is the link as the protocol sees it.
func (l *Link) Parts() transport.Parts {
	return transport.Parts{
		Link: l.medium, SendLock: l.sendLock, Queue: l.shard.Queue, Memory: l.shard.Memory, Remote: &l.remote, Limits: l.limits,
	}
}

// SetHandler is called before anything can arrive, or abort the link.
func (l *Link) SetHandler(handler transport.Handler) { l.handler = handler }

// Progress tells the handler that packets have left which had to wait. It needs the send lock.
func (l *Link) Progress() { l.handler.Progress() }

// flush ends a burst, and sends what it has held back.
func (l *Link) flush() {
	l.sendLock.Lock()
	defer l.sendLock.Unlock()
	c := &l.Outbox.coalescer
	c.endBurst()
	if c.listed = false; c.holding {
		l.medium.Push(transport.Now)
	}
}

// tearDown judges the cause only after the last frame, which may be a Fin that makes the end clean.
func (l *Link) tearDown() {
	defer l.shard.links.Done()
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels("verbena", "teardown")))

	l.medium.Detach()
	l.inflow.drop()
	abandoned := l.handler.Ended(l.Cause())
	l.sendLock.Lock()
	l.Outbox.abandon(abandoned)
	l.remote.closeAll()
	l.sendLock.Unlock()
	l.shard.config.Report(l.medium.Close())
	l.handler.Freed()
}
