package channel

import "sync"

// arrivals counts the clients that a listener has taken from its socket, and that Accept has yet to return.
// The socket counts as one while it is open, so the count reaches zero only once.
type arrivals struct {
	mu    sync.Mutex
	count int
	none  chan struct{} // closed when the count reaches zero
}

func newArrivals() *arrivals { return &arrivals{count: 1, none: make(chan struct{})} }

func (a *arrivals) add() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count++
}

func (a *arrivals) done() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.count--; a.count == 0 {
		close(a.none)
	}
}
