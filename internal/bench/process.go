package bench

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"time"
)

// roleVariable tells a program that it is a second process, and what to serve.
const roleVariable = "VERBENA_BENCH_ROLE"

// RoleJobs is the role of a second process that is a Server.
const RoleJobs = "jobs"

// A Process is a second copy of this program, which serves on loopback. It ends when this one
// does, however that happens.
type Process struct {
	Address string
	command *exec.Cmd
	stdin   io.Closer
}

// Spawn starts a second process in a role, with env added to its environment. The program's main
// must call Assume first.
func Spawn(ctx context.Context, role string, env ...string) (*Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("start a second process: %w", err)
	}
	p := &Process{command: exec.CommandContext(ctx, self)}
	p.command.Env = slices.Concat(os.Environ(), env, []string{roleVariable + "=" + role})
	p.command.Stderr = os.Stderr
	p.command.Cancel = func() error { return p.stdin.Close() }
	p.command.WaitDelay = 5 * time.Second
	if p.stdin, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := p.command.StdoutPipe()
	if err == nil {
		err = p.command.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start a second process: %w", err)
	}
	line, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		return nil, fmt.Errorf("the second process did not start serving: %w", cmp.Or(p.Close(), err))
	}
	p.Address = strings.TrimSpace(line)
	return p, nil
}

// Close stops the process and waits for it.
func (p *Process) Close() error {
	p.stdin.Close()
	defer time.AfterFunc(time.Minute, func() { _ = p.command.Process.Kill() }).Stop()
	if err := p.command.Wait(); err != nil {
		return fmt.Errorf("second process: %w", err)
	}
	return nil
}

// A Role listens on loopback, announces the address, and serves until ctx ends.
type Role func(ctx context.Context, announce func(net.Addr)) error

// Assume returns at once, unless Spawn started this process: then it plays a role of this package
// or one of the further ones, and exits.
func Assume(further map[string]Role) {
	name := os.Getenv(roleVariable)
	if name == "" {
		return
	}
	role := further[name]
	switch name {
	case RoleJobs:
		role = ServeJobs
	case roleIdlePeer:
		role = playIdlePeer
	}
	if role == nil {
		fmt.Fprintf(os.Stderr, "%s=%s is not a role of this program; unset it\n", roleVariable, name)
		os.Exit(2)
	}
	signal.Ignore(os.Interrupt) // Ctrl-C reaches both processes, and the first stops the second
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
	}()
	if err := role(ctx, func(addr net.Addr) { fmt.Println(addr) }); err != nil {
		fmt.Fprintln(os.Stderr, "second process:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// ServeJobs is the Role named RoleJobs.
func ServeJobs(ctx context.Context, announce func(net.Addr)) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	announce(listener.Addr())
	return Server{}.Serve(ctx, listener)
}
