package transport

import (
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// Counters count the work of completion queues. channel.DeviceStats describes them.
type Counters struct {
	Polls            uint64
	Completions      uint64
	Events           uint64
	EmptyEvents      uint64
	AckCalls         uint64
	Arms             uint64
	Parks            uint64
	PoolMisses       uint64
	CCalls           uint64
	CompletionErrors map[string]uint64
}

// CountersOf takes a snapshot of one queue.
func CountersOf(queue *completion.Queue) Counters {
	q := queue.Stats()
	return Counters{
		Polls: q.Polls, Completions: q.Completions, Events: q.Events, EmptyEvents: q.EmptyEvents,
		AckCalls: q.AckCalls, Arms: q.Arms, Parks: q.Parks,
	}
}

// Add adds more to c.
func (c *Counters) Add(more Counters) {
	c.Polls += more.Polls
	c.Completions += more.Completions
	c.Events += more.Events
	c.EmptyEvents += more.EmptyEvents
	c.AckCalls += more.AckCalls
	c.Arms += more.Arms
	c.Parks += more.Parks
	c.PoolMisses += more.PoolMisses
	c.CCalls += more.CCalls
	for status, n := range more.CompletionErrors {
		if c.CompletionErrors == nil {
			c.CompletionErrors = map[string]uint64{}
		}
		c.CompletionErrors[status] += n
	}
}

// Usage is how much memory is held.
type Usage struct {
	Mapped, Registered int64 // bytes
	Blocks             int   // that a user, a request or an unread message holds
}

// Add adds more to u.
func (u *Usage) Add(more Usage) {
	u.Mapped += more.Mapped
	u.Registered += more.Registered
	u.Blocks += more.Blocks
}

// AddPool adds the memory of a pool or a ring.
func (u *Usage) AddPool(pool mem.PoolStats) {
	u.Add(Usage{Mapped: int64(pool.Mapped), Blocks: pool.Blocks})
}
