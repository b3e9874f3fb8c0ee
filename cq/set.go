package cq

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/completion"
)

// ErrEmptySet is what Set.Next returns if the set has no future.
var ErrEmptySet = completion.ErrEmptySet

// A Set waits for whichever of many futures resolves next, as a loop round ibv_poll_cq does. Each
// future has a label of your choosing, such as the buffer of a receive.
//
// The zero Set is empty and ready. Its methods are safe from many goroutines, and it needs no
// closing. It is fastest with futures of one queue, which it then takes with no allocation.
type Set[Label any] struct {
	futures completion.Set[Label]
}

// Add consumes f. Futures that have already resolved come out in the order of their adding, so add
// within a batch to be sure of the order of their completions.
func (s *Set[Label]) Add(f Future, label Label) { s.futures.Add(completion.Future(f), label) }

// Next takes a future out of the set, and returns its label and its result. It waits as
// [Future.Wait] does. If ctx ends first or the set is empty, it takes nothing, and returns the zero
// label and the context's error or [ErrEmptySet]. Any other error is that of the future.
func (s *Set[Label]) Next(ctx context.Context) (Label, Completion, error) {
	var c Completion
	var result completion.Result
	label, err := s.futures.Next(ctx, &result)
	if err == nil {
		err = c.describe(&result)
	}
	return label, c, err
}

// Len is the number of futures in the set.
func (s *Set[Label]) Len() int { return s.futures.Len() }
