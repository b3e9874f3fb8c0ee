package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// A metric is one figure of a measurement. A count is that of the worse of the two processes.
type metric struct {
	name string
	unit string
}

// MarshalText makes a sample fit for JSON.
func (m metric) MarshalText() ([]byte, error) { return []byte(m.name + ":" + m.unit), nil }

// UnmarshalText undoes MarshalText.
func (m *metric) UnmarshalText(text []byte) error {
	m.name, m.unit, _ = strings.Cut(string(text), ":")
	return nil
}

var (
	median       = metric{"median", "ns"}
	mean         = metric{"mean", "ns"}
	p99          = metric{"p99", "ns"}
	rate         = metric{"rate", "/s"}
	bandwidth    = metric{"bandwidth", "B/s"}
	allocs       = metric{"allocations", ""}
	cCalls       = metric{"c-calls", ""}
	eventsPerAck = metric{"events-per-ack", ""}
	cpuShare     = metric{"cpu", "% of a core"}
	serverCPU    = metric{"server-cpu", "% of a core"}
	lateness     = metric{"lateness", "ns"} // of the median paced request
	memory       = metric{"memory", "KiB"}
	resident     = metric{"resident", "KiB"}
	serverMemory = metric{"server-memory", "KiB"} // private and shared
	fds          = metric{"descriptors", ""}
	goroutines   = metric{"goroutines", ""}
)

type sample map[metric]float64

// A probe takes one measurement.
type probe struct {
	name     string
	settings string // of an outside tool, once it has been tuned
	take     func(ctx context.Context, r *rig) (sample, error)
}

// probeTime bounds one measurement.
const probeTime = 90 * time.Second

// A rig takes measurements.
type rig struct {
	runs     int
	quick    bool
	log      io.Writer
	simnic   string // the script
	profiles string // a folder for callgrind's output, if it is to be kept
	card     *card  // found on first use
}

// duration is how long a measurement should last, given its usual length.
func (r *rig) duration(usual time.Duration) time.Duration {
	if r.quick {
		return usual / 10
	}
	return usual
}

// crowd is how many connections or processes to make, given the usual number.
func (r *rig) crowd(usual int) int {
	if r.quick {
		return usual / 10
	}
	return usual
}

// The usual lengths of a measurement.
const (
	hostTime  = 300 * time.Millisecond
	rdmaTime  = 800 * time.Millisecond  // Soft-RoCE is a hundred times slower
	busyTime  = 1500 * time.Millisecond // a round trip can take several time slices
	pacedTime = time.Second
	idleTime  = 2 * time.Second
)

// A series is the outcome of a probe's runs.
type series struct {
	samples []sample
	err     error
}

// repeat takes the probes in turn, once for each run. A probe that fails is not tried again.
func (r *rig) repeat(ctx context.Context, probes []*probe) map[*probe]*series {
	all := make(map[*probe]*series)
	for run := 0; run < r.runs && ctx.Err() == nil; run++ {
		began := time.Now()
		for _, p := range probes {
			if all[p] == nil {
				all[p] = new(series)
			}
			if s := all[p]; s.err == nil && len(s.samples) == run {
				limited, cancel := context.WithTimeout(ctx, probeTime)
				taken, err := p.take(limited, r)
				cancel()
				s.samples, s.err = append(s.samples, taken), err
			}
		}
		fmt.Fprintf(r.log, "run %d of %d took %.1fs\n", run+1, r.runs, time.Since(began).Seconds())
	}
	return all
}

// withServer starts a new second process for each measurement, since where the two land on the
// processors decides much of the result.
func withServer(ctx context.Context, role string, measure func(address string) (sample, error)) (sample, error) {
	second, err := bench.Spawn(ctx, role)
	if err != nil {
		return nil, err
	}
	s, err := measure(second.Address)
	return s, errors.Join(err, second.Close())
}

func jobProbe(job bench.Job) *probe {
	name, usual := "Verbena", hostTime
	switch {
	case job.Busy:
		usual = busyTime
	case job.Rate > 0:
		usual = pacedTime
	case job.Settings.Transport == "rdma":
		usual = rdmaTime
	}
	if job.Via == bench.TCP {
		name = "Go TCP"
	} else if spin := job.Settings.Spin; spin != nil && *spin > 0 {
		name = fmt.Sprint("Verbena, spinning ", *spin)
	}
	return &probe{name: name, take: func(ctx context.Context, r *rig) (sample, error) {
		job := job
		job.Idle = r.crowd(job.Idle)
		s, err := measureJob(ctx, bench.RoleJobs, job, r.duration(usual))
		if err == nil && job.Rate > 0 && !r.quick {
			err = checkPace(s, job.Rate)
		}
		return s, err
	}}
}

