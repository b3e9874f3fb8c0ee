package completion

import (
	"context"
	"errors"
	"sync"
)

// ErrEmptySet is the error of Next on an empty set.
var ErrEmptySet = errors.New("the set of futures is empty")

// A Set gives the results of labelled futures in the order in which they resolve. Its zero value
// is empty.
type Set[Label any] struct {
	core setCore

	// Guarded by core.mu.
	labels []Label
	free   []int // indexes of labels
}

// A setCore is the part of a Set that does not depend on its labels.
type setCore struct {
	mu          sync.Mutex
	size        int
	first, last *promise // those that have resolved, which the set owns

	// Waiters drive one queue, for as long as it owes them a result: after that it may be closed.
	// The reactor attends to any other.
	queue  *Queue
	driven int
	cond   Cond
	change chan struct{} // for waiters that have no queue to drive; nil if there is none
}

// A member is a future's place in a Set.
type member struct {
	label  int // an index
	driven bool
}

// Add consumes f, whose result Next will give with label.
func (s *Set[Label]) Add(f Future, label Label) {
	f.unconsumed("Add")
	s.core.mu.Lock()
	m := member{label: len(s.labels), driven: s.core.join(f.promise.queue)}
	if last := len(s.free) - 1; last >= 0 {
		m.label, s.free = s.free[last], s.free[:last]
		s.labels[m.label] = label
	} else {
		s.labels = append(s.labels, label)
	}
	s.core.mu.Unlock()
	if m.driven {
		f.consume("Add", heir{set: &s.core, member: m})
	} else {
		f.consumeAndAttend("Add", heir{set: &s.core, member: m})
	}
}

// Len counts the futures that Next has not given yet.
func (s *Set[Label]) Len() int {
	s.core.mu.Lock()
	defer s.core.mu.Unlock()
	return s.core.size
}

// Next waits for a result, and stores it in result. The error is the context's, or says that the
// set is empty.
func (s *Set[Label]) Next(ctx context.Context, result *Result) (label Label, err error) {
	s.core.mu.Lock()
	p, err := s.core.take(ctx)
	if err != nil {
		s.core.mu.Unlock()
		return label, err
	}
	index := p.heir.member.label
	label, s.labels[index] = s.labels[index], label
	s.free = append(s.free, index)
	s.core.mu.Unlock()
	*result = p.result
	p.recycle()
	return label, nil
}

// join counts a future of q, and reports whether the set's waiters will drive that queue.
func (s *setCore) join(q *Queue) (driven bool) {
	s.size++
	if s.driven == 0 {
		s.queue = q
		s.announce()
	}
	if s.queue != q {
		return false
	}
	s.driven++
	return true
}

func (s *setCore) deliver(p *promise) {
	s.mu.Lock()
	if s.first == nil {
		s.first = p
	} else {
		s.last.next = p
	}
	s.last = p
	if p.heir.member.driven {
		s.driven--
	}
	s.announce()
	s.mu.Unlock()
}

func (s *setCore) announce() {
	s.cond.Broadcast()
	if s.change != nil {
		close(s.change)
		s.change = nil
	}
}

// take waits for a promise that has resolved.
func (s *setCore) take(ctx context.Context) (p *promise, err error) {
	for s.first == nil {
		if s.size == 0 {
			return nil, ErrEmptySet
		}
		if err != nil {
			return nil, err
		}
		if s.driven > 0 {
			err = s.cond.Wait(ctx, s.queue, &s.mu)
		} else {
			err = s.awaitChange(ctx)
		}
	}
	p = s.first
	s.first, p.next = p.next, nil
	s.size--
	return p, nil
}

func (s *setCore) awaitChange(ctx context.Context) error {
	if s.change == nil {
		s.change = make(chan struct{})
	}
	change := s.change
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-change:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
