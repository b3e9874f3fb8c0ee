package completion

import (
	"context"
	"errors"
	"sync"
)

var errEmptySet = errors.New("the set of futures is empty")

// A Set gives the results of futures in the order in which they resolve. Its zero value is empty.
type Set struct {
	mu    sync.Mutex // taken after that of a promise
	size  int
	ready []member
	head  int

	// Waiters drive one queue, for as long as it owes them a result: after that it may be closed.
	// The reactor attends to any other.
	queue  *Queue
	driven int
	cond   Cond
	change chan struct{} // for waiters that have no queue to drive; nil if there is none
}

type member struct {
	token  int
	driven bool
	result Result
}

// Add consumes f, whose result Next will give with token.
func (s *Set) Add(f Future, token int) {
	p := f.lock("Add")
	s.mu.Lock()
	if s.size++; s.driven == 0 {
		s.queue = p.queue
		s.announce()
	}
	driven := s.queue == p.queue
	if driven {
		s.driven++
	}
	s.mu.Unlock()
	p.set, p.member = s, member{token: token, driven: driven}
	p.consume()
	if driven {
		p.unlock()
	} else {
		p.unlockAndAttend()
	}
}

func (s *Set) deliver(m member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.head > len(s.ready)/2 {
		s.ready, s.head = s.ready[:copy(s.ready, s.ready[s.head:])], 0
	}
	s.ready = append(s.ready, m)
	if m.driven {
		s.driven--
	}
	s.announce()
}

func (s *Set) announce() {
	s.cond.Broadcast()
	if s.change != nil {
		close(s.change)
		s.change = nil
	}
}

func (s *Set) wait(ctx context.Context) error {
	if s.driven > 0 {
		return s.cond.Wait(ctx, s.queue, &s.mu)
	}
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

// Len counts the futures that Next has not given yet.
func (s *Set) Len() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.size
}

// Next waits for a result. The error is the context's, or says that the set is empty.
func (s *Set) Next(ctx context.Context) (token int, result Result, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.head == len(s.ready) {
		if s.size == 0 {
			return 0, Result{}, errEmptySet
		}
		if err != nil {
			return 0, Result{}, err
		}
		err = s.wait(ctx)
	}
	m := s.ready[s.head]
	s.head++
	s.size--
	return m.token, m.result, nil
}
