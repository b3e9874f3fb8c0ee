package selftest

import (
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/units"
)

// A workload is a job of package bench, and the program of perftest that does the same.
type workload struct {
	work    bench.Work
	size    int
	program string
}

var workloads = []workload{
	{bench.RoundTrip, 64, "ib_send_lat"},
	{bench.OneWay, 64, "ib_send_bw"},
	{bench.OneWay, 1 << 20, "ib_send_bw"},
}

func (w workload) String() string       { return fmt.Sprintf("%s-%s", w.work, units.Size(w.size)) }
func (w workload) perftestName() string { return "perftest/" + w.String() }

// measure runs a workload on the route's port, as "verbena bench -busy-poll" does, since perftest polls too.
func (r *run) measure(w workload) {
	name := "bench/" + w.String()
	if r.report.Route == nil {
		r.skip(name, noRoute)
		return
	}
	job := bench.Job{Work: w.work, Via: bench.Messages, Size: w.size, Conns: 1, Settings: r.settings(r.order(name))}
	job.Settings.Device = fabric.Selector{Device: r.route.Client.Device, Port: r.route.Client.Port}.String()
	job.Settings.BusyPoll = true
	server, limit := r.Server, bench.Limit{Duration: r.Duration}
	var ours bench.Result
	if r.step(name, func() (_ string, err error) {
		ours, err = attempt(r.ctx, r.Timeout+2*r.Duration, func(t *trial) bench.Result {
			t.note("measuring")
			result, _, err := bench.Run(t.ctx, server, job, limit)
			t.must(err)
			return result
		})
		return "", err
	}).Status != Passed {
		return
	}
	m := Measurement{Work: w.work, Size: w.size, Verbena: Figure{Rate: ours.Rate()}}
	if ours.Latency != nil {
		m.Verbena = Figure{RoundTrip: ours.Latency.Percentile(50)}
	}
	r.report.Measurements = append(r.report.Measurements, m)

	o := r.order(w.perftestName())
	o.Iterations = int(min(max(ours.Messages, minIterations), maxIterations))
	o.Timeout = min(r.Timeout+2*r.Duration, MaxTimeout)
	result := r.step(o.Check, func() (string, error) {
		if !r.Perftest {
			return "", skipError("not asked for")
		}
		theirs, err := together(r, o, w.drivePerftest)
		switch {
		case err != nil:
			return "", err
		case theirs.skipped != "":
			return "", skipError(theirs.skipped)
		}
		r.report.Measurements[len(r.report.Measurements)-1].Perftest = &theirs.Figure
		return w.program, nil
	})
	if result.Status == Failed || result.Status == TimedOut {
		result.Status = Warned // it says nothing about Verbena
	}
}

// A Measurement puts Verbena's figure for some work beside perftest's.
type Measurement struct {
	Work     bench.Work `json:"work"`
	Size     int        `json:"size"`
	Verbena  Figure     `json:"verbena"`
	Perftest *Figure    `json:"perftest,omitempty"`
}

// A Figure has the field that suits its work.
type Figure struct {
	RoundTrip time.Duration `json:"median_round_trip_ns,omitempty"`
	Rate      float64       `json:"messages_per_second,omitempty"`
}
