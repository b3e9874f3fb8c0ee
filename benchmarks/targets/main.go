// Targets measures each of Verbena's speed and memory targets beside its peer. Run it with
// "make bench".
//
// With -counts it prints what is executed for a message instead, and with -job it runs one job.
//
// Every measurement uses two processes. A run takes each measurement once, ours and then the
// peer's, so that both meet the same weather; the table compares the medians of several runs.
// The exit status is 1 if something could not be measured. A missed target is not an error.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/bench"
)

type options struct {
	rows  string
	where string
	runs  int
	quick bool
	json  string
	chart string
	guest string
	table bool

	counts   bool
	simnic   string
	job      string
	duration time.Duration
	profiles string
}

// roles are what a second process can serve, besides plain jobs.
func roles() map[string]bench.Role {
	frameworks := []framework{
		rpcOnVerbena, serviceOnGRPC(callSize), serviceOnVerbena(channel.SHM, callSize), serviceOnVerbena(channel.TCP, callSize),
	}
	for _, n := range networks {
		frameworks = append(frameworks, grpcOn(n), httpOn(n, httpEcho))
	}
	all := map[string]bench.Role{profiledJobs: profiled(bench.ServeJobs)}
	for _, f := range frameworks {
		all[f.name] = profiled(f.serve)
	}
	return all
}

func main() {
	bench.Assume(roles())
	var o options
	flag.StringVar(&o.rows, "rows", "", "the `rows` to measure, as in 1,4-6 (default all)")
	flag.StringVar(&o.where, "where", "", "measure only what runs in one `place`: host, model or rdma")
	flag.IntVar(&o.runs, "runs", 5, "how many `times` to take each measurement")
	flag.BoolVar(&o.quick, "quick", false, "one short run, only to see that everything works")
	flag.StringVar(&o.json, "json", "", "write the results to this `file` too")
	flag.StringVar(&o.chart, "chart", "", "draw latency and bandwidth by size in this SVG `file`, instead")
	flag.StringVar(&o.guest, "guest", "", "the `script` that starts a Soft-RoCE guest, if this host has no device")
	flag.BoolVar(&o.table, "table", true, "print the table")
	flag.BoolVar(&o.counts, "counts", false, "count what is executed for a message, instead")
	flag.StringVar(&o.simnic, "simnic", "", "the `script` that runs a command on the modelled card")
	flag.StringVar(&o.job, "job", "", "measure only this job, given as `JSON`, and print its figures")
	flag.DurationVar(&o.duration, "duration", 3*time.Second, "the `length` of -job's measurement")
	flag.StringVar(&o.profiles, "profiles", "", "write the profiles of -job or -counts to this `folder`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	if err := o.run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "targets:", err)
		os.Exit(1)
	}
}

func (o options) run(ctx context.Context) error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case o.runs < 1:
		return errors.New("-runs must be at least 1")
	case o.duration <= 0:
		return errors.New("-duration must be positive")
	case o.job != "":
		return runJob(ctx, o.job, o.duration, o.profiles, os.Stdout)
	case o.quick:
		o.runs = 1
	}
	r := &rig{runs: o.runs, quick: o.quick, log: os.Stderr, simnic: o.simnic, profiles: o.profiles}
	if o.counts {
		return printCounts(ctx, r, os.Stdout)
	}
	if o.chart != "" {
		return drawChart(ctx, r, o.chart)
	}
	chosen, err := choose(allTargets(), o.rows, o.where)
	if err != nil {
		return err
	}
	all := report{Version: reportVersion, Runs: o.runs, Quick: o.quick}
	var errs []error
	for _, where := range places {
		targets := slices.DeleteFunc(slices.Clone(chosen), func(t target) bool { return t.where != where })
		switch {
		case len(targets) == 0 || ctx.Err() != nil:
		case where == onRDMA && o.guest != "" && !haveDevice():
			part, err := o.inGuest(ctx)
			all.add(part)
			errs = append(errs, err)
		default:
			all.add(r.measure(ctx, targets))
		}
	}
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	if o.table {
		all.print(os.Stdout)
	}
	if o.json != "" {
		errs = append(errs, all.write(o.json))
	}
	if slices.ContainsFunc(all.Results, func(r result) bool { return r.Error != "" }) && o.table {
		errs = append(errs, errors.New("some rows could not be measured"))
	}
	return errors.Join(errs...)
}

// choose keeps the targets of some rows, in one place or in all.
func choose(targets []target, rows, where string) ([]target, error) {
	if where != "" && !slices.Contains(places, place(where)) {
		return nil, fmt.Errorf("invalid place %q: want one of %v", where, places)
	}
	lastRow := targets[len(targets)-1].row
	wanted := make(map[int]bool)
	for item := range strings.FieldsFuncSeq(rows, func(r rune) bool { return r == ',' || r == ' ' }) {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.Atoi(from)
		last, err2 := strconv.Atoi(to)
		if err1 != nil || err2 != nil || first < 1 || last < first || last > lastRow {
			return nil, fmt.Errorf("invalid rows %q: want numbers and ranges from 1 to %d, as in 1,4-6", item, lastRow)
		}
		for row := first; row <= last; row++ {
			wanted[row] = true
		}
	}
	targets = slices.DeleteFunc(targets, func(t target) bool {
		return len(wanted) > 0 && !wanted[t.row] || where != "" && t.where != place(where)
	})
	if len(targets) == 0 {
		return nil, fmt.Errorf("none of the rows %s is measured on %s", rows, cmp.Or(where, "any place"))
	}
	return targets, nil
}
