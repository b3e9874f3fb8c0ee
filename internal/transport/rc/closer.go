package rc

import (
	"io"
	"sync"
)

// A deferredCloser frees regions and memory windows on a goroutine of its own. Each takes a system
// call, which a poller must not wait for.
type deferredCloser struct {
	report  func(error)
	workers sync.WaitGroup
	closing sync.Mutex // so that flush waits for what another has taken from the queue

	mu    sync.Mutex
	queue []io.Closer
}

// add never blocks.
func (d *deferredCloser) add(c io.Closer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.queue = append(d.queue, c); len(d.queue) == 1 {
		d.workers.Go(d.flush)
	}
}

// flush returns once everything that was added before has been closed.
func (d *deferredCloser) flush() {
	d.closing.Lock()
	defer d.closing.Unlock()
	d.mu.Lock()
	queue := d.queue
	d.queue = nil
	d.mu.Unlock()
	for _, c := range queue {
		d.report(c.Close())
	}
}

// wait is flush for good: nothing may be added any more.
func (d *deferredCloser) wait() { d.workers.Wait() }
