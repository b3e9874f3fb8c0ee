//go:build linux

package benchmarks

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// slice is one operation of BenchmarkNeighbours.
const slice = 20 * time.Millisecond

// BenchmarkNeighbours shows what an echo does to the rest of its process: to a TCP echo, and to a
// timer of 1 ms. Go polls the network only when a processor has nothing to run, and otherwise
// every 10 ms, so a waiter that spun without bound would add that much to their tails. Compare
// on=shm with on=go-tcp, where the first echo is on TCP too.
func BenchmarkNeighbours(b *testing.B) {
	for _, busy := range []bool{false, true} {
		for _, procs := range []int{1, 2} {
			for _, on := range withGoTCP() {
				b.Run(fmt.Sprintf("busy=%t/procs=%d/on=%s", busy, procs, on), func(b *testing.B) {
					echo := job(on, bench.RoundTrip, 64)
					echo.Procs = procs
					neighbours(b, echo, busy)
				})
			}
		}
	}
}

func neighbours(b *testing.B, echo bench.Job, busy bool) {
	jobs := map[string]bench.Job{"echo": echo, "tcp": job(goTCP, bench.RoundTrip, 64)}
	sessions := make(map[string]*bench.Session)
	for name, j := range jobs {
		sessions[name] = open(b, j)
		warmUp(b, sessions[name], j)
	}
	if busy {
		defer bench.Occupy()()
	}
	b.ResetTimer()
	var mu sync.Mutex
	report := func(name string, h *bench.Histogram) {
		mu.Lock()
		defer mu.Unlock()
		b.ReportMetric(float64(h.Percentile(50)), name+"-p50-ns")
		b.ReportMetric(float64(h.Percentile(99)), name+"-p99-ns")
		b.ReportMetric(float64(h.Max()), name+"-max-ns")
	}
	duration := time.Duration(b.N) * slice
	var echoes sync.WaitGroup
	for name, s := range sessions {
		echoes.Go(func() {
			if r, err := s.Pass(b.Context(), bench.Limit{Duration: duration}); assert.NoError(b, err) {
				report(name, r.Latency)
			}
		})
	}
	var late bench.Histogram
	for began := time.Now(); time.Since(began) < duration; {
		asleep := time.Now()
		time.Sleep(time.Millisecond)
		late.Add(time.Since(asleep) - time.Millisecond)
	}
	echoes.Wait()
	report("timer-late", &late)
	b.ReportMetric(0, "ns/op") // it is fixed
}
