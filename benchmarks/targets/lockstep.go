package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
)

// roleNames has the client first, as has every pair of values about the two ends.
var roleNames = [2]string{plan.Client, plan.Server}

// A lockstepEnd is a running lockstep program.
type lockstepEnd struct {
	*exec.Cmd
	plan.Outcome
	stdin      io.Closer
	stdout     io.Reader
	complaints bytes.Buffer
}

// runLockstep runs both ends of a plan, each by the command line that program gives for its role.
// When they have finished, and before they exit, it calls inspect.
func runLockstep(ctx context.Context, p plan.Plan, program func(role string) []string, inspect func([2]*lockstepEnd) error) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ends, err := startLockstep(ctx, p, program)
	defer func() {
		if err != nil {
			time.AfterFunc(time.Second, cancel) // an end that is failing has that long to say why
		}
		for i, e := range ends {
			if e == nil {
				continue
			}
			e.stdin.Close()
			if waitErr := e.Wait(); waitErr != nil {
				err = errors.Join(err, fmt.Errorf("the %s: %w; it ended with %q", roleNames[i], waitErr, tail(&e.complaints)))
			}
		}
	}()
	if err != nil {
		return err
	}
	for _, e := range ends {
		if err := json.NewDecoder(e.stdout).Decode(&e.Outcome); err != nil {
			return fmt.Errorf("lockstep gave no outcome: %w", err)
		}
	}
	return inspect(ends)
}

// startLockstep returns the ends that it has started, even if it fails.
func startLockstep(ctx context.Context, p plan.Plan, program func(role string) []string) (ends [2]*lockstepEnd, err error) {
	text, err := json.Marshal(p)
	if err != nil {
		return ends, err
	}
	var readers, writers [2]*os.File
	for i := range ends {
		if readers[i], writers[i], err = os.Pipe(); err != nil {
			return ends, err
		}
		defer readers[i].Close()
		defer writers[i].Close()
	}
	for i, role := range roleNames {
		args := slices.Concat(program(role), []string{role, string(text)})
		e := &lockstepEnd{Cmd: exec.CommandContext(ctx, args[0], args[1:]...)}
		// Callgrind cannot follow the signals by which Go preempts.
		e.Env = append(os.Environ(), "GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1")
		e.ExtraFiles, e.Stderr = []*os.File{readers[i], writers[1-i]}, &e.complaints
		if e.stdin, err = e.StdinPipe(); err != nil {
			return ends, err
		}
		if e.stdout, err = e.StdoutPipe(); err != nil {
			return ends, err
		}
		if err := e.Start(); err != nil {
			return ends, err
		}
		ends[i] = e
	}
	return ends, nil
}
