package session

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// lazyLimit bounds the memory of the lazy messages that an endpoint has half received.
const lazyLimit int64 = 2 * wire.MaxMessage

// Budgets bound what the peers of one endpoint can make it hold. The zero value is ready.
type Budgets struct {
	growth atomic.Int64 // of all credit windows, in bytes
	lazy   lazyBudget
}

// InUse gives the bytes that credit windows have grown by, and those of lazy messages.
func (b *Budgets) InUse() (growth, lazy int64) {
	b.lazy.mu.Lock()
	defer b.lazy.mu.Unlock()
	return b.growth.Load(), b.lazy.used
}

func (b *Budgets) growWindow(n, limit int) bool {
	if b.growth.Add(int64(n)) > int64(limit) {
		b.shrinkWindow(n)
		return false
	}
	return true
}

func (b *Budgets) shrinkWindow(n int) { b.growth.Add(-int64(n)) }

// A lazyBudget serves messages in the order in which they were asked for, so that a long one is not
// starved by shorter ones.
type lazyBudget struct {
	mu      sync.Mutex
	used    int64
	waiters completion.WaitQueue
}

func (b *lazyBudget) fits(n int) bool { return int64(n) <= lazyLimit-b.used }

func (b *lazyBudget) tryTake(n int) bool {
	if n == 0 {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	ok := b.waiters.Empty() && b.fits(n)
	if ok {
		b.used += int64(n)
	}
	return ok
}

func (b *lazyBudget) take(ctx context.Context, n int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.waiters.Await(ctx, nil, &b.mu, func() bool { return b.fits(n) })
	if err == nil {
		b.used += int64(n)
	}
	return err
}

func (b *lazyBudget) give(n int) {
	if n == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= int64(n)
	b.waiters.Wake()
}
