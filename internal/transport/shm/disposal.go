//go:build linux

package shm

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxDisposals is how many descriptors may wait to be closed, before no more visitors are accepted.
	maxDisposals = 256
	// disposalWait bounds what a stranger can add to the closing of a shard.
	disposalWait = time.Second
)

// A disposal closes, on a goroutine of its own, descriptors that another user has had a hand in. Closing
// one can take as long as that user likes: it may be a lingering socket, or have one in flight.
type disposal struct {
	mu    sync.Mutex
	queue []func()
	done  chan struct{} // closed when the latest goroutine has ended
}

func (d *disposal) add(closeIt func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.queue = append(d.queue, closeIt); len(d.queue) == 1 {
		d.done = make(chan struct{})
		go d.work(closeIt, d.done)
	}
}

// close disposes of descriptors. An error could tell us nothing that we would act on.
func (d *disposal) close(fds ...int) {
	for _, fd := range fds {
		d.add(func() { _ = unix.Close(fd) })
	}
}

func (d *disposal) work(next func(), done chan struct{}) {
	defer close(done)
	for next != nil {
		next()
		d.mu.Lock()
		if d.queue, next = d.queue[1:], nil; len(d.queue) > 0 {
			next = d.queue[0]
		}
		d.mu.Unlock()
	}
}

func (d *disposal) full() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.queue) >= maxDisposals
}

// wait follows the last add.
func (d *disposal) wait() {
	if d.done == nil {
		return
	}
	select {
	case <-d.done:
	case <-time.After(disposalWait):
	}
}
