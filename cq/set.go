package cq

import (
	"context"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
)

// A Set waits for whichever of many futures resolves next, as a loop round ibv_poll_cq does. Each
// future has a label of your choosing, such as the buffer of a receive.
//
// The zero Set is empty and ready. Its methods are safe from many goroutines, and it needs no
// closing. It is fastest with futures of one queue, which it then takes with no allocation.
type Set[Label any] struct {
	futures completion.Set

	mu     sync.Mutex
	labels []Label
	free   []int // indexes of labels
}

// Add consumes f. Futures that have already resolved come out in the order of their adding, so add
// within a batch to be sure of the order of their completions.
func (s *Set[Label]) Add(f Future, label Label) {
	s.mu.Lock()
	index := len(s.labels)
	if last := len(s.free) - 1; last >= 0 {
		index, s.free = s.free[last], s.free[:last]
		s.labels[index] = label
	} else {
		s.labels = append(s.labels, label)
	}
	s.mu.Unlock()
	s.futures.Add(completion.Future(f), index)
}

// Next takes a future out of the set, and returns its label and its result. It waits as
// [Future.Wait] does. If ctx ends first or the set is empty, it takes nothing, and returns the zero
// label and an error.
func (s *Set[Label]) Next(ctx context.Context) (Label, Completion, error) {
	var label Label
	index, result, err := s.futures.Next(ctx)
	if err != nil {
		return label, Completion{}, err
	}
	s.mu.Lock()
	label, s.labels[index] = s.labels[index], label
	s.free = append(s.free, index)
	s.mu.Unlock()
	c, err := describe(result)
	return label, c, err
}

// Len is the number of futures in the set.
func (s *Set[Label]) Len() int { return s.futures.Len() }
