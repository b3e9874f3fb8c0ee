package rc

import (
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A ringPacer bounds the messages in flight on all the links that share one ring of shared memory. Such
// a ring has no latency to cover, so messages that queued behind it would only fall out of the cache.
// A link that has had its quantum while the ring is full has no Room until its next turn.
type ringPacer struct {
	peer    driver.GID
	load    atomic.Int64 // of the messages that are queued or in flight
	moved   atomic.Int64 // the load that has completed since the last turn
	waiting waitQueue
	links   int // guarded by the poll lock
}

// turnDue also gives a turn for each ringful that has gone through, since links that never use up
// their quantum can keep the ring full.
func (p *ringPacer) turnDue() bool {
	return p.waiting.occupied.Load() && (p.load.Load() < ringLoad || p.moved.Load() >= ringLoad)
}

// pacing is one link's part in a ringPacer. The send lock guards it.
type pacing struct {
	ring   *ringPacer // nil unless the link is on shared memory
	load   int
	paused bool
}

// add counts a message, and reports its load.
func (p *pacing) add(q *sendQueue, size int) (load int) {
	load = max(size, minLoad)
	p.load += load
	if p.ring.load.Add(int64(load)) >= ringLoad && p.load >= quantum && !p.paused {
		p.paused = true
		p.ring.waiting.join(q)
	}
	return load
}

func (p *pacing) remove(load int) {
	p.load -= load
	p.ring.load.Add(int64(-load))
	p.ring.moved.Add(int64(load))
}

// ringPacers are a device context's, one for each peer. The poll lock guards them.
type ringPacers struct {
	byPeer map[driver.GID]*ringPacer
	due    []*ringPacer // those that may have a turn to give
}

func (s *ringPacers) enter(peer driver.GID) *ringPacer {
	p := s.byPeer[peer]
	if p == nil {
		p = &ringPacer{peer: peer}
		s.byPeer[peer] = p
	}
	p.links++
	return p
}

// leave is for a link that has nothing in flight any more.
func (s *ringPacers) leave(p *ringPacer) {
	if p.links--; p.links == 0 {
		delete(s.byPeer, p.peer)
	}
	s.check(p)
}

// check is called after a pacer's load has fallen. A link pauses only with a load of its own, so that
// always follows.
func (s *ringPacers) check(p *ringPacer) {
	if p.turnDue() && !slices.Contains(s.due, p) {
		s.due = append(s.due, p)
	}
}

// serve gives one turn on each ring, and reports whether the next poll may have more to give. By then,
// this turn's messages may have filled the ring again.
func (s *ringPacers) serve() (more bool) {
	if len(s.due) == 0 {
		return false
	}
	s.due = slices.DeleteFunc(s.due, func(p *ringPacer) bool {
		if !p.turnDue() {
			return true
		}
		q := p.waiting.first()
		p.waiting.dropFirst()
		p.moved.Store(0)
		q.resume()
		return false
	})
	return len(s.due) > 0
}

// resume gives a paused link its turn.
func (q *sendQueue) resume() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pacing.paused = false
	if !q.failure.Stopping() {
		q.handler.Progress()
	}
}
