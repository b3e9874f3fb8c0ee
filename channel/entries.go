package channel

import "sync/atomic"

// An entryBudget shares the completion queue's entries among a card's send queues, which together
// are far deeper than it. Every request takes one, signalled or not, because a flush reports all.
type entryBudget struct {
	total int32
	free  atomic.Int32
}

func (b *entryBudget) init(total int) {
	b.total = int32(total)
	b.free.Store(b.total)
}

// take reserves an entry. While they are scarce, each request must be signalled, so that idle
// connections hold none, and a connection that is due a completion gets no more, so that those
// with a dead peer hold few.
func (b *entryBudget) take(dueCompletion bool) (ok, scarce bool) {
	left := b.free.Add(-1)
	scarce = left < b.total/2
	if left < 0 || scarce && dueCompletion {
		b.free.Add(1)
		return false, true
	}
	return true, scarce
}

func (b *entryBudget) taken() int { return int(b.total - b.free.Load()) }

func (b *entryBudget) give(n uint32) { b.free.Add(int32(n)) }
