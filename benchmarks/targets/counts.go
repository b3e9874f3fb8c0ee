package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
)

// A counter is one thing that is counted for a message.
type counter string

const (
	instructions counter = "instructions"
	locked       counter = "locked instructions"
	copies       counter = "copies"
	callsIntoC   counter = "calls into C"
	systemCalls  counter = "system calls"
	clockReads   counter = "clock reads"
	modelsOwn    counter = "model's instructions"
)

var counters = []counter{instructions, locked, copies, callsIntoC, systemCalls, clockReads, modelsOwn}

// at is the metric of a counter at one end, which is an index of roleNames.
func (c counter) at(end int) metric { return metric{name: fmt.Sprint(roleNames[end], "'s ", c)} }

// both is the metric of a counter at the two ends together.
func (c counter) both() metric { return metric{name: string(c)} }

func (s sample) count(c counter, end int, value float64) {
	s[c.at(end)] = value
	s[c.both()] += value
}

// instantModel has all work done by the time that anything polls for it.
var instantModel = site{true, []string{"SIMNIC_LATENCY_NS=0", "SIMNIC_GBPS=1000000", "SIMNIC_REGISTER_NS=0", "SIMNIC_PAGE_NS=0"}}

// countProbe counts what each end executes for a message. On rdma it uses the modelled NIC.
func countProbe(name string, p plan.Plan) *probe {
	var at site
	if p.Transport == "rdma" {
		at = instantModel
	}
	return &probe{name: name, take: func(ctx context.Context, r *rig) (sample, error) {
		p := p
		p.Conns = max(r.crowd(p.Conns), 1)
		p.WarmUp = plan.Burst * max(p.Conns, 64)
		p.Messages = plan.Burst * max(p.Conns, r.crowd(64))
		s := make(sample)
		for _, measure := range []func(context.Context, *rig, launcher, plan.Plan, sample) error{countExecution, countMessageCopies} {
			if _, err := at.visit(r, func(launch launcher) (sample, error) { return nil, measure(ctx, r, launch, p, s) }); err != nil {
				return nil, err
			}
		}
		return s, nil
	}}
}

func countExecution(ctx context.Context, r *rig, launch launcher, p plan.Plan, s sample) error {
	program, err := filepath.EvalSymlinks(companion("lockstep"))
	if err != nil {
		return err
	}
	folder, err := os.MkdirTemp("", "verbena-counts")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	underCallgrind := func(role string) []string {
		return launch(append(callgrindFlags(filepath.Join(folder, role)), program)...)
	}
	return runLockstep(ctx, p, underCallgrind, func(ends [2]*lockstepEnd) error {
		for i, role := range roleNames {
			profile, err := os.ReadFile(filepath.Join(folder, role+".1")) // the first dump
			if err == nil {
				err = r.keepProfile(p, role, profile)
			}
			if err != nil {
				return err
			}
			t, err := readProfile(string(profile), program)
			if err != nil {
				return err
			}
			for c, total := range map[counter]int64{
				instructions: t.instructions, locked: t.locked, callsIntoC: ends[i].CCalls,
				systemCalls: t.syscalls, clockReads: t.clockReads, modelsOwn: t.outside,
			} {
				s.count(c, i, float64(total)/float64(p.Messages))
			}
		}
		return nil
	})
}

// keepProfile saves callgrind's output, if the rig has a folder for that.
func (r *rig) keepProfile(p plan.Plan, role string, profile []byte) error {
	if r.profiles == "" {
		return nil
	}
	work := "one-way"
	if p.RoundTrip {
		work = "round-trip"
	}
	name := fmt.Sprintf("callgrind.%s-%s-%d-x%d.%s", p.Transport, work, p.Size, p.Conns, role)
	return os.WriteFile(filepath.Join(r.profiles, name), profile, 0o644)
}

