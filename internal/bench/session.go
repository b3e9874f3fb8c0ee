package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"time"
)

// dialers is how many connections are set up at once.
const dialers = 8

// A Session is the client's side of one job. It is for one goroutine.
type Session struct {
	job     Job
	control control
	carrier carrier
	address string // of the server's listener for the job
	idle    []link
	active  []link
	peers   []*Process // which hold the idle connections of a job that is Apart
	undo    []func()
	failed  bool
}

// Run connects to the server at address, warms up for a fifth of the limit, and measures one pass.
func Run(ctx context.Context, address string, job Job, limit Limit) (r Result, path Path, err error) {
	s, err := Open(ctx, address, job)
	if err != nil {
		return r, path, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	if err := s.Connect(ctx); err != nil {
		return r, path, err
	}
	if _, err := s.Pass(ctx, Limit{(limit.Count + 4) / 5, limit.Duration / 5}); err != nil {
		return r, path, err
	}
	// A pass allocates a few dozen times itself, however long it is. The shortest shows how often.
	least, err := s.Pass(ctx, Limit{Count: max(job.Conns, 1)})
	if err != nil {
		return r, path, err
	}
	r, err = s.Pass(ctx, limit)
	r.Client.Allocs = max(r.Client.Allocs-least.Client.Allocs, 0)
	r.Server.Allocs = max(r.Server.Allocs-least.Server.Allocs, 0)
	return r, s.Path(), err
}

// Open has this process and the server at address prepare for a job.
func Open(ctx context.Context, address string, job Job) (_ *Session, err error) {
	if err := job.Validate(); err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: patience}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	s := &Session{job: job, control: newControl(conn), undo: []func(){setProcs(job.Procs)}}
	defer func() {
		if err != nil {
			s.failed = true
			s.Close()
		}
	}()
	if s.carrier, err = openCarrier(job); err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(patience)) // a failure shows in the call
	opened, err := s.call(ctx, request{Step: stepOpen, Job: job})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, fmt.Errorf("%s accepted the connection, but did not answer in %v: %w", address, patience, errStranger)
	} else if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Time{})
	host, _, err := net.SplitHostPort(conn.RemoteAddr().String())
	s.address = net.JoinHostPort(host, strconv.Itoa(opened.Port))
	return s, err
}

func (s *Session) call(ctx context.Context, r request) (reply, error) {
	if err := s.control.ask(r); err != nil {
		s.failed = true
		return reply{}, err
	}
	return s.await(ctx)
}

func (s *Session) await(ctx context.Context) (reply, error) {
	defer context.AfterFunc(ctx, func() { s.control.Close() })()
	r, err := s.control.reply()
	if err != nil {
		s.failed = true
	}
	if ctx.Err() != nil {
		return r, ctx.Err()
	}
	return r, err
}

// explain adds the server's account to a failure on a job's connection, if it has one.
func (s *Session) explain(ctx context.Context, err error) error {
	s.failed = true
	if ctx.Err() != nil {
		return ctx.Err()
	}
	_ = s.control.SetReadDeadline(time.Now().Add(200 * time.Millisecond))
	if _, theirs := s.control.reply(); errors.As(theirs, new(*ServerError)) {
		return fmt.Errorf("%w; %w", err, theirs)
	}
	return err
}

// Connect makes the job's connections, and starts its busy goroutines. The processes of a job that
// is Apart end with ctx.
func (s *Session) Connect(ctx context.Context) (err error) {
	if s.job.Apart {
		err = s.spawnIdlePeers(ctx)
	} else {
		s.idle, err = s.dial(ctx, stepIdle, s.job.Idle, s.job.greeting())
	}
	if err != nil {
		return err
	}
	if s.active, err = s.dial(ctx, stepActive, s.job.Conns, s.job); err != nil {
		return err
	}
	if s.job.Busy {
		s.undo = append(s.undo, Occupy())
	}
	return nil
}

