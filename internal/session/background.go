package session

import (
	"context"
	"sync"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// background maps and pins memory for large messages, which takes too long for a poller to wait for.
// It implements proto.Pinner and proto.Allocator, whose methods are called under the send lock. Its
// goroutines exist only while there is work.
type background struct {
	session *Session
	tasks   sync.WaitGroup // also counts the users who are in Remote.Pin

	// Guarded by the send lock.
	queue      []func()
	working    bool
	lazyID     uint32 // of the message that waits for memory
	cancelLazy context.CancelFunc
}

// later runs tasks one at a time, so that a peer cannot make us start many goroutines.
func (b *background) later(task func()) {
	b.queue = append(b.queue, task)
	if !b.working {
		b.working = true
		b.tasks.Go(b.work)
	}
}

func (b *background) work() {
	for mu := b.session.Sender.mu; ; {
		mu.Lock()
		queue := b.queue
		b.queue, b.working = nil, len(queue) > 0
		mu.Unlock()
		if len(queue) == 0 {
			return
		}
		for _, task := range queue {
			task()
		}
	}
}

// wait is called once the link has ended, when nothing but a task starts another.
func (b *background) wait() { b.tasks.Wait() }

func (b *background) PinLater(view mem.View, use transport.Use, done func(transport.Pin, error) (used bool)) {
	s := b.session
	view.Block.Ref(1)
	b.later(func() {
		pin, err := s.parts.Remote.Pin(view, use)
		s.lock()
		defer s.reactAndUnlock()
		if !done(pin, err) && err == nil {
			pin.Close()
		}
		view.Block.Unref()
	})
}

func (b *background) Allocate(id uint32, n, budgeted int) *mem.Block {
	s := b.session
	reserved := s.config.Budgets.lazy.tryTake(budgeted)
	if reserved {
		if block := s.parts.Memory.TakeIdle(n); block != nil {
			return block
		}
	}
	if budgeted == 0 {
		b.later(func() { b.allocate(id, n, 0) })
		return nil
	}
	// One lazy message moves at a time, so there is one such goroutine at a time.
	ctx, cancel := context.WithCancel(context.Background())
	b.lazyID, b.cancelLazy = id, cancel
	b.tasks.Go(func() {
		defer cancel()
		if reserved || s.config.Budgets.lazy.take(ctx, budgeted) == nil {
			b.allocate(id, n, budgeted)
		}
	})
	return nil
}

func (b *background) allocate(id uint32, n, budgeted int) {
	s := b.session
	block, failure := s.parts.Memory.Alloc(n)
	if failure == nil {
		s.parts.Memory.Register(block)
	}
	// The reader may have released that block since the poller found none. Unless the pool grows all
	// the same, every message of a steady flow could come this way.
	if failure == nil && budgeted == 0 {
		if next, err := s.parts.Memory.Alloc(n); err == nil {
			next.Unref()
		}
	}
	s.lock()
	defer s.reactAndUnlock()
	taken, err := s.inbounds.Allocated(id, block, failure)
	if err != nil {
		s.Abort(err)
	}
	if !taken {
		s.config.Budgets.lazy.give(budgeted)
	}
	if !taken && failure == nil {
		block.Unref()
	}
}

func (b *background) AllocateNow(n int) (*mem.Block, error) {
	return b.session.parts.Memory.AllocPlain(n)
}

func (b *background) Forget(id uint32, budgeted int) {
	if b.cancelLazy != nil && id == b.lazyID {
		b.cancelLazy()
		b.cancelLazy = nil
	}
	b.session.config.Budgets.lazy.give(budgeted)
}
