//go:build linux

package benchmarks

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/bench"
)

func TestMain(m *testing.M) {
	bench.Assume(nil)
	goleak.VerifyTestMain(m)
}

// goTCP stands among the transports for package net.
const goTCP = "go-tcp"

func transports() []string {
	if named, err := channel.ParseTransport(os.Getenv("VERBENA_TRANSPORT")); err == nil && named != channel.Auto {
		return []string{string(named)}
	}
	return []string{"shm", "tcp"}
}

func withGoTCP() []string { return append(transports(), goTCP) }

func job(on string, work bench.Work, size int) bench.Job {
	if on == goTCP {
		return bench.Job{Work: work, Via: bench.TCP, Size: size, Conns: 1}
	}
	return bench.Job{Work: work, Via: bench.Messages, Size: size, Conns: 1, Settings: bench.Settings{Transport: on}}
}

// open starts a second process, and prepares both for a job.
func open(b *testing.B, job bench.Job) *bench.Session {
	second, err := bench.Spawn(context.WithoutCancel(b.Context()), bench.RoleJobs)
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, second.Close()) })
	s, err := bench.Open(b.Context(), second.Address, job)
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, s.Close()) })
	return s
}

// warmUp connects, and sends enough to grow the pools and windows.
func warmUp(b *testing.B, s *bench.Session, job bench.Job) {
	require.NoError(b, s.Connect(b.Context()))
	_, err := s.Pass(b.Context(), bench.Limit{Count: max(b.N/5, job.Conns)})
	require.NoError(b, err)
}

// measure does b.N messages of a job.
func measure(b *testing.B, job bench.Job) {
	s := open(b, job)
	warmUp(b, s, job)
	timePass(b, s, job)
}

func timePass(b *testing.B, s *bench.Session, job bench.Job) {
	b.ReportAllocs()
	b.ResetTimer()
	r, err := s.Pass(b.Context(), bench.Limit{Count: b.N})
	b.StopTimer()
	require.NoError(b, err)
	b.ReportMetric(r.Per(int64(r.Elapsed)), "ns/op") // without the control messages around the pass
	b.ReportMetric(r.CPU(), "cpu-ns/op")
	b.ReportMetric(float64(r.Server.Allocs/r.Messages), "peer-allocs/op")
	if job.Settings.Transport == "rdma" {
		b.ReportMetric(r.Per(max(r.Client.CCalls, r.Server.CCalls)), "c-calls/op")
	}
	if r.Latency == nil {
		b.ReportMetric(r.Bandwidth()/1e6, "MB/s")
		return
	}
	b.ReportMetric(float64(r.Latency.Percentile(50)), "p50-ns")
	b.ReportMetric(float64(r.Latency.Percentile(99)), "p99-ns")
}
