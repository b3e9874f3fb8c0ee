package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// Stats takes a snapshot of all shards, with the devices that have since been closed.
func (t *Transport) Stats() (counters transport.Counters, usage transport.Usage) {
	for _, s := range t.shards {
		s.addStats(&counters, &usage)
	}
	return counters, usage
}

func (s *Shard) addStats(counters *transport.Counters, usage *transport.Usage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	counters.Add(s.past)
	usage.AddPool(s.plain.Stats())
	for _, orphan := range s.orphans {
		usage.Add(orphan.usage())
	}
	for c := range s.contexts {
		if c.ready.Load() {
			counters.Add(c.counters())
			c.receives.whileSteady(func(slots int) {
				usage.Add(c.memory.usage())
				usage.Blocks -= slots
			})
		}
	}
}

func (c *deviceContext) counters() transport.Counters {
	if !c.ready.Load() {
		return transport.Counters{}
	}
	counters := transport.CountersOf(c.queue)
	counters.PoolMisses, counters.CompletionErrors = c.memory.misses.Load(), c.router.failureCounts()
	if counter, ok := c.device.(driver.CallCounter); ok {
		counters.CCalls = counter.Calls()
	}
	return counters
}
