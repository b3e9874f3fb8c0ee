package selftest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// Perftest accepts no fewer iterations, and keeps some bytes for each.
const minIterations, maxIterations = 5, 2_000_000

// A perftestResult has a figure, or says why there is none.
type perftestResult struct {
	Figure
	skipped string
}

// agreeOnPerftest says why the two ends cannot run the workload's program.
func (w workload) agreeOnPerftest(s *side) (skipped string) {
	s.note("looking for %s", w.program)
	_, err := exec.LookPath(w.program)
	theyHave := swap(s.trial, err == nil)
	tcp, _ := s.peer.Load().RemoteAddr().(*net.TCPAddr)
	switch {
	case err != nil:
		return "perftest is not installed: there is no " + w.program
	case !theyHave:
		return "perftest is not installed on the server: there is no " + w.program
	case tcp == nil || tcp.IP.To4() == nil:
		return "perftest needs the server's IPv4 address"
	}
	return ""
}

// command is one end of perftest, less its TCP port. Of what the other end says, only numbers reach
// its arguments.
func (w workload) command(s *side, output *tail) *exec.Cmd {
	if s.Iterations < minIterations || s.Iterations > maxIterations {
		s.failf("%d iterations are outside the range from %d to %d", s.Iterations, minIterations, maxIterations)
	}
	_, ours, theirs := s.openPort()
	args := []string{"--CPU-freq", "--ib-dev=" + ours.Device}
	option := func(name string, value int) { args = append(args, fmt.Sprintf("--%s=%d", name, value)) }
	option("ib-port", int(ours.Port))
	option("size", w.size)
	option("iters", s.Iterations)
	option("mtu", min(ours.MTU, theirs.MTU))
	path, pkeyIndex := s.path(ours, theirs)
	option("sl", int(path.ServiceLevel))
	option("pkey_index", int(pkeyIndex))
	if path.Global {
		option("gid-index", ours.GIDIndex)
		option("tclass", int(path.TrafficClass))
	}
	if w.work == bench.OneWay {
		args = append(args, "--noPeak") // whose cost is quadratic
	}
	s.note("running %s", w.program)
	command := exec.CommandContext(s.ctx, w.program, args...)
	command.Stdout, command.Stderr, command.WaitDelay = output, output, time.Second
	return command
}

func portOption(port uint16) string { return fmt.Sprintf("--port=%d", port) }

func (w workload) servePerftest(s *side) {
	if w.agreeOnPerftest(s) != "" {
		return
	}
	// Listening finds a port if none is set, and shows that no other program has it.
	probe, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(s.next))
	s.must(err)
	s.must(probe.Close())
	port := probe.Addr().(*net.TCPAddr).AddrPort().Port()
	var output tail
	command := w.command(s, &output)
	command.Args = append(command.Args, portOption(port))
	s.spawn(func() { s.must(output.explain(command.Run())) })
	s.must(awaitListener(s.ctx, port))
	s.announce(probe.Addr())
}

func (w workload) drivePerftest(s *side) perftestResult {
	if skipped := w.agreeOnPerftest(s); skipped != "" {
		return perftestResult{skipped: skipped}
	}
	var output tail
	command := w.command(s, &output)
	server := s.announced()
	command.Args = append(command.Args, portOption(server.Port()), server.Addr().Unmap().String())
	s.must(output.explain(command.Run()))
	figure, err := w.parse(string(output.text))
	s.must(output.explain(err))
	return perftestResult{Figure: figure}
}

// awaitListener watches the kernel's tables, since a trial connection would use up the only one
// that perftest accepts.
func awaitListener(ctx context.Context, port uint16) error {
	for {
		for name, digits := range map[string]int{"/proc/net/tcp": 8, "/proc/net/tcp6": 32} {
			table, _ := os.ReadFile(name) // a host may have no IPv6
			if bytes.Contains(table, fmt.Appendf(nil, ":%04X %0*d:0000 0A", port, digits, 0)) {
				return nil
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// parse reads the row of results. Its fifth column is half the median round trip in µs, or millions
// of messages a second.
func (w workload) parse(output string) (Figure, error) {
	for line := range strings.Lines(output) {
		columns := strings.Fields(line)
		if len(columns) < 5 || columns[0] != strconv.Itoa(w.size) {
			continue
		}
		value, err := strconv.ParseFloat(columns[4], 64)
		switch {
		case err != nil || !(value > 0 && value < math.MaxInt32):
			return Figure{}, errors.New("it measured nothing, as when it cannot calibrate its clock")
		case w.work == bench.RoundTrip:
			return Figure{RoundTrip: time.Duration(math.Round(2e3 * value))}, nil
		}
		return Figure{Rate: 1e6 * value}, nil
	}
	return Figure{}, errors.New("it printed no result")
}

// A tail keeps the end of a program's output.
type tail struct{ text []byte }

func (t *tail) Write(p []byte) (int, error) {
	const kept = 8 << 10
	t.text = append(t.text, p...)
	t.text = t.text[max(len(t.text)-kept, 0):]
	return len(p), nil
}

// explain adds the last lines to a failure, but for those on which perftest lists addresses.
func (t *tail) explain(err error) error {
	if err == nil {
		return nil
	}
	var lines []string
	for line := range strings.Lines(string(t.text)) {
		if line = strings.Trim(line, "-* \t\n"); line != "" && !strings.Contains(line, "address:") && !strings.HasPrefix(line, "GID:") {
			lines = append(lines, strings.Join(strings.Fields(line), " "))
		}
	}
	return fmt.Errorf("%w: %s", err, strings.Join(lines[max(len(lines)-3, 0):], "; "))
}
