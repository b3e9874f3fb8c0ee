package bond

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// link is the bond as a transport.Link.
type link Bond

func (l *link) Next(kind wire.Kind, size int) *transport.Frame {
	if l.direct != nil {
		return l.direct.Next(kind, size)
	}
	return l.ordered.addFrame(kind, size)
}

func (l *link) Last() *transport.Frame {
	switch {
	case l.direct != nil:
		return l.direct.Last()
	case l.stopping.Load():
		return nil
	case l.ordered.held.len() > 0:
		return l.ordered.lastFrame()
	case l.ordered.flight.len() > 0:
		return nil
	}
	return l.replay.openPack()
}

func (l *link) Room() bool {
	if l.direct != nil {
		return l.direct.Room()
	}
	return !l.stopping.Load() && l.ordered.hasRoom() && l.replay.hasRoom() && l.rails.carrier.main.parts.Link.Room()
}

func (l *link) Push(urgency transport.Urgency) (poll bool) {
	if l.direct != nil {
		return l.direct.Push(urgency)
	}
	if l.finished {
		(*Bond)(l).abandon()
	}
	return (*Bond)(l).flow(urgency)
}

func (l *link) Reached(t transport.Ticket) bool {
	if l.direct != nil {
		return l.direct.Reached(t)
	}
	return l.replay.hasReached(t)
}

func (l *link) Stats() transport.Stats {
	if l.direct != nil {
		return l.direct.Stats()
	}
	stats, _ := l.rails.stats()
	stats.Unsent += l.ordered.held.len()
	stats.Reported = l.replay.reported
	return stats
}

func (l *link) Delivered() uint64 {
	_, delivered := l.rails.stats()
	return delivered
}

// Shrink comes with each heartbeat of an idle connection, which the rails that stand by need too.
func (l *link) Shrink() {
	l.watchdog.examineAll()
	for _, r := range l.rails.all {
		r.shrink()
	}
	l.ordered.shrink()
	l.replay.shrink()
	l.bulk.shrink()
	l.exposed.shrink()
}

func (l *link) Abort(sign transport.Certainty, cause error) { (*Bond)(l).abort(sign, cause) }

// memory is that of the carrier's device. It implements transport.Memory.
type memory struct {
	current atomic.Pointer[transport.Parts]
}

func (m *memory) Alloc(n int) (*mem.Block, error)      { return m.current.Load().Memory.Alloc(n) }
func (m *memory) TakeIdle(n int) *mem.Block            { return m.current.Load().Memory.TakeIdle(n) }
func (m *memory) AllocPlain(n int) (*mem.Block, error) { return m.current.Load().Memory.AllocPlain(n) }
func (m *memory) Register(block *mem.Block)            { m.current.Load().Memory.Register(block) }
