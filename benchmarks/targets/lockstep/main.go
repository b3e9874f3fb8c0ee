//go:build linux && amd64

// Lockstep is one end of a connection whose work is counted and not timed. The runner of the
// targets starts two, and reads the counts from callgrind and from their memory.
//
// The ends take turns, so that neither ever waits for a message, and no idle polling is counted.
// Each has one processor and one goroutine for all of its connections. It uses only the library's
// exported API, so that it can be built against any release.
//
//	lockstep ROLE PLAN
//
// ROLE is client or server, and PLAN is a [plan.Plan] as JSON. The turn arrives on descriptor 3 and
// is passed on at descriptor 4. At the end it prints a [plan.Outcome] as JSON, and stays until its
// standard input is closed.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "lockstep:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 2 || args[0] != plan.Client && args[0] != plan.Server {
		return errors.New("usage: lockstep client|server PLAN")
	}
	e := &end{client: args[0] == plan.Client}
	if err := json.Unmarshal([]byte(args[1]), &e.Plan); err != nil {
		return err
	}
	// The context can be cancelled, as a real one could, so the calls pay for that.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if err := e.connect(ctx); err != nil {
		return err
	}
	if err := e.exchange(ctx, e.WarmUp); err != nil {
		return err
	}
	var outcome plan.Outcome
	var err error
	if e.Mark {
		outcome.Original, err = e.passMarked(ctx)
	} else {
		outcome.CCalls, err = e.count(ctx)
	}
	if err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(outcome); err != nil {
		return err
	}
	// Nothing is closed, since that would overwrite the memory which the runner is about to read.
	freezeUntilReadable(0)
	return nil
}

// count has callgrind count the plan's messages.
func (e *end) count(ctx context.Context) (cCalls int64, err error) {
	runtime.GC() // so that the set-up's garbage is not collected on the messages' account
	tellCallgrind(startInstrumentation)
	// Callgrind translates each piece of code when it first runs, and such stalls would look like idleness.
	if err := e.exchange(ctx, 4*plan.Burst); err != nil {
		return 0, err
	}
	before := runtime.NumCgoCall()
	tellCallgrind(zeroStats)
	err = e.exchange(ctx, e.Messages)
	tellCallgrind(dumpStats)
	return runtime.NumCgoCall() - before, err
}