func (s *Session) dial(ctx context.Context, kind step, n int, job Job) ([]link, error) {
	if n == 0 {
		return nil, nil
	}
	if err := s.control.ask(request{Step: kind}); err != nil {
		return nil, s.explain(ctx, err)
	}
	dialing, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	links := make([]link, n)
	inParallel(n, dialers, func(i int) {
		if dialing.Err() != nil {
			return
		}
		var err error
		if links[i], err = s.carrier.dial(dialing, s.address, job); err == nil && kind == stepIdle {
			err = greet(dialing, links[i])
		}
		if err != nil {
			fail(err)
		}
	})
	if dialing.Err() != nil {
		return links, s.explain(ctx, context.Cause(dialing))
	}
	_, err := s.await(ctx)
	return links, err
}

// greet does the one round trip of an idle connection.
func greet(ctx context.Context, l link) error {
	return l.drive(ctx, &pass{quota: 1, times: new(Histogram)})
}

// Path describes the first active connection. It is zero for Go's TCP.
func (s *Session) Path() Path {
	if len(s.active) == 0 {
		return Path{}
	}
	return pathOf(s.active[0])
}

// Pass does the job's work until the limit. With no active connection it waits for the duration.
func (s *Session) Pass(ctx context.Context, limit Limit) (r Result, err error) {
	var stop atomic.Bool
	passes := make([]pass, len(s.active))
	for i := range passes {
		p := &passes[i]
		p.stop, p.quota = &stop, math.MaxInt64
		if limit.Count > 0 {
			p.quota = int64((limit.Count + i) / len(passes))
		}
		if s.job.Work == RoundTrip {
			p.times = new(Histogram)
		}
	}
	before, err := s.call(ctx, request{Step: stepUsage})
	if err != nil {
		return r, err
	}
	if limit.Count == 0 {
		defer time.AfterFunc(limit.Duration, func() { stop.Store(true) }).Stop()
	}

	ours, began := readUsage(s.carrier), time.Now()
	if err := s.drive(ctx, passes, limit.Duration); err != nil {
		return r, s.explain(ctx, err)
	}
	r.Elapsed = time.Since(began)
	r.Client = readUsage(s.carrier).since(ours)

	after, err := s.call(ctx, request{Step: stepUsage})
	r.Server = after.Usage.since(before.Usage)
	if s.job.Rate > 0 {
		r.Lateness = passes[0].times
	} else if s.job.Work == RoundTrip {
		r.Latency = new(Histogram)
	}
	for i := range passes {
		r.Messages += passes[i].done
		if r.Latency != nil {
			r.Latency.merge(passes[i].times)
		}
	}
	r.Bytes = r.Messages * int64(s.job.Size)
	return r, err
}

func (s *Session) drive(ctx context.Context, passes []pass, rest time.Duration) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	if len(passes) == 0 {
		select {
		case <-time.After(rest):
		case <-ctx.Done():
		}
	}
	inParallel(len(passes), len(passes), func(i int) {
		if p := &passes[i]; p.quota > 0 {
			p.began = time.Now()
			if err := s.active[i].drive(ctx, p); err != nil {
				fail(err)
			}
		}
	})
	return context.Cause(ctx)
}

// Footprints collects garbage in both processes, and reads what each then holds.
func (s *Session) Footprints(ctx context.Context) (client, server Footprint, err error) {
	r, err := s.call(ctx, request{Step: stepFootprint})
	if err != nil {
		return client, server, err
	}
	client, err = readFootprint(s.carrier)
	return client, r.Footprint, err
}

// Close ends the job at both ends. After a failure it reports no further one.
func (s *Session) Close() error {
	defer s.control.Close()
	for i := len(s.undo) - 1; i >= 0; i-- {
		s.undo[i]()
	}
	var errs []error
	if s.failed {
		s.control.Close()
	} else {
		errs = append(errs, s.control.ask(request{Step: stepClose}))
	}
	errs = append(errs, closeLinks(append(s.active, s.idle...)))
	for _, peer := range s.peers {
		errs = append(errs, peer.Close())
	}
	if s.carrier != nil {
		errs = append(errs, s.carrier.Close())
	}
	if s.failed {
		return nil
	}
	_ = s.control.SetReadDeadline(time.Now().Add(time.Minute))
	_, err := s.control.reply()
	return errors.Join(append(errs, err)...)
}