// countMessageCopies looks for the places that a marked message has been in. It runs without
// callgrind, which keeps registers in memory.
func countMessageCopies(ctx context.Context, _ *rig, launch launcher, p plan.Plan, s sample) error {
	p.Mark = true
	program := func(string) []string { return launch(companion("lockstep")) }
	return runLockstep(ctx, p, program, func(ends [2]*lockstepEnd) error {
		sender, err1 := findMarker(ends[0].Process.Pid)
		receiver, err2 := findMarker(ends[1].Process.Pid)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		bySender, byReceiver, arrived := countCopies(ends[0].Original, sender, receiver)
		if arrived && p.Transport == "rdma" {
			byReceiver-- // a card would have written that one
		}
		switch {
		case !arrived && (p.Transport != "rdma" || p.Size <= 64*kib):
			return errors.New("the marked message is not in the receiver's memory")
		case !arrived: // the model moves no bytes for a read, so the receiver's copies cannot be seen
			s[copies.at(0)] = float64(bySender)
		case p.RoundTrip: // each end sends one message and receives one
			s.count(copies, 0, float64(bySender+byReceiver))
			s.count(copies, 1, float64(bySender+byReceiver))
		default:
			s.count(copies, 0, float64(bySender))
			s.count(copies, 1, float64(byReceiver))
		}
		return nil
	})
}

func oneWayPlan(transport string, size, conns int) plan.Plan {
	return plan.Plan{Transport: transport, Size: size, Conns: conns}
}

func roundTripPlan(transport string) plan.Plan {
	return plan.Plan{Transport: transport, RoundTrip: true, Size: 64, Conns: 1}
}

const countsLegend = `
Counts are for one message, or for one round trip, in which each end sends one and receives one. The
ends take turns, so nothing waits or sleeps. One way, the client sends %d messages in a turn and the
server answers with one. Copies are the places where a message is found afterwards, apart from where
it was written and where a card would put it; "?" is a message whose bytes the model does not move.
`

// printCounts prints a table that is also Markdown. Each count is the median of the rig's runs.
func printCounts(ctx context.Context, r *rig, w io.Writer) error {
	probes := []*probe{
		countProbe("model: 64 B round trip", roundTripPlan("rdma")),
		countProbe("model: 64 B one way", oneWayPlan("rdma", 64, 1)),
		countProbe("model: 4 KiB one way", oneWayPlan("rdma", 4*kib, 1)),
		countProbe(fmt.Sprintf("model: the same, %d connections", r.crowd(busyConns)), oneWayPlan("rdma", 4*kib, busyConns)),
		countProbe("model: 128 KiB one way", oneWayPlan("rdma", 128*kib, 1)),
		countProbe("shm: 64 B round trip", roundTripPlan("shm")),
		countProbe("shm: 64 B one way", oneWayPlan("shm", 64, 1)),
	}
	taken := r.repeat(ctx, probes)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	table := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	line := func(cells ...string) { fmt.Fprintf(table, "| %s\t|\n", strings.Join(cells, "\t| ")) }
	heading := []string{"Work", "End"}
	for _, c := range counters {
		heading = append(heading, strings.ToUpper(string(c[:1]))+string(c[1:]))
	}
	line(heading...)
	line(slices.Repeat([]string{"---"}, len(heading))...)
	var errs []error
	for _, p := range probes {
		if err := taken[p].err; err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", p.name, err))
			continue
		}
		for end, role := range roleNames {
			cells := []string{p.name, role}
			for _, c := range counters {
				cells = append(cells, countCell(p, taken[p], c.at(end)))
			}
			line(cells...)
		}
	}
	errs = append(errs, table.Flush())
	fmt.Fprintf(w, countsLegend, plan.Burst)
	return errors.Join(errs...)
}

func countCell(p *probe, taken *series, m metric) string {
	s, err := summarise(p, taken, m)
	switch {
	case err != nil:
		return "?"
	case s.Median >= 100:
		return fmt.Sprintf("%.0f", s.Median)
	}
	return fmt.Sprintf("%.2f", s.Median)
}
