package rpc

// A scheduler shares out the workers. Connections take turns, and the last eighth of the workers is
// kept for connections that hold none, so that a few with long calls cannot shut out the rest. A
// connection that is alone may have them all. The server's lock guards it.
type scheduler struct {
	limit  int
	ready  queue[*peer] // those with a call that waits only for a worker
	busy   int          // workers that are in a handler
	waking bool         // a worker is on its way, and has yet to look for a call
}

// next returns the connection whose turn it is, or nil if none may have a worker.
func (s *scheduler) next() *peer {
	idle := s.limit - s.busy
	if idle == 0 {
		return nil
	}
	for turn := s.ready.head; turn != nil; turn = turn.next {
		if p := turn.owner; idle > max(s.limit/8, 1) || p.workers == 0 || p.workers == s.busy {
			return p
		}
	}
	return nil
}

// start gives a worker to the first call of the connection that next has returned.
func (s *scheduler) start(p *peer) *call {
	c := p.waiting.pop()
	s.busy++
	p.workers++
	s.ready.remove(&p.turn)
	s.update(p)
	return c
}

func (s *scheduler) finish(p *peer) {
	s.busy--
	p.workers--
}

// update puts a connection in line, or takes it out.
func (s *scheduler) update(p *peer) {
	ready := p.waiting.head != nil && p.outbox.unsent < p.budget.limit
	if ready && !p.turn.queued {
		s.ready.push(&p.turn)
	} else if !ready && p.turn.queued {
		s.ready.remove(&p.turn)
	}
}

// wake reports whether a worker must be started.
func (s *scheduler) wake() bool {
	if s.waking || s.next() == nil {
		return false
	}
	s.waking = true
	return true
}
