package rpc

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAWaiterThatGivesUpLeavesNoReplyInItsSlot(t *testing.T) {
	for range 200 {
		synctest.Test(t, func(t *testing.T) {
			table := newSlotTable(limits{calls: 1, bytes: 1})
			sl, _ := table.acquire(t.Context(), 0)
			ctx, cancel := context.WithCancel(t.Context())
			got := make(chan *slot)
			go func() { sl, _ := table.acquire(ctx, 0); got <- sl }()
			synctest.Wait()
			table.mu.Lock()
			cancel()
			sl.held, sl.abandoned = false, true
			table.answer(sl, &frame{}) // frees the slot, which goes to the waiter
			table.answer(sl, &frame{}) // the server repeats itself
			table.mu.Unlock()
			if <-got == nil {
				require.Empty(t, sl.replied)
			}
		})
	}
}

// The server here takes the calls in turn, 7 ms each, and spends that on an expired call too.
func TestOverloadKeepsItsGoodput(t *testing.T) {
	goodput := func(callers int, timeout time.Duration) (succeeded, failed int) {
		synctest.Test(t, func(t *testing.T) {
			table, server, outcomes := newSlotTable(limits{calls: 8, bytes: 1}), make(chan struct{}, 1), make(chan bool, 1<<16)
			for end := time.Now().Add(30 * time.Second); callers > 0; callers-- {
				go func() {
					for time.Now().Before(end) {
						ctx, cancel := context.WithTimeout(t.Context(), timeout)
						if sl, err := table.acquire(ctx, 0); err == nil {
							server <- struct{}{}
							time.Sleep(7 * time.Millisecond)
							<-server
							table.withdraw(sl)
						}
						outcomes <- ctx.Err() == nil
						cancel()
					}
				}()
				time.Sleep(time.Millisecond)
			}
			time.Sleep(time.Minute)
			for len(outcomes) > 0 {
				if <-outcomes {
					succeeded++
				} else {
					failed++
				}
			}
		})
		return succeeded, failed
	}
	light, _ := goodput(4, 200*time.Millisecond)
	heavy, _ := goodput(200, 200*time.Millisecond)
	assert.Greater(t, heavy, light*9/10)
	_, failed := goodput(200, 2*time.Second)
	assert.Zero(t, failed, "callers that have time enough keep their order")
}
