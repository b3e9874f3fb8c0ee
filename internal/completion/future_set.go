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
	cond  Cond
	queue *Queue // the one that waiters drive; the reactor attends to any other
	size  int
	ready []member
	head  int
}

type member struct {
	token  int
	result Result
}

// Add consumes f, whose result Next will give with token.
func (s *Set) Add(f Future, token int) {
	p := f.lock("Add")
	s.mu.Lock()
	if s.size++; s.size == 1 {
		s.queue = p.queue
	}
	driven := s.queue == p.queue
	s.mu.Unlock()
	p.set, p.token = s, token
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
	s.cond.Broadcast()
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
		err = s.cond.Wait(ctx, s.queue, &s.mu)
	}
	m := s.ready[s.head]
	s.head++
	s.size--
	return m.token, m.result, nil
}