// checkPace refuses a measurement whose requests came in bunches, which cost a server less.
func checkPace(s sample, perSecond int) error {
	late, interval := time.Duration(s[lateness]), time.Second/time.Duration(perSecond)
	if late > interval/4 {
		return fmt.Errorf("the machine is too busy to send a request every %v: the median one was %v late", interval, late)
	}
	return nil
}

func measureJob(ctx context.Context, role string, job bench.Job, duration time.Duration) (sample, error) {
	return withServer(ctx, role, func(address string) (sample, error) {
		result, _, err := bench.Run(ctx, address, job, bench.Limit{Duration: duration})
		if err != nil {
			return nil, err
		}
		return sampleOf(result), nil
	})
}

func sampleOf(r bench.Result) sample {
	perAck := func(u bench.Usage) float64 { return float64(u.Events) / float64(max(u.AckCalls, 1)) }
	s := sample{
		mean: 1e9 / r.Rate(), rate: r.Rate(), bandwidth: r.Bandwidth(),
		allocs:       r.Per(max(r.Client.Allocs, r.Server.Allocs)),
		cCalls:       r.Per(max(r.Client.CCalls, r.Server.CCalls)),
		eventsPerAck: min(perAck(r.Client), perAck(r.Server)),
		serverCPU:    100 * float64(r.Server.CPU) / float64(r.Elapsed),
	}
	if r.Lateness != nil {
		s[lateness] = float64(r.Lateness.Percentile(50))
	}
	if r.Latency != nil {
		s[median], s[p99] = float64(r.Latency.Percentile(50)), float64(r.Latency.Percentile(99))
	}
	return s
}

// idle is a job that has only idle connections.
func idle(transport string, conns int) bench.Job {
	return onConns(0, besideIdle(conns, messages(transport, bench.RoundTrip, 64)))
}

func idleSession(usual bench.Job, measure func(context.Context, *rig, *bench.Session) (sample, error)) *probe {
	return &probe{name: "Verbena", take: func(ctx context.Context, r *rig) (sample, error) {
		job := besideIdle(r.crowd(usual.Idle), usual)
		return withServer(ctx, bench.RoleJobs, func(address string) (sample, error) {
			session, err := bench.Open(ctx, address, job)
			if err != nil {
				return nil, err
			}
			s, err := measure(ctx, r, session)
			return s, errors.Join(err, session.Close())
		})
	}}
}

func idleProbe(job bench.Job) *probe {
	return idleSession(job, func(ctx context.Context, r *rig, s *bench.Session) (sample, error) {
		if err := s.Connect(ctx); err != nil {
			return nil, err
		}
		// This finishes the collection of the handshakes' garbage, which is no cost of idling.
		if _, _, err := s.Footprints(ctx); err != nil {
			return nil, err
		}
		result, err := s.Pass(ctx, bench.Limit{Duration: r.duration(idleTime)})
		return sample{cpuShare: 100 * float64(max(result.Client.CPU, result.Server.CPU)) / float64(result.Elapsed)}, err
	})
}

// footprintProbe charges the connections with all that an endpoint gains after Open.
func footprintProbe(job bench.Job) *probe {
	return idleSession(job, func(ctx context.Context, r *rig, s *bench.Session) (sample, error) {
		clientBefore, serverBefore, err := s.Footprints(ctx)
		if err != nil {
			return nil, err
		}
		if err := s.Connect(ctx); err != nil {
			return nil, err
		}
		client, server, err := s.Footprints(ctx)
		client, server = client.Since(clientBefore), server.Since(serverBefore)
		conns := float64(r.crowd(job.Idle))
		each := func(a, b int64) float64 { return float64(max(a, b)) / conns }
		return sample{
			memory: each(client.Memory, server.Memory) / kib, resident: each(client.Resident, server.Resident) / kib,
			fds: each(client.FDs, server.FDs), goroutines: each(client.Goroutines, server.Goroutines),
			serverMemory: float64(server.Held) / conns / kib,
		}, err
	})
}
