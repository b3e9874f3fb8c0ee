package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/units"
)

const benchHelp = `Usage: verbena bench [flags] [SERVER]
       verbena bench -listen ADDRESS [-device LIST]

Bench measures round trips and one-way traffic on the best transport, and the same on Go's TCP.
Without a server's address it starts a second process on this host. The client's settings, apart
from its devices, apply to both ends.

Examples:

  verbena bench                          two processes on this host
  verbena bench -transport rdma          the same, through this host's card
  verbena bench -listen :7471            on one host, and on another:
  verbena bench 192.0.2.1
  verbena bench 192.0.2.1 -sizes 4k,1MiB -conns 16 -duration 5s --json
  verbena bench 192.0.2.1 -blocks 16k    also read scattered pages by block lists
`

// batchedUpTo is the largest size at which the batch calls are measured too.
const batchedUpTo = 1024

type benchFlags struct {
	peerFlags
	sizes    []int
	blocks   []int // sizes of pages
	conns    int
	duration time.Duration
	tcp      bool
}

func declareBench(flags *flag.FlagSet) action {
	b := benchFlags{sizes: []int{64, 4 << 10, 64 << 10, 1 << 20}}
	b.declare(flags)
	flags.Func("sizes", "the `sizes` of messages (default 64,4KiB,64KiB,1MiB)", setSizes(&b.sizes))
	flags.Func("blocks", "also read block lists of scattered pages of these `sizes`", setSizes(&b.blocks))
	flags.IntVar(&b.conns, "conns", 1, "the `number` of connections, all active at once")
	b.duration = 500 * time.Millisecond
	flags.Func("duration", "the `time` of each measurement, after a fifth as much to warm up (default 500ms)", func(text string) (err error) {
		if b.duration, err = time.ParseDuration(strings.TrimSpace(text)); err != nil || b.duration <= 0 {
			return errors.New("want a positive duration such as 500ms or 10s")
		}
		return nil
	})
	flags.BoolVar(&b.tcp, "tcp", true, "measure Go's TCP too")
	flags.BoolVar(&b.settings.BusyPoll, "busy-poll", false, "poll all the time, and never sleep")
	flags.Func("transport", "the `transport`: auto, rdma, shm or tcp (default auto)", func(text string) error {
		b.settings.Transport = strings.ToLower(strings.TrimSpace(text))
		if !slices.Contains([]string{"auto", "rdma", "shm", "tcp"}, b.settings.Transport) {
			return errors.New("want auto, rdma, shm or tcp")
		}
		return nil
	})
	flags.Func("spin", "the `time` for which a waiter polls before it sleeps; 0 for never", func(text string) error {
		spin, err := time.ParseDuration(strings.TrimSpace(text))
		if err != nil || spin < 0 {
			return errors.New("want a duration such as 20us, or 0")
		}
		b.settings.Spin = &spin
		return nil
	})
	return func(ctx context.Context, c *console, args []string) error {
		server, err := b.peer(flags, args)
		switch {
		case err != nil:
			return err
		case b.listen != "":
			return serve(ctx, c, b.peerFlags, bench.Server{})
		}
		return b.run(ctx, c, server)
	}
}

func setSizes(sizes *[]int) func(list string) error {
	return func(list string) error {
		*sizes = nil
		for text := range strings.SplitSeq(list, ",") {
			size, err := units.ParseSize(text)
			if err != nil {
				return err
			}
			*sizes = append(*sizes, size)
		}
		return nil
	}
}

// modelled reports whether the traffic is on the modelled NIC.
func (b *benchFlags) modelled() bool { return b.settings.Transport == "rdma" && bench.OnModel() }

