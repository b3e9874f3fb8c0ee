package rpc

import (
	"context"
	"errors"
	"math/bits"
	"sync/atomic"
	"time"
)

// ServerStats is a snapshot of a Server.
type ServerStats struct {
	Conns       int // that are open
	BusyWorkers int
	Queued      int // calls that wait for a worker
	// UnknownMethods counts the calls and streams that had no handler.
	UnknownMethods uint64
	// Calls and Streams have each method that has been used. Latency runs from the arrival of the
	// request until the handler has returned.
	Calls, Streams map[string]CallStats
}

// ClientStats is a snapshot of a Client.
type ClientStats struct {
	// Connects counts the attempts to connect that succeeded, and ConnectsFailed the others.
	Connects, ConnectsFailed uint64
	// Latency is what the caller sees, with any wait for a connection.
	Calls, Streams CallStats
}

// Add adds another client's counts.
func (s *ClientStats) Add(other ClientStats) {
	s.Connects += other.Connects
	s.ConnectsFailed += other.ConnectsFailed
	s.Calls.add(&other.Calls)
	s.Streams.add(&other.Streams)
}

// CallStats counts calls, or streams.
type CallStats struct {
	InFlight int
	// Each one that has ended counts in one of these, and in Latency.
	Succeeded, Failed, Cancelled, Expired uint64
	Latency                               Histogram
}

func (s *CallStats) add(other *CallStats) {
	s.InFlight += other.InFlight
	s.Succeeded += other.Succeeded
	s.Failed += other.Failed
	s.Cancelled += other.Cancelled
	s.Expired += other.Expired
	s.Latency.Sum += other.Latency.Sum
	for i, n := range other.Latency.Counts {
		s.Latency.Counts[i] += n
	}
}

// A Histogram counts durations in buckets, each twice as wide as the one before.
type Histogram struct {
	// Counts[i] counts the durations below Bound(i) that no earlier bucket has. The last bucket also has
	// all longer ones.
	Counts [28]uint64
	Sum    time.Duration
}

// Bound is the upper bound of a bucket: 1 µs for the first, and 67 s for the last but one.
func (h *Histogram) Bound(bucket int) time.Duration { return time.Microsecond << bucket }

// epoch lets a time be taken with one read of the clock, where time.Now makes two.
var epoch = time.Now()

func clock() time.Duration { return time.Since(epoch) }

// A meter keeps a CallStats. Its methods are safe from many goroutines.
type meter struct {
	begun, failed, cancelled, expired atomic.Uint64
	sum                               atomic.Int64
	buckets                           [len(Histogram{}.Counts)]atomic.Uint64
}

func (m *meter) begin() { m.begun.Add(1) }

func (m *meter) end(took time.Duration, err error) {
	took = max(took, 0)
	m.buckets[min(bits.Len64(uint64(took/time.Microsecond)), len(m.buckets)-1)].Add(1)
	m.sum.Add(int64(took))
	switch {
	case err == nil:
	case errors.Is(err, context.Canceled):
		m.cancelled.Add(1)
	case errors.Is(err, context.DeadlineExceeded):
		m.expired.Add(1)
	default:
		m.failed.Add(1)
	}
}

// snapshot reads the counters in the reverse of the order in which they are written, so that no
// difference is negative.
func (m *meter) snapshot() CallStats {
	s := CallStats{Failed: m.failed.Load(), Cancelled: m.cancelled.Load(), Expired: m.expired.Load()}
	s.Latency.Sum = time.Duration(m.sum.Load())
	var ended uint64
	for i := range m.buckets {
		s.Latency.Counts[i] = m.buckets[i].Load()
		ended += s.Latency.Counts[i]
	}
	s.Succeeded, s.InFlight = ended-s.Failed-s.Cancelled-s.Expired, int(m.begun.Load()-ended)
	return s
}
