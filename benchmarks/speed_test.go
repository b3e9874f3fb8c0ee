//go:build linux

package benchmarks

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/units"
)

// grid measures a kind of work at each size on each transport. Adjust, if any, changes the job.
func grid(b *testing.B, work bench.Work, sizes []int, on []string, adjust ...func(*bench.Job)) {
	for _, size := range sizes {
		for _, transport := range on {
			j := job(transport, work, size)
			for _, change := range adjust {
				change(&j)
			}
			b.Run(fmt.Sprintf("size=%s/on=%s", units.Size(size), transport), func(b *testing.B) { measure(b, j) })
		}
	}
}

func asStream(j *bench.Job) {
	if j.Via == bench.Messages {
		j.Via = bench.Stream
	}
}

// series gives from, and each multiple by factor up to the limit, or up to short with -short.
func series(from, factor, limit, short int) (values []int) {
	if testing.Short() {
		limit = short
	}
	for n := from; n <= limit; n *= factor {
		values = append(values, n)
	}
	return values
}

func BenchmarkRoundTrip(b *testing.B) {
	grid(b, bench.RoundTrip, []int{64, 4 << 10, 64 << 10}, withGoTCP())
}

func BenchmarkRoundTripNeverSpinning(b *testing.B) {
	grid(b, bench.RoundTrip, []int{64}, transports(), func(j *bench.Job) { j.Settings.Spin = new(time.Duration) })
}

func BenchmarkRoundTripBesideIdleConns(b *testing.B) {
	grid(b, bench.RoundTrip, []int{64}, transports(), func(j *bench.Job) { j.Idle = 1000 })
}

// BenchmarkOneWay is also the series by size: time for each byte should not grow along it.
func BenchmarkOneWay(b *testing.B) { grid(b, bench.OneWay, series(64, 4, 256<<20, 1<<20), withGoTCP()) }

func BenchmarkBatched(b *testing.B) { grid(b, bench.Batched, []int{64, 1 << 10}, transports()) }

func BenchmarkOwnMemory(b *testing.B) {
	grid(b, bench.OwnMemory, series(1<<20, 64, 64<<20, 1<<20), transports())
}

func BenchmarkRead(b *testing.B)  { grid(b, bench.Read, []int{64, 64 << 10}, transports()) }
func BenchmarkWrite(b *testing.B) { grid(b, bench.Write, []int{64, 64 << 10}, transports()) }

func BenchmarkStreamRoundTrip(b *testing.B) {
	grid(b, bench.RoundTrip, []int{64}, withGoTCP(), asStream)
}

func BenchmarkStreamOneWay(b *testing.B) {
	grid(b, bench.OneWay, []int{64, 64 << 10}, withGoTCP(), asStream)
}

// BenchmarkConns is the series by active connections: neither the time for a message nor the
// memory for a connection should grow along it.
func BenchmarkConns(b *testing.B) {
	for _, work := range []struct {
		kind bench.Work
		size int
	}{{bench.RoundTrip, 64}, {bench.OneWay, 4 << 10}} {
		for _, conns := range series(1, 10, 1000, 100) {
			for _, on := range withGoTCP() {
				j := job(on, work.kind, work.size)
				j.Conns = conns
				b.Run(fmt.Sprintf("work=%s/conns=%d/on=%s", work.kind, conns, on), func(b *testing.B) {
					b.ReportMetric(growth(b, j)/float64(conns), "resident-B/conn")
					b.ReportMetric(hostLoadTime(), "host-load-ns")
				})
			}
		}
	}
}

// BenchmarkMemoryBySize reports what a connection holds after its messages, which should grow no
// faster than their size.
func BenchmarkMemoryBySize(b *testing.B) {
	for _, size := range series(64, 4, 256<<20, 256) {
		b.Run("size="+units.Size(size), func(b *testing.B) {
			b.ReportMetric(growth(b, job("shm", bench.OneWay, size)), "resident-B")
			b.ReportMetric(hostCopyTime(size), "host-copy-ns")
		})
	}
}

// growth measures a job, and gives the bytes by which the larger of the two processes grew.
func growth(b *testing.B, j bench.Job) float64 {
	s := open(b, j)
	clientBefore, serverBefore, err := s.Footprints(b.Context())
	require.NoError(b, err)
	warmUp(b, s, j)
	timePass(b, s, j)
	client, server, err := s.Footprints(b.Context())
	require.NoError(b, err)
	return float64(max(client.Since(clientBefore).Resident, server.Since(serverBefore).Resident))
}
