// Package selftest checks a card and the channels on it, measures them, and makes a report that can
// be published.
//
// [Run] is the client of a [Server], on the same host or another. Each check has a TCP connection of its
// own, on which the two ends keep in step, and opens the device afresh. So a check that fails or hangs
// leaves nothing behind for the next.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

// maxTimeouts is how many checks may hang before the rest are skipped, which bounds a run's time.
const maxTimeouts = 3

// Options describe a run.
type Options struct {
	Local
	Server  string // its address
	OneHost bool   // whether the server is on this host

	TrafficClass, ServiceLevel uint8 // for both ends; the defaults are the environment's

	Timeout  time.Duration // of each check, up to MaxTimeout
	Duration time.Duration // of each measurement
	Perftest bool          // whether to run perftest, if both ends have it

	// Starting, if not nil, is called before each check, with the report as it would stand if the
	// process died there. An error ends the run.
	Starting func(check string, r Report) error
}

// A run is the client's state. Only Run's goroutine uses it.
type run struct {
	Options
	ctx      context.Context
	stop     context.CancelCauseFunc
	report   Report
	private  []string // the names that the report leaves out
	route    route    // zero until one works
	timeouts int
}

// Run makes all the checks and measurements. The error says why it stopped early, and is not that of
// a check. The report is valid either way.
func Run(ctx context.Context, o Options) (Report, error) {
	r := newRun(ctx, o)
	defer r.stop(nil)
	if routes := r.setUp(); routes != nil {
		r.connect(routes)
		for _, c := range verbsChecks {
			r.checkVerbs(c)
		}
		for _, c := range channelChecks {
			r.check(c)
		}
		for _, w := range workloads {
			r.measure(w)
		}
	}
	r.report.Passed = r.ctx.Err() == nil && len(r.report.Faults()) == 0
	return r.report.redacted(r.private), context.Cause(r.ctx)
}

func newRun(ctx context.Context, o Options) *run {
	r := &run{Options: o, report: Report{OneHost: o.OneHost, Checks: []Result{}, Measurements: []Measurement{}}}
	r.TrafficClass, r.ServiceLevel = bench.Settings{TrafficClass: o.TrafficClass, ServiceLevel: o.ServiceLevel}.Marks()
	r.ctx, r.stop = context.WithCancelCause(ctx)
	if host, _, err := net.SplitHostPort(o.Server); err == nil {
		r.private = []string{host}
	}
	return r
}

// step runs do as the check of that name, and records how it ended. Do returns a detail for the report.
func (r *run) step(name string, do func() (detail string, err error)) *Result {
	result := Result{Check: name, Status: Unfinished, Detail: "the program ended during this check"}
	if r.Starting != nil && r.ctx.Err() == nil {
		partial := r.report
		partial.Checks = append(slices.Clip(partial.Checks), result)
		if err := r.Starting(name, partial.redacted(r.private)); err != nil {
			r.stop(err)
		}
	}
	switch {
	case r.ctx.Err() != nil:
		return &result
	case r.timeouts == maxTimeouts:
		return r.skip(name, fmt.Sprintf("%d checks have timed out", maxTimeouts))
	}
	began := time.Now()
	detail, err := do()
	result.Elapsed = time.Since(began).Round(time.Millisecond)
	switch {
	case err == nil:
		result.Status, result.Detail = Passed, detail
	case r.ctx.Err() != nil:
		result.Detail = "interrupted"
	case errors.As(err, new(skipError)):
		result.Status, result.Detail = Skipped, err.Error()
	case errors.As(err, new(*hangError)):
		result.Status, result.Detail = TimedOut, err.Error()
		r.timeouts++
	default:
		result.Status, result.Detail = Failed, err.Error()
	}
	return r.add(result)
}

// A skipError says why a check does not apply.
type skipError string

func (e skipError) Error() string { return string(e) }

func (r *run) skip(name, why string) *Result {
	return r.add(Result{Check: name, Status: Skipped, Detail: why})
}

func (r *run) add(result Result) *Result {
	if r.ctx.Err() != nil && result.Status == Skipped {
		return &result
	}
	r.report.Checks = append(r.report.Checks, result)
	return &r.report.Checks[len(r.report.Checks)-1]
}

func (r *run) order(check string) order {
	return order{
		Revision: revision, Check: check, Timeout: r.Timeout, Route: r.route,
		TrafficClass: r.TrafficClass, ServiceLevel: r.ServiceLevel,
	}
}

