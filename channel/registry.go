package channel

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// A member is a connection as its endpoint sees it: a *Conn or a *bareStream.
type member interface {
	describe() *identity
	Stats() ConnStats
	rails() []Rail
	// idleBuffers counts the blocks that it keeps for reuse.
	idleBuffers() int
	// tick is the janitor's visit, of which limit make up timeout.
	tick(limit int, timeout time.Duration)
	// beginClose does not wait. The error of the finish that it returns says that bytes may have been lost.
	beginClose() (finish func() error)
	// cutOff ends the connection without a word to the peer, and does not wait.
	cutOff(cause error)
	// asStream is for a member that was dialled or accepted as a stream.
	asStream() *Stream
}

// A registry holds an endpoint's connections, from their handshake until their Close is over.
type registry struct {
	limit int // zero is none

	mu        sync.Mutex
	members   map[member]struct{}
	emptied   chan struct{} // closed when the last member goes; nil unless somebody waits for that
	admitted  int           // connections that count towards the limit
	past      ConnStats     // of the connections that were closed
	pastRails []RailStats

	opened, failed, handshakesFailed uint64
}

type connLimitError int

func (e connLimitError) Error() string {
	return fmt.Sprintf("the endpoint is at its limit of %d connections (Config.MaxConns)", int(e))
}

func (connLimitError) Unwrap() error { return ErrTooManyConns }

// reserve takes one of MaxConns for a handshake, which passes it to adopt or to unreserve.
func (r *registry) reserve() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.limit > 0 && r.admitted >= r.limit {
		return connLimitError(r.limit)
	}
	r.admitted++
	return nil
}

func (r *registry) unreserve() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.admitted--
}

func (r *registry) adopt(m member) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.members[m] = struct{}{}
	r.opened++
}

// forget is safe to call twice, and for a connection that was never adopted.
func (r *registry) forget(m member) {
	stats, rails := m.Stats(), m.rails()
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.members[m]; !known {
		return
	}
	delete(r.members, m)
	r.admitted--
	r.past.add(stats)
	r.pastRails = addRails(r.pastRails, rails, false)
	if len(r.members) == 0 && r.emptied != nil {
		close(r.emptied)
		r.emptied = nil
	}
}

func (r *registry) list() []member {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.members))
}

// whenEmpty returns a channel that is closed once no member is left.
func (r *registry) whenEmpty() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.members) == 0 {
		empty := make(chan struct{})
		close(empty)
		return empty
	}
	if r.emptied == nil {
		r.emptied = make(chan struct{})
	}
	return r.emptied
}

// count adds one to a counter of the registry.
func (r *registry) count(counter *uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	*counter++
}

// stats leaves BuffersInUse as a correction to what the pools count.
func (r *registry) stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats := Stats{
		ConnStats: r.past, Conns: map[Transport]int{}, Rails: slices.Clone(r.pastRails),
		ConnsOpened: r.opened, ConnsFailed: r.failed, HandshakesFailed: r.handshakesFailed,
	}
	for m := range r.members {
		stats.add(m.Stats())
		stats.Rails = addRails(stats.Rails, m.rails(), true)
		stats.Conns[m.describe().choice.Transport]++
		stats.BuffersInUse -= m.idleBuffers()
	}
	return stats
}
