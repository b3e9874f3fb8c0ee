//go:build linux

package rpc

import (
	"context"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAWaiterThatGivesUpLeavesNoReplyInItsSlot(t *testing.T) {
	for range 200 {
		s := newSession(nil, 1, 1)
		sl, _ := s.acquire(context.Background(), 0)
		ctx, cancel := context.WithCancel(context.Background())
		got := make(chan *slot)
		go func() { sl, _ := s.acquire(ctx, 0); got <- sl }()
		for s.mu.Lock(); s.waiters.Len() == 0; s.mu.Lock() {
			s.mu.Unlock()
			runtime.Gosched()
		}
		cancel()
		sl.held, sl.abandoned = false, true
		s.answer(sl, reply{}) // frees the slot, which goes to the waiter
		s.answer(sl, reply{}) // the server repeats itself
		s.mu.Unlock()
		if <-got == nil {
			require.Empty(t, sl.reply)
		}
	}
}
