package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

const doctorHelp = `Usage: verbena doctor [flags] [PEER]
       verbena doctor -listen ADDRESS [-device LIST]

Doctor checks the library and its providers, the kernel's modules, the device files, the ports,
their GIDs and the memlock limit, and makes a transfer on each transport. Each fault comes with the
command that mends it. Given a peer, it then tries each transport to that peer, with a small
message, one that fills the MTU and a large one, and says where the path fails.

The exit status is 3 if a check failed, as one does on a host that has no RDMA device. With
-require, only the transports that it names have to work.

Examples:

  verbena doctor                         this host
  verbena doctor -require shm,tcp        a host or pod that needs no RDMA
  verbena doctor -listen :7471           on one host, and on another:
  verbena doctor 192.0.2.1
`

// A status is the outcome of a check.
type status string

const (
	passed  status = "ok"
	warned  status = "warn" // what is needed can work in spite of it
	failed  status = "fail"
	skipped status = "skip"
)

var statusStyles = map[status]style{passed: green, warned: yellow, failed: red, skipped: faint}

type finding struct {
	Check  string `json:"check"`
	Status status `json:"status"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

type doctorReport struct {
	Findings []finding `json:"findings"`
	// The transports that connections will get; empty if they will fail.
	SameHost   string      `json:"same_host"`
	OtherHosts string      `json:"other_hosts"`
	Peer       string      `json:"peer,omitempty"`
	PeerPath   *bench.Path `json:"peer_path,omitempty"`
}

// A doctor examines one host.
type doctor struct {
	doctorReport
	console  *console
	driver   driver.Driver
	host     diagnose.Host
	settings bench.Settings
	working  []string // the checks whose transfer succeeded
}

func (d *doctor) works(check string) bool { return slices.Contains(d.working, check) }

func declareDoctor(flags *flag.FlagSet) action {
	var p peerFlags
	p.declare(flags)
	var required requirements
	flags.Func("require", "the `transports` that must work, as in shm,tcp; a fault in another is only a warning", required.parse)
	return func(ctx context.Context, c *console, args []string) error {
		peer, err := p.peer(flags, args)
		if err != nil {
			return err
		}
		d := doctor{console: c, driver: ibverbs.Driver{}, settings: p.settings}
		d.checkTransfers(ctx, d.checkSetUp())
		if peer != "" {
			d.checkPeer(ctx, peer)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if required != nil {
			d.checkRequirements(required)
		}
		if err := c.show(d.doctorReport); err != nil {
			return err
		}
		switch {
		case p.listen != "":
			return serve(ctx, c, p, bench.Server{})
		case slices.ContainsFunc(d.Findings, func(f finding) bool { return f.Status == failed }):
			return errUnhealthy
		}
		return nil
	}
}

func (d *doctor) pass(check, format string, args ...any) {
	d.Findings = append(d.Findings, finding{check, passed, fmt.Sprintf(format, args...), ""})
}

// fault records a failure in the library's own words. Remedy is for one that brings none.
func (d *doctor) fault(check string, err error, remedy string) {
	f := finding{check, failed, err.Error(), remedy}
	if problem, ok := errors.AsType[*diagnose.Problem](err); ok {
		f.Detail, f.Remedy = problem.Cause, problem.Remedy
	} else if memlock, ok := errors.AsType[*driver.MemlockError](err); ok {
		f.Detail, f.Remedy = splitRemedy(memlock)
	}
	d.Findings = append(d.Findings, f)
}

// excuse turns the failures from the index first on into something less.
func (d *doctor) excuse(first int, to status) {
	for i := first; i < len(d.Findings); i++ {
		if d.Findings[i].Status == failed {
			d.Findings[i].Status = to
		}
	}
}

func (r doctorReport) print(w io.Writer, colour bool) {
	width := 0
	for _, f := range r.Findings {
		width = max(width, len(f.Check))
	}
	for _, f := range r.Findings {
		label := statusStyles[f.Status].paint(fmt.Sprintf("%-4s", f.Status), colour)
		fmt.Fprintf(w, "%s  %-*s  %s\n", label, width, f.Check, f.Detail)
		if f.Remedy != "" {
			fmt.Fprintf(w, "      %*s  %s %s\n", width, "", bold.paint("fix:", colour), f.Remedy)
		}
	}
	if reach := r.sharingReach(); r.SameHost == "shm" && reach != "" {
		fmt.Fprintf(w, "\nConnections %s will use shm. Others within this host will %s.\n", reach, outlook(r.OtherHosts))
	} else {
		fmt.Fprintf(w, "\nConnections within this host will %s.\n", outlook(r.SameHost))
	}
	switch {
	case r.PeerPath != nil:
		fmt.Fprintf(w, "Connections to %s will %s: %v.\n", r.Peer, outlook(r.PeerPath.Transport), r.PeerPath)
	case r.Peer != "":
		fmt.Fprintf(w, "Connections to %s will fail.\n", r.Peer)
	case r.OtherHosts == "rdma":
		fmt.Fprintln(w, "Connections to other hosts will use rdma, where the peer and the network have it too.")
	default:
		fmt.Fprintf(w, "Connections to other hosts will %s.\n", outlook(r.OtherHosts))
	}
}

func outlook(transport string) string {
	if transport == "" {
		return "fail"
	}
	return "use " + transport
}
