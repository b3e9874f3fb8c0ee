//go:build linux

package completion

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// crowd wakes enough waiters for a handoff, and keeps them from running until the result is called.
// They then leave for good.
func crowd(t *testing.T, r *rig) (run func()) {
	var mu sync.Mutex
	var cond Cond
	var waiters sync.WaitGroup
	ctx, count := testContext(t), uint64(r.handoff.enough)+1 // one waits on the descriptor
	for range count {
		waiters.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			assert.NoError(t, cond.wait(ctx, r.Queue, &mu, false))
		})
	}
	eventually(t, func() bool { return r.Stats().Parks == count })
	mu.Lock()
	cond.Broadcast()
	run = sync.OnceFunc(func() {
		mu.Unlock()
		waiters.Wait()
	})
	t.Cleanup(run)
	return run
}

func TestAQueueWaitsForThoseItWokeAndTheyAttendToIt(t *testing.T) {
	for name, config := range map[string]Config{"sleeping": sleeping, "spinning": {}} {
		t.Run(name, func(t *testing.T) {
			r := newRigs(t, 1, config)[0]
			run := crowd(t, r)
			before, f, waited := r.Stats(), r.expect(1), make(chan error, 1)
			r.complete(1)
			go func() {
				_, err := f.Wait(testContext(t))
				waited <- err
			}()
			eventually(t, func() bool {
				now := r.Stats()
				return now.Completions > 0 || now.Parks > before.Parks && now.Events > before.Events
			})
			require.Zero(t, r.Stats().Completions)
			require.Equal(t, before.Arms, r.Stats().Arms)

			run()
			require.NoError(t, <-waited)
			r.complete(2)
			eventually(t, func() bool { return r.Stats().Completions == 2 })
		})
	}
}

func TestCatchUpDoesNotWaitForThoseWhoWereWoken(t *testing.T) {
	r := newRigs(t, 1, sleeping)[0]
	crowd(t, r)
	r.complete(make([]uint64, 3*PollBatch)...)
	r.CatchUp()
	require.EqualValues(t, 3*PollBatch, r.Stats().Completions)
}
