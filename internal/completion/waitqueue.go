package completion

import (
	"context"
	"sync"
)

// A WaitQueue hands something scarce to goroutines in the order in which they asked. Only the first
// of them is ever woken, and it wakes the next as it leaves, so a release wakes no more than it can
// serve, plus one. Its zero value is empty. One mutex, its owner's, is held round every call.
type WaitQueue struct {
	first, last *waiter
	own         waiter // saves a lone waiter the pool
}

type waiter struct {
	prev, next *waiter
	joined     bool
	cond       Cond
}

var spareWaiters = sync.Pool{New: func() any { return new(waiter) }}

// Empty reports whether nobody waits, so that a newcomer may help itself.
func (w *WaitQueue) Empty() bool { return w.first == nil }

// Wake tells the first waiter to look again. It never blocks.
func (w *WaitQueue) Wake() {
	if w.first != nil {
		w.first.cond.Broadcast()
	}
}

// Await returns once the caller is first and ready has returned true, or with the context's error.
// Ready is called with mu held, and also returns true for a failure that ends the wait. The caller
// takes its share before it unlocks mu. Meanwhile it drives q, as Cond.Wait does.
func (w *WaitQueue) Await(ctx context.Context, q *Queue, mu *sync.Mutex, ready func() bool) (err error) {
	self := &w.own
	if self.joined {
		self, _ = spareWaiters.Get().(*waiter)
	}
	w.join(self)
	for err == nil && (w.first != self || !ready()) {
		err = self.cond.wait(ctx, q, mu, w.first == self)
	}
	w.leave(self)
	if self != &w.own {
		spareWaiters.Put(self)
	}
	return err
}

func (w *WaitQueue) join(self *waiter) {
	self.prev, self.joined = w.last, true
	if w.last != nil {
		w.last.next = self
	} else {
		w.first = self
	}
	w.last = self
}

func (w *WaitQueue) leave(self *waiter) {
	if self.next != nil {
		self.next.prev = self.prev
	} else {
		w.last = self.prev
	}
	if self.prev != nil {
		self.prev.next = self.next
	} else {
		w.first = self.next
		w.Wake()
	}
	self.prev, self.next, self.joined = nil, nil, false
}
