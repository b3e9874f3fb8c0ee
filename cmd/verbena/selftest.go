package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/selftest"
)

const selftestHelp = `Usage: verbena selftest [flags] [SERVER]
       verbena selftest -listen ADDRESS [-device LIST]

Selftest checks that a card does what it claims, and that channels work on it. It then measures them,
beside perftest if that is installed. Without a server's address it starts a second process on this
host. It writes a report, as text and as JSON, that has no addresses or host names and can be attached
to an issue.

The exit status is 3 if a check failed or timed out, or if there is no card.

Examples:

  verbena selftest                       this host's card, to itself
  verbena selftest -listen :7471         on one host, and on another:
  verbena selftest 192.0.2.1
  verbena selftest 192.0.2.1 -device mlx5_1 -report mlx5_1
`

// roleSelftest is the role of the second process.
const roleSelftest = "selftest"

var roles = map[string]bench.Role{roleSelftest: func(ctx context.Context, announce func(net.Addr)) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	announce(listener.Addr())
	return (&selftest.Server{Local: thisEnd("")}).Extend(bench.Server{}).Serve(ctx, listener)
}}

func thisEnd(device string) selftest.Local {
	v := version()
	return selftest.Local{Driver: ibverbs.Driver{}, Device: device, Version: v.Version + " " + v.Go}
}

func declareSelftest(flags *flag.FlagSet) action {
	var p peerFlags
	p.declare(flags)
	o := selftest.Options{Timeout: 30 * time.Second, Duration: time.Second}
	flags.Func("timeout", "the `time` after which a check counts as hung (default 30s)", setDuration(&o.Timeout, selftest.MaxTimeout))
	flags.Func("duration", "the `time` of each measurement (default 1s)", setDuration(&o.Duration, time.Minute))
	flags.BoolVar(&o.Perftest, "perftest", true, "measure perftest too, if both ends have it")
	name := flags.String("report", "verbena-selftest", "write the report to `NAME`.txt and NAME.json")
	return func(ctx context.Context, c *console, args []string) (err error) {
		if o.Server, err = p.peer(flags, args); err != nil {
			return err
		}
		o.Local, o.TrafficClass, o.ServiceLevel = thisEnd(p.settings.Device), p.settings.TrafficClass, p.settings.ServiceLevel
		if p.listen != "" {
			return serveSelftest(ctx, c, p, o.Local)
		}
		if *name = strings.TrimSuffix(strings.TrimSuffix(*name, ".txt"), ".json"); *name == "" {
			return usagef("-report needs a name, as in verbena-selftest")
		}
		if o.Server == "" {
			var env []string
			if o.Device != "" {
				env = []string{"VERBENA_DEVICE=" + o.Device}
			}
			// Ending the context lets a second process that hangs be killed soon.
			spawning, stop := context.WithCancel(ctx)
			defer stop()
			second, err := bench.Spawn(spawning, roleSelftest, env...)
			if err != nil {
				return err
			}
			defer second.Close() // the report has whatever went wrong there
			defer stop()
			o.Server, o.OneHost = second.Address, true
		}
		return runSelftest(ctx, c, o, *name)
	}
}

func setDuration(into *time.Duration, limit time.Duration) func(string) error {
	return func(text string) (err error) {
		if *into, err = time.ParseDuration(strings.TrimSpace(text)); err != nil || *into <= 0 || *into > limit {
			return fmt.Errorf("want a positive duration such as 500ms or 10s, up to %v", limit)
		}
		return nil
	}
}

func serveSelftest(ctx context.Context, c *console, p peerFlags, local selftest.Local) error {
	if err := local.Check(); err != nil {
		return fmt.Errorf("there is no card to test: %w", err)
	}
	checks := selftest.Server{Local: local, Checked: c.served}
	return serve(ctx, c, p, checks.Extend(bench.Server{}))
}

// runSelftest saves the report before each check too, so that it outlasts a crash in a driver.
func runSelftest(ctx context.Context, c *console, o selftest.Options, name string) error {
	o.Starting = func(check string, r selftest.Report) error {
		c.progress(check)
		return selftestReport{r}.save(name)
	}
	found, err := selftest.Run(ctx, o)
	if err != nil && ctx.Err() == nil {
		return err
	}
	r := selftestReport{found}
	if err := errors.Join(r.save(name), c.show(r)); err != nil {
		return err
	}
	if !c.json {
		fmt.Fprintf(c.stderr, "\nThe report is in %s.txt and %[1]s.json.\n", name)
	}
	if !r.Passed {
		return errUnhealthy
	}
	return nil
}

func (r selftestReport) save(name string) error {
	for _, extension := range []string{".txt", ".json"} {
		var text bytes.Buffer
		err := (&console{stdout: &text, json: extension == ".json"}).show(r)
		if err == nil {
			err = os.WriteFile(name+extension, text.Bytes(), 0o644)
		}
		if err != nil {
			return fmt.Errorf("write the report: %w; give -report another name", err)
		}
	}
	return nil
}
