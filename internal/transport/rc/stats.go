package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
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

func (u *Usage) add(more Usage) {
	u.Mapped += more.Mapped
	u.Registered += more.Registered
	u.Blocks += more.Blocks
}

func (u *Usage) addPool(pool mem.PoolStats) {
	u.add(Usage{Mapped: int64(pool.Mapped), Blocks: pool.Blocks})
}

// Stats takes a snapshot of all shards, with the devices that have since been closed.
func (t *Transport) Stats() (counters Counters, usage Usage) {
	for _, s := range t.shards {
		s.addStats(&counters, &usage)
	}
	return counters, usage
}

func (s *Shard) addStats(counters *Counters, usage *Usage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	counters.Add(s.past)
	usage.addPool(s.plain.Stats())
	for _, orphan := range s.orphans {
		usage.add(orphan.usage())
	}
	for c := range s.contexts {
		if c.ready.Load() {
			counters.Add(c.counters())
			c.slots.whileSteady(func(slots int) {
				usage.add(c.memory.usage())
				usage.Blocks -= slots
			})
		}
	}
}

func (c *deviceContext) counters() Counters {
	if !c.ready.Load() {
		return Counters{}
	}
	q := c.queue.Stats()
	counters := Counters{
		Polls: q.Polls, Completions: q.Completions, Events: q.Events, EmptyEvents: q.EmptyEvents,
		AckCalls: q.AckCalls, Arms: q.Arms, Parks: q.Parks,
		PoolMisses: c.memory.misses.Load(), CompletionErrors: c.router.failureCounts(),
	}
	if counter, ok := c.device.(driver.CallCounter); ok {
		counters.CCalls = counter.Calls()
	}
	return counters
}
