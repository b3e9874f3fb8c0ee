package rc

import (
	"sync"
	"sync/atomic"
)

// sendResources are what a device context's send queues share: completion queue entries, and staging
// memory. Each has a wait queue. They run out only while completions are due, so a poll always follows
// to serve those who wait.
type sendResources struct {
	entries                entryBudget
	staging                *staging
	forEntries, forStaging waitQueue
	forSignals             waitQueue // of send queues that lack an entry for a signal
}

func newSendResources(staging *staging, entries int) *sendResources {
	s := &sendResources{staging: staging}
	s.entries.total = int32(entries)
	s.entries.free.Store(int32(entries))
	s.forEntries.stall, s.forStaging.stall = awaitingEntries, awaitingStaging
	return s
}

// serve is called under the poll lock, and no send lock.
func (s *sendResources) serve() {
	if s.forSignals.occupied.Load() {
		s.serveSignals()
	}
	if s.forEntries.occupied.Load() || s.forStaging.occupied.Load() {
		s.forEntries.serve()
		s.forStaging.serve()
	}
}

// takeSignalEntries reserves up to n entries for q's signals, which overtake the frames that wait for one. If
// there is none, and no completion of a signal is due, q resumes when there is.
func (s *sendResources) takeSignalEntries(q *sendQueue, n int, dueCompletion bool) int {
	got, _ := s.entries.take(n, dueCompletion)
	if got == 0 && !dueCompletion && !q.signals.waits {
		q.signals.waits = true
		s.forSignals.join(q)
		got, _ = s.entries.take(n, false) // the last completion may just have been handled
	}
	return got
}

func (s *sendResources) serveSignals() {
	for q := s.forSignals.first(); q != nil && s.entries.free.Load() > 0; q = s.forSignals.first() {
		q.mu.Lock()
		s.forSignals.dropFirst()
		q.signals.waits = false
		q.resume()
		q.mu.Unlock()
	}
}

// takeSpareEntry reserves one entry, unless they are scarce.
func (s *sendResources) takeSpareEntry() bool {
	if s.forEntries.occupied.Load() {
		return false
	}
	got, _ := s.entries.take(1, true)
	return got == 1
}

// An entryBudget shares the completion queue's entries among send queues, which together are far
// deeper than it. Every request takes one, signalled or not, because a flush reports them all.
type entryBudget struct {
	total int32
	free  atomic.Int32
}

// take reserves up to n entries. Once half are taken they are scarce. Then each request must be
// signalled, so that idle links hold none, and a link gets one only if it has no completion due, so
// that those with a dead peer hold few.
func (b *entryBudget) take(n int, dueCompletion bool) (got int, scarce bool) {
	for {
		free := b.free.Load()
		got = min(n, int(free-b.total/2))
		if scarce = got <= 0; scarce {
			if free == 0 || dueCompletion {
				return 0, true
			}
			got = 1
		}
		if b.free.CompareAndSwap(free, free-int32(got)) {
			return got, scarce
		}
	}
}

func (b *entryBudget) give(n int) {
	if n > 0 {
		b.free.Add(int32(n))
	}
}

func (b *entryBudget) taken() int { return int(b.total - b.free.Load()) }

// A waitQueue holds the send queues that lack one resource, oldest first. While it is occupied, only
// its first takes that resource. A send queue joins and leaves under its own lock.
type waitQueue struct {
	stall    stall // of its members
	occupied atomic.Bool
	mu       sync.Mutex
	members  []*sendQueue
}

func (w *waitQueue) join(q *sendQueue) (first bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.members = append(w.members, q)
	w.occupied.Store(true)
	return len(w.members) == 1
}

func (w *waitQueue) first() *sendQueue {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.members) == 0 {
		return nil
	}
	return w.members[0]
}

func (w *waitQueue) dropFirst() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.members[0], w.members = nil, w.members[1:]
	w.occupied.Store(len(w.members) > 0)
}

// serve gives turns until a member has to go on waiting, so a poll costs no more for a long queue.
func (w *waitQueue) serve() {
	for q, stuck := w.first(), false; q != nil && !stuck; q = w.first() {
		q.mu.Lock()
		if w.first() == q { // it may have served itself meanwhile
			stuck = q.takeTurn(w)
			q.noteBacklog()
		}
		q.mu.Unlock()
	}
}
