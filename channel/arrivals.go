package channel

import (
	"context"
	"sync"
	"time"
)

// arrivals counts the clients that a listener has taken from its socket, and that Accept has yet to return.
type arrivals struct {
	mu      sync.Mutex
	count   int
	changed chan struct{} // closed when the count falls; nil unless somebody waits for that
}

func (a *arrivals) add() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count++
}

func (a *arrivals) done() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count--
	if a.changed != nil {
		close(a.changed)
		a.changed = nil
	}
}

// await returns once none is left, closed is closed, or the count has not fallen for as long as patience.
func (a *arrivals) await(ctx context.Context, closed <-chan struct{}, patience time.Duration) error {
	for {
		a.mu.Lock()
		if a.changed == nil {
			a.changed = make(chan struct{})
		}
		count, changed := a.count, a.changed
		a.mu.Unlock()
		if count == 0 {
			return nil
		}
		select {
		case <-changed:
		case <-closed:
			return nil
		case <-time.After(patience):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