// together has the server run its side of an order, and body run the client's.
func together[T any](r *run, o order, body func(*side) T) (T, error) {
	server, local := r.Server, r.Local
	return attempt(r.ctx, o.Timeout, func(t *trial) T {
		t.note("calling the server")
		conn, err := bench.Borrow(t.ctx, server)
		t.must(err)
		t.join(conn, "the server")
		t.tell(o)
		return body(&side{trial: t, Local: local, order: o})
	})
}

// setUp describes both hosts, and gives the routes to try. It gives none if that failed.
func (r *run) setUp() (routes []route) {
	local := r.Local
	if r.step(clientSetUp, func() (string, error) {
		s, err := attempt(r.ctx, r.Timeout, func(t *trial) survey { return local.survey(t, nil) })
		if err != nil {
			return "", err
		}
		for variable, mark := range map[string]uint8{"VERBENA_TRAFFIC_CLASS": r.TrafficClass, "VERBENA_SERVICE_LEVEL": r.ServiceLevel} {
			if mark != 0 { // perhaps by a flag
				s.Host.Settings[variable] = fmt.Sprint(mark)
			}
		}
		r.report.Client, r.private = &s.Host, append(r.private, s.Names...)
		return "", s.usable()
	}).Status != Passed {
		return nil
	}
	r.step(serverSetUp, func() (string, error) {
		both, err := together(r, r.order(serverSetUp), func(s *side) [2]survey {
			return [2]survey{s.survey(s.trial, s.peer.Load().LocalAddr()), hear[survey](s.trial)}
		})
		if err != nil {
			return "", err
		}
		client, server := both[0], both[1]
		r.report.Server, r.private = &server.Host, append(r.private, server.Names...)
		if err := server.usable(); err != nil {
			return "", err
		}
		for _, pair := range fabric.Pairs(client.Offers, server.Offers) {
			routes = append(routes, route{client.Offers[pair.Client], server.Offers[pair.Server]})
		}
		if routes == nil {
			return "", fmt.Errorf("no port can reach one of the other end: the client has %v, and the server %v", client.Offers, server.Offers)
		}
		return "", nil
	})
	return routes
}

func (s survey) usable() error {
	if len(s.Offers) == 0 {
		return fmt.Errorf("there is no card to test: %s", s.Unusable)
	}
	if len(s.Offers) > fabric.MaxCandidates {
		return fmt.Errorf("%d addresses are too many", len(s.Offers))
	}
	for _, offer := range s.Offers {
		if err := offer.Validate(); err != nil {
			return err
		}
	}
	return nil
}

// connect takes the first route that carries a message. The order is that of a channel.
func (r *run) connect(routes []route) {
	r.step(connectCheck.name, func() (string, error) {
		var failures error
		for _, candidate := range routes {
			o := r.order(connectCheck.name)
			o.Route = candidate
			err := r.play(connectCheck, o)
			if err == nil {
				r.route, r.report.Route = candidate, new(describeRoute(candidate))
				break
			}
			failures = errors.Join(failures, fmt.Errorf("%v: %w", describeRoute(candidate), err))
			if r.ctx.Err() != nil || errors.As(err, new(*hangError)) {
				break
			}
		}
		if r.report.Route != nil && failures != nil {
			return "passed over " + failures.Error(), nil
		}
		return "", failures
	})
}

const noRoute = "no route carries a message"

// checkVerbs skips a check of what either card does not claim.
func (r *run) checkVerbs(c check) {
	if r.report.Route == nil {
		r.skip(c.name, noRoute)
		return
	}
	for _, card := range []Card{r.report.Client.card(r.route.Client.Device), r.report.Server.card(r.route.Server.Device)} {
		for _, need := range names(c.needs) {
			if !slices.Contains(card.Capabilities, need) {
				r.skip(c.name, fmt.Sprintf("%s does not claim %s", card.Name, need))
				return
			}
		}
		if c.srq && !card.SRQ {
			r.skip(c.name, card.Name+" has no shared receive queues")
			return
		}
	}
	r.check(c)
}

func (r *run) check(c check) {
	r.step(c.name, func() (string, error) { return "", r.play(c, r.order(c.name)) })
}

func (r *run) play(c check, o order) error {
	skipped, err := together(r, o, func(s *side) string {
		c.run(s)
		return s.skipped
	})
	if skipped != "" {
		return skipError(skipped)
	}
	return err
}
