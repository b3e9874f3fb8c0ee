package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A tool is an outside benchmark that runs as a server and a client.
type tool struct {
	name     string
	site     site
	usual    time.Duration
	first    int // iterations of a trial run, from which the later number is worked out
	variants []variant
	// commands gives the two command lines, without the variant's arguments or the server's address.
	commands func(ctx context.Context, r *rig, port string, iterations int) (server, client []string, err error)
	// parse reads the client's output. The sample has a rate, in iterations a second.
	parse func(output string) (sample, error)
}

// A variant is one way to set a tool up.
type variant struct {
	env            []string
	server, client []string
}

func (v variant) String() string { return strings.Join(slices.Concat(v.env, v.client), " ") }

// errUncalibrated is a run in which a tool could not calibrate its clock, as perftest often cannot
// on a shared processor. It measured nothing, so it is run again.
var errUncalibrated = errors.New("the tool could not calibrate its clock")

const calibrationTries = 8

// probe gives the tool its best settings: the first use tries each variant, and keeps the fastest.
func (t tool) probe() *probe {
	p := &probe{name: t.name}
	var best variant
	var bestRate float64
	p.take = func(ctx context.Context, r *rig) (sample, error) {
		if r.quick {
			return t.run(ctx, r, t.variants[0], max(t.first/8, minIterations))
		}
		if bestRate == 0 {
			var errs []error
			for _, v := range t.variants {
				s, err := t.run(ctx, r, v, t.first)
				if errs = append(errs, err); s[rate] > bestRate {
					best, bestRate, p.settings = v, s[rate], v.String()
				}
			}
			if bestRate == 0 {
				return nil, errors.Join(errs...)
			}
		}
		return t.run(ctx, r, best, max(int(bestRate*t.usual.Seconds()), minIterations))
	}
	return p
}

// minIterations is the fewest that perftest accepts.
const minIterations = 5

func (t tool) run(ctx context.Context, r *rig, v variant, iterations int) (s sample, err error) {
	for range calibrationTries {
		s, err = t.site.visit(r, func(launch launcher) (sample, error) { return t.runOnce(ctx, r, launch, v, iterations) })
		if !errors.Is(err, errUncalibrated) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", t.name, err)
	}
	return s, nil
}

func (t tool) runOnce(ctx context.Context, r *rig, launch launcher, v variant, iterations int) (sample, error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	serverArgs, clientArgs, err := t.commands(ctx, r, strconv.Itoa(port), iterations)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, probeTime/3)
	defer cancel()
	command := func(args []string, output *bytes.Buffer) *exec.Cmd {
		args = launch(args...)
		c := exec.CommandContext(ctx, args[0], args[1:]...)
		c.Env, c.Stdout, c.Stderr = append(os.Environ(), v.env...), output, output
		return c
	}
	var serverOutput, clientOutput bytes.Buffer
	server := command(slices.Concat(serverArgs, v.server), &serverOutput)
	if err := server.Start(); err != nil {
		return nil, err
	}
	ended := make(chan error, 1)
	go func() {
		err := server.Wait()
		if err != nil {
			cancel()
		}
		ended <- err
	}()
	if err = awaitListener(ctx, port); err == nil {
		err = command(slices.Concat(clientArgs, v.client, []string{"127.0.0.1"}), &clientOutput).Run()
	}
	if err != nil {
		cancel()
	}
	if err = errors.Join(err, <-ended); err != nil {
		return nil, fmt.Errorf("%w; the client ended with %q and the server with %q", err, tail(&clientOutput), tail(&serverOutput))
	}
	s, err := t.parse(clientOutput.String())
	if err != nil {
		return nil, fmt.Errorf("%w, in %q", err, tail(&clientOutput))
	}
	return s, nil
}

func freePort() (int, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	return int(netip.MustParseAddrPort(listener.Addr().String()).Port()), nil
}

// awaitListener watches the kernel's tables, because these servers accept only one connection and
// a trial one would use it up.
func awaitListener(ctx context.Context, port int) error {
	for ctx.Err() == nil {
		for name, digits := range map[string]int{"/proc/net/tcp": 8, "/proc/net/tcp6": 32} {
			table, _ := os.ReadFile(name) // a host may have no IPv6
			if bytes.Contains(table, fmt.Appendf(nil, ":%04X %0*d:0000 0A", port, digits, 0)) {
				return nil
			}
		}
		time.Sleep(20 * time.Millisecond)
	}
	return errors.New("the server did not listen")
}
