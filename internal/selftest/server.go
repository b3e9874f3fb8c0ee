package selftest

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

const (
	// revision changes with what any check says or does, since both ends must follow one script.
	revision = 1
	// MaxTimeout is the longest that a client can have a server spend on one check.
	MaxTimeout = 10 * time.Minute
	// patience is how long a server waits for an order.
	patience = 10 * time.Second
	// maxHung bounds the abandoned checks of a server, and so the memory that they hold.
	maxHung = 4
)

// An order is all that a client says about what a server is to do. The sizes, counts and programs
// of each check are fixed.
type order struct {
	Revision     int           `json:"revision"`
	Check        string        `json:"check"`
	Timeout      time.Duration `json:"timeout_ns"`
	Route        route         `json:"route,omitzero"`
	TrafficClass uint8         `json:"traffic_class,omitempty"`
	ServiceLevel uint8         `json:"service_level,omitempty"`
	Iterations   int           `json:"iterations,omitempty"` // of perftest
}

// A route is a pair of ports.
type route struct{ Client, Server fabric.Candidate }

func (o order) check() (check, error) {
	all := served()
	i := slices.IndexFunc(all, func(c check) bool { return c.name == o.Check })
	switch {
	case o.Revision != revision:
		return check{}, fmt.Errorf("the checks are of revision %d, and the client's of %d: run one version of verbena at both ends", revision, o.Revision)
	case i < 0:
		return check{}, fmt.Errorf("there is no check %.64q", o.Check)
	case o.Timeout <= 0 || o.Timeout > MaxTimeout:
		return check{}, fmt.Errorf("a timeout of %v is outside the range up to %v", o.Timeout, MaxTimeout)
	case o.ServiceLevel > 15:
		return check{}, fmt.Errorf("service level %d is over 15", o.ServiceLevel)
	}
	return all[i], nil
}

// A Server is the other end of Run. It also serves the clients of package bench.
type Server struct {
	Local
	// Checked, if not nil, is told how each check ended. Calls do not overlap.
	Checked func(client net.Addr, check string, err error)

	running atomic.Int32 // more than one only if some have hung
}

// Extend returns jobs, which must not have its own Lend, with the checks added.
func (s *Server) Extend(jobs bench.Server) bench.Server {
	jobs.Lend, jobs.Device, jobs.Hooks = s.serve, s.Device, s.hooks()
	return jobs
}

func (s *Server) serve(ctx context.Context, conn net.Conn, next netip.AddrPort) {
	var name atomic.Pointer[string]
	_, err := attempt(ctx, MaxTimeout+patience, func(t *trial) (none struct{}) {
		running := s.running.Add(1)
		t.cleanup(func() { s.running.Add(-1) })
		t.join(conn, "the client")
		t.must(conn.SetDeadline(time.Now().Add(patience)))
		o := hear[order](t)
		c, err := o.check()
		if err != nil {
			t.fail(err)
		}
		name.Store(&c.name)
		if running > maxHung {
			t.fail(fmt.Errorf("%d earlier checks still hang: restart the listener", running-1))
		}
		// The client keeps the time. This deadline is for one that has vanished.
		t.must(conn.SetDeadline(time.Now().Add(o.Timeout + maxGrace)))
		t.limit.Store(int64(o.Timeout))
		warning := time.AfterFunc(o.Timeout*3/4, func() { _ = t.peer.Load().send(message{Stuck: *t.doing.Load()}) })
		t.cleanup(func() { warning.Stop() })
		c.run(&side{trial: t, Local: s.Local, order: o, serving: true, next: next})
		return none
	})
	if name := name.Load(); name != nil && s.Checked != nil {
		s.Checked(conn.RemoteAddr(), *name, err)
	}
}
