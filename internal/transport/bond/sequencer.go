package bond

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An entry is a frame, or else an ordered job.
type entry struct {
	transport.Frame
	size int  // of the payload
	held int  // bytes that it is counted with while it is kept
	own  bool // the frame is the bond's, and has no ticket
	// behind is how many bulk jobs came before it.
	behind uint64
	job    *job
}

var spareEntries = sync.Pool{New: func() any { return new(entry) }}

func newEntry() *entry {
	e, _ := spareEntries.Get().(*entry)
	return e
}

func (e *entry) release() {
	mem.UnrefAll(e.Views)
	clear(e.Views)
	*e = entry{Frame: transport.Frame{Views: e.Views[:0], Body: e.Body[:0]}}
	spareEntries.Put(e)
}

// A sequencer keeps frames and ordered jobs in order, although they may take different queue pairs and may be
// sent twice. Each waits until nothing before it could land after it:
//
//   - A frame waits for the writes and atomic operations before it. Otherwise the peer could act on a message,
//     and then have a write land again.
//   - A frame with Fence waits for every job before it.
//   - An atomic operation waits for the writes before it, since it is often the sign that they are there.
//   - A job waits for those that are on another rail. One for private memory also waits for the frames.
type sequencer struct {
	bond    *Bond
	held    queue[*entry] // that have not been let go
	flight  queue[*job]   // let go, and not reported
	writes  int           // in flight, atomic operations included
	last    transport.Ticket
	settled bool // all that was posted while the bond was direct has completed
}

func (s *sequencer) addFrame(kind wire.Kind, size int) *transport.Frame {
	e := newEntry()
	s.last++
	e.Kind, e.Ticket, e.size, e.behind = kind, s.last, size, s.bond.bulk.added
	s.add(e)
	return &e.Frame
}

func (s *sequencer) addJob(j *job) {
	e := newEntry()
	e.job = j
	s.add(e)
}

func (s *sequencer) add(e *entry) {
	if s.held.push(e); s.held.len() > maxKept {
		s.bond.violation("it asks for answers and does not take them")
	}
}

func (s *sequencer) lastFrame() *transport.Frame {
	if e := s.held.at(s.held.len() - 1); e.job == nil {
		return &e.Frame
	}
	return nil
}

func (s *sequencer) hasRoom() bool { return s.held.len()+s.flight.len() < maxHeld }

// advance lets go of what may leave.
func (s *sequencer) advance() {
	if !s.reassign() {
		return
	}
	for s.held.len() > 0 {
		e := s.held.at(0)
		switch j := e.job; {
		case j == nil && s.writes == 0 && (!e.Fence || s.flight.len() == 0 && s.bond.bulk.retired >= e.behind):
			s.bond.replay.send(s.held.pop())
		case j != nil && s.mayFollow(j):
			s.held.pop().release()
			s.flight.push(j)
			if !j.reads() {
				s.writes++
			}
			s.assign(j)
		default:
			return
		}
	}
}

// reassign deals with the jobs in flight that were on a lost rail, or were refused. While any of them is stranded
// they all wait, so that they keep their order, and so do frames if one of them writes. Then the carrier gets them.
// It reports whether frames may go on.
func (s *sequencer) reassign() bool {
	if s.flight.len() == 0 || s.flight.at(s.flight.len()-1).rail == s.bond.rails.carrier && !s.bond.rails.returned {
		return true
	}
	for i := range s.flight.len() {
		if j := s.flight.at(i); j.rail != nil && j.rail.state >= railLost {
			return s.writes == 0
		}
	}
	s.bond.rails.returned = false
	for i := range s.flight.len() {
		if j := s.flight.at(i); j.state == free {
			s.assign(j)
		}
	}
	return true
}

func (s *sequencer) assign(j *job) {
	carrier := s.bond.rails.carrier
	if j.refused(carrier) {
		j.fail(j.refusal)
		carrier.ping() // its completion leads to retire
		return
	}
	if j.pin != nil && j.pin.rail != carrier {
		j.unassign()
	}
	carrier.courier.take(j)
}

func (s *sequencer) mayFollow(j *job) bool {
	carrier := s.bond.rails.carrier
	if s.flight.len() > 0 {
		last := s.flight.at(s.flight.len() - 1)
		if last.rail != carrier || j.atomic() && s.writes > 0 && !last.atomic() {
			return false
		}
	}
	if j.op.Route.Private && (!j.reads() || !s.settled) {
		if !carrier.settle() {
			return false
		}
		s.settled = true
	}
	return true
}

func (s *sequencer) retire() {
	for s.flight.len() > 0 && s.flight.at(0).state == done {
		j := s.flight.pop()
		if !j.reads() {
			s.writes--
		}
		j.report(s.bond)
	}
}

// eachJob visits the jobs in order.
func (s *sequencer) eachJob(visit func(*job)) {
	for i := range s.flight.len() {
		visit(s.flight.at(i))
	}
	for i := range s.held.len() {
		if j := s.held.at(i).job; j != nil {
			visit(j)
		}
	}
}

// abandonFutures implements transport.Remote's Abandon.
func (s *sequencer) abandonFutures(err error) {
	s.eachJob(func(j *job) {
		if !j.op.Future.IsZero() {
			s.bond.handler.Completed(&j.op, err)
			j.op.Future = completion.Future{}
		}
	})
}

func (s *sequencer) abandon(cause error) {
	s.eachJob(func(j *job) {
		if j.state != done {
			j.fail(cause)
		}
	})
	s.retire()
	for s.held.len() > 0 {
		e := s.held.pop()
		if e.job != nil {
			e.job.report(s.bond)
		}
		e.release()
	}
}

func (s *sequencer) shrink() {
	s.held.shrink()
	s.flight.shrink()
}
