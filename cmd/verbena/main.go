// Verbena measures and examines RDMA on a host, or between two.
//
// Usage:
//
//	verbena bench      measure latency, message rate and bandwidth beside Go's TCP
//	verbena devices    list RDMA devices, their ports and their GIDs
//	verbena doctor     check the set-up, and say how to mend it
//	verbena selftest   test a card, and write a report to attach to an issue
//	verbena version    print the version
//
// Run "verbena help COMMAND" for a command's flags and examples.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// The exit codes.
const (
	exitOK          = 0
	exitFailure     = 1
	exitUsage       = 2
	exitUnhealthy   = 3
	exitInterrupted = 130
)

// errUnhealthy ends a command whose report has already said what is wrong.
var errUnhealthy = errors.New("a check failed")

// A usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// An action runs a command whose flags have been parsed.
type action func(ctx context.Context, c *console, args []string) error

type command struct {
	name    string
	summary string
	help    string
	maxArgs int
	declare func(*flag.FlagSet) action
}

var commands = []command{
	{"bench", "measure latency, message rate and bandwidth beside Go's TCP", benchHelp, 1, declareBench},
	{"devices", "list RDMA devices, their ports and their GIDs", devicesHelp, 0, declareDevices},
	{"doctor", "check the set-up, and say how to mend it", doctorHelp, 1, declareDoctor},
	{"selftest", "test a card, and write a report to attach to an issue", selftestHelp, 1, declareSelftest},
	{"version", "print the version", versionHelp, 0, declareVersion},
}

func main() {
	bench.Assume(roles)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the process at once
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	if len(args) == 0 {
		overview(stderr)
		return exitUsage
	}
	name, args := args[0], args[1:]
	switch name {
	case "help", "-h", "-help", "--help":
		if len(args) == 0 || args[0] == "help" {
			overview(stdout)
			return exitOK
		}
		name, args = args[0], []string{"-help"}
	case "-version", "--version":
		name = "version"
	}
	i := slices.IndexFunc(commands, func(c command) bool { return c.name == name })
	if i < 0 {
		fmt.Fprintf(stderr, "verbena: unknown command %q\n\n", name)
		overview(stderr)
		return exitUsage
	}

	c := newConsole(stdout, stderr)
	err := commands[i].run(ctx, c, args)
	c.progress("")
	switch {
	case err == nil:
		return exitOK
	case ctx.Err() != nil:
		fmt.Fprintf(stderr, "verbena %s: interrupted\n", name)
		return exitInterrupted
	case errors.Is(err, errUnhealthy):
		return exitUnhealthy
	case errors.As(err, new(usageError)):
		fmt.Fprintf(stderr, "verbena %s: %v\nRun \"verbena help %s\" for usage.\n", name, err, name)
		return exitUsage
	}
	fmt.Fprintf(stderr, "verbena %s: %v\n", name, err)
	return exitFailure
}

func (cmd command) run(ctx context.Context, c *console, args []string) error {
	flags := flag.NewFlagSet(cmd.name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.BoolVar(&c.json, "json", false, "print JSON")
	act := cmd.declare(flags)
	var operands []string
	for { // flags may follow an operand
		if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
			fmt.Fprintf(c.stdout, "%s\nFlags:\n", cmd.help)
			flags.SetOutput(c.stdout)
			flags.PrintDefaults()
			return nil
		} else if err != nil {
			return usageError{err}
		}
		if flags.NArg() == 0 {
			break
		}
		operands, args = append(operands, flags.Arg(0)), flags.Args()[1:]
	}
	if len(operands) > cmd.maxArgs {
		return usagef("unexpected argument %q", operands[cmd.maxArgs])
	}
	return act(ctx, c, operands)
}

func overview(w io.Writer) {
	fmt.Fprint(w, "Verbena measures and examines RDMA on a host, or between two.\n\nUsage:\n\n")
	for _, c := range commands {
		fmt.Fprintf(w, "  verbena %-10s%s\n", c.name, c.summary)
	}
	fmt.Fprint(w, `
Run "verbena help COMMAND" for a command's flags and examples. Each takes --json.
Exit status: 0 success, 1 failure, 2 bad usage, 3 a check failed, 130 interrupted.
`)
}