// plan gives Verbena's jobs, in the order of the report.
func (b *benchFlags) plan() ([]bench.Job, error) {
	if b.conns < 1 || b.conns > bench.MaxConns {
		return nil, usagef("-conns must be from 1 to %d", bench.MaxConns)
	}
	var jobs []bench.Job
	for _, work := range []bench.Work{bench.RoundTrip, bench.OneWay, bench.Batched, bench.Blocks} {
		sizes := b.sizes
		if work == bench.Blocks {
			sizes = b.blocks
		}
		for _, size := range sizes {
			job := bench.Job{Work: work, Via: bench.Messages, Size: size, Conns: b.conns, Settings: b.settings}
			job.Hollow = b.modelled() && work != bench.Batched
			if err := job.Validate(); err != nil {
				return nil, usageError{err}
			}
			if work != bench.Batched || size <= batchedUpTo {
				jobs = append(jobs, job)
			}
		}
	}
	return jobs, nil
}

func (b *benchFlags) run(ctx context.Context, c *console, server string) (err error) {
	if err := b.fillFromEnvironment(); err != nil {
		return err
	}
	jobs, err := b.plan()
	if err != nil {
		return err
	}
	r := benchReport{
		Version: version(), Server: server, Processors: runtime.GOMAXPROCS(0),
		Conns: b.conns, Duration: b.duration, Settings: b.settings, Modelled: b.modelled(),
	}
	if server == "" {
		second, spawnErr := bench.Spawn(ctx, bench.RoleJobs)
		if spawnErr != nil {
			return spawnErr
		}
		defer func() { err = errors.Join(err, second.Close()) }()
		server = second.Address
	}
	for i, job := range jobs {
		c.progress(fmt.Sprintf("[%d/%d] %s of %s", i+1, len(jobs), job.Work, units.Size(job.Size)))
		if err := b.compare(ctx, server, job, &r); err != nil {
			if len(r.Results) > 0 && !c.json {
				err = errors.Join(err, c.show(r))
			}
			return err
		}
	}
	return c.show(r)
}

// fillFromEnvironment makes the client's environment reach the server too, and show in the report.
func (b *benchFlags) fillFromEnvironment() error {
	if err := bench.CheckSettings(b.settings); err != nil {
		return err
	}
	if b.settings.Transport == "" {
		b.settings.Transport = strings.ToLower(strings.TrimSpace(os.Getenv("VERBENA_TRANSPORT")))
	}
	if b.settings.Device == "" {
		b.settings.Device = strings.TrimSpace(os.Getenv("VERBENA_DEVICE"))
	}
	if spin, err := time.ParseDuration(strings.TrimSpace(os.Getenv("VERBENA_SPIN"))); err == nil && b.settings.Spin == nil {
		b.settings.Spin = &spin
	}
	b.settings.TrafficClass, b.settings.ServiceLevel = b.settings.Marks()
	return nil
}

// compare adds a job's figures to the report, and those of the same work on Go's TCP.
func (b *benchFlags) compare(ctx context.Context, server string, job bench.Job, r *benchReport) error {
	limit := bench.Limit{Duration: b.duration}
	ours, path, err := bench.Run(ctx, server, job, limit)
	if err != nil {
		return fmt.Errorf("%s of %s: %w", job.Work, units.Size(job.Size), err)
	}
	if len(r.Results) == 0 {
		r.Path = path
	} else if path.Transport != r.Path.Transport {
		return fmt.Errorf("the transport changed from %s to %s during the run: %v", r.Path.Transport, path.Transport, path.PassedOver)
	}
	row := comparison{Work: job.Work, Size: job.Size, Verbena: figuresOf(ours)}
	if b.tcp && (job.Work == bench.RoundTrip || job.Work == bench.OneWay) {
		job.Via, job.Hollow = bench.TCP, false
		theirs, _, err := bench.Run(ctx, server, job, limit)
		if err != nil {
			return fmt.Errorf("%s of %s on Go's TCP: %w", job.Work, units.Size(job.Size), err)
		}
		row.TCP = figuresOf(theirs)
	}
	r.Results = append(r.Results, row)
	return nil
}
