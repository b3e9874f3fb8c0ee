package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/hooks"
)

// maxWaiting bounds the clients that are connected at once.
const maxWaiting = 16

// A Server runs the other end of its clients' jobs, one job at a time.
type Server struct {
	// Device is the server's own Settings.Device.
	Device string
	// NextPort has a job's connections use the port after the listener's, which a firewall can be
	// told about. Otherwise they use any free one.
	NextPort bool
	// Report, if not nil, is told how each job ended. Calls do not overlap.
	Report func(client net.Addr, job Job, err error)
	// Lend, if not nil, serves a client of Borrow, in its turn among the jobs. Any further
	// connections belong on the address next, whose port may be 0.
	Lend func(ctx context.Context, conn net.Conn, next netip.AddrPort)
	// Hooks are the server's own Settings.Hooks.
	Hooks *hooks.Set
}

// Serve accepts clients until ctx ends. It closes the listener, and waits for the job in progress
// to be torn down.
func (s Server) Serve(ctx context.Context, listener net.Listener) error {
	ctx, cancel := context.WithCancel(ctx)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer cancel()
	context.AfterFunc(ctx, func() { listener.Close() })
	turn, waiting := make(chan struct{}, 1), make(chan struct{}, maxWaiting)
	for {
		conn, err := listener.Accept()
		if err != nil && ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		select {
		case waiting <- struct{}{}:
			clients.Go(func() {
				s.serveClient(ctx, newControl(conn), turn)
				<-waiting
			})
		default:
			conn.Close()
		}
	}
}

// Replies are sent on a best effort: the next read finds out if the client has gone.
func (s Server) serveClient(ctx context.Context, c control, turn chan struct{}) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer c.Close()
	context.AfterFunc(ctx, func() { c.Close() })

	_ = c.SetDeadline(time.Now().Add(patience))
	first, err := c.request()
	if err == nil {
		err = s.admit(first)
	}
	if err != nil {
		_ = c.tell(reply{}, err)
		return
	}
	_ = c.SetDeadline(time.Time{})
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return
	case <-time.After(patience / 2):
		_ = c.tell(reply{}, errors.New("another client's job is running"))
		return
	}
	if first.Step == stepBorrow {
		s.lend(ctx, c)
		return
	}
	job := first.Job
	job.Settings.Device, job.Settings.Hooks = s.Device, s.Hooks
	err = s.run(ctx, c, job)
	if s.Report != nil {
		s.Report(c.RemoteAddr(), job, err)
	}
	_ = c.tell(reply{}, err)
}

func (s Server) admit(first request) error {
	switch {
	case first.Step != stepBorrow:
		return first.Job.Validate()
	case s.Lend == nil:
		return errors.New(`this listener only measures: start "verbena selftest -listen" in its place`)
	}
	return nil
}

// run returns without having answered the latest request, which its result answers.
func (s Server) run(ctx context.Context, c control, job Job) (err error) {
	defer setProcs(job.Procs)()
	carrier, err := openCarrier(job)
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	h := &host{job: job, carrier: carrier, fail: fail, rest: func() {}}
	defer func() {
		if closeErr := h.close(); err == nil {
			err = closeErr
		}
	}()
	port, err := s.listen(carrier, c.LocalAddr())
	if err != nil {
		return err
	}

	// Reading apart from working lets a client that vanishes interrupt a step.
	steps := make(chan step)
	h.running.Go(func() {
		for ctx.Err() == nil {
			r, err := c.request()
			if err != nil {
				fail(fmt.Errorf("the client left: %w", err))
				return
			}
			select {
			case steps <- r.Step:
			case <-ctx.Done():
			}
		}
	})
	defer func() { _ = c.SetReadDeadline(time.Unix(1, 0)) }()
	defer fail(nil)

	for answer := (reply{Port: port}); ; {
		_ = c.tell(answer, nil)
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case next := <-steps:
			if next == stepClose {
				return nil
			}
			if answer, err = h.take(ctx, next); err != nil {
				fail(err)
				return context.Cause(ctx)
			}
		}
	}
}

// next is where a client's further connections go. It has the address by which the client came.
func (s Server) next(control net.Addr) (netip.AddrPort, error) {
	local, err := netip.ParseAddrPort(control.String())
	var port uint16
	if s.NextPort {
		port = local.Port() + 1
	}
	return netip.AddrPortFrom(local.Addr(), port), err
}

func (s Server) listen(c carrier, control net.Addr) (port int, err error) {
	next, err := s.next(control)
	if err != nil {
		return 0, err
	}
	addr, err := c.listen(next.String())
	if err != nil {
		return 0, err
	}
	bound, err := netip.ParseAddrPort(addr.String())
	return int(bound.Port()), err
}

// A host is the server's side of one job.
type host struct {
	job     Job
	carrier carrier
	links   []link
	running sync.WaitGroup
	fail    context.CancelCauseFunc
	rest    func() // stops the busy goroutines
}

func (h *host) take(ctx context.Context, next step) (r reply, err error) {
	switch {
	case next == stepIdle && len(h.links) == 0:
		err = h.accept(ctx, h.job.Idle, h.job.greeting(), func(l link) error { return l.answer(ctx) })
	case next == stepActive && len(h.links) == h.job.Idle && h.job.Conns > 0:
		err = h.accept(ctx, h.job.Conns, h.job, func(l link) error {
			h.running.Go(func() { h.answer(ctx, l) })
			return nil
		})
		if h.job.Busy {
			h.rest = Occupy()
		}
	case next == stepUsage:
		r.Usage = readUsage(h.carrier)
	case next == stepFootprint:
		r.Footprint, err = readFootprint(h.carrier)
	default:
		err = fmt.Errorf("unexpected step %.32q", next)
	}
	return r, err
}

func (h *host) accept(ctx context.Context, n int, job Job, start func(link) error) error {
	for range n {
		l, err := h.carrier.accept(ctx, job)
		if err != nil {
			return err
		}
		h.links = append(h.links, l)
		if err := start(l); err != nil {
			return err
		}
	}
	return nil
}

func (h *host) answer(ctx context.Context, l link) {
	for {
		if err := l.answer(ctx); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			h.fail(err)
			return
		}
	}
}

func (h *host) close() error {
	h.fail(nil)
	h.rest()
	h.running.Wait()
	return errors.Join(closeLinks(h.links), h.carrier.Close())
}
