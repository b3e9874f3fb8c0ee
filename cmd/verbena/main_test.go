//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
)

// asCommand makes the test binary the command itself.
const asCommand = "VERBENA_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	bench.Assume(roles)
	if os.Getenv(asCommand) != "" {
		main()
	}
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func verbena(t *testing.T, args ...string) (code int, stdout, stderr string) {
	var out, errs bytes.Buffer
	return run(t.Context(), args, &out, &errs), out.String(), errs.String()
}

// reported runs a command with --json.
func reported[R report](t *testing.T, args ...string) (r R, code int) {
	code, stdout, stderr := verbena(t, append(args, "--json")...)
	require.Empty(t, stderr)
	require.NoError(t, json.Unmarshal([]byte(stdout), &r))
	return r, code
}

// listen starts a command as a server, and checks at the end that it stops cleanly.
func listen(t *testing.T, name string) (address string) {
	log, stderr := io.Pipe()
	code, drained := make(chan int), make(chan struct{})
	go func() {
		exit := run(t.Context(), []string{name, "-listen", "127.0.0.1:0"}, io.Discard, stderr)
		stderr.Close()
		code <- exit
	}()
	line, _ := bufio.NewReader(log).ReadString('\n')
	go func() {
		_, _ = io.Copy(io.Discard, log)
		close(drained)
	}()
	t.Cleanup(func() {
		assert.Equal(t, exitOK, <-code)
		<-drained
	})
	_, err := fmt.Sscanf(line, "Listening on %s", &address)
	require.NoError(t, err, line)
	return strings.TrimSuffix(address, ".")
}

// unusedAddress refuses connections. It is the near end of one, so no other test can be given its port.
func unusedAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	conn, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn.LocalAddr().String()
}

func TestHelpGoesToStandardOutput(t *testing.T) {
	for _, c := range commands {
		for _, args := range [][]string{{"help", c.name}, {c.name, "-h"}, {c.name, "--help"}} {
			code, stdout, stderr := verbena(t, args...)
			require.Equal(t, exitOK, code)
			require.Contains(t, stdout, "Usage: verbena "+c.name)
			require.Contains(t, stdout, "-json")
			require.Empty(t, stderr)
		}
		_, stdout, _ := verbena(t, "--help")
		require.Contains(t, stdout, c.summary)
	}
}

func TestBadUsageIsRefusedWithTheValidForms(t *testing.T) {
	for line, want := range map[string]string{
		"":                               "verbena doctor",
		"bnech":                          `unknown command "bnech"`,
		"help bnech":                     `unknown command "bnech"`,
		"version extra":                  `unexpected argument "extra"`,
		"bench -size 64":                 "not defined: -size",
		"bench -sizes 64,1x":             "64KiB",
		"bench -sizes 4":                 "from 8B",
		"bench -blocks 4k,1x":            "64KiB",
		"bench -blocks 64k -conns 33":    "1024 pages of 64KiB on each of 33 connections",
		"bench -conns 0":                 "from 1 to",
		"bench -conns 99999":             "-conns must be from 1 to 16384",
		"bench -duration 5":              "500ms",
		"bench -duration 0":              "500ms",
		"bench -transport udp":           "auto, rdma, shm or tcp",
		"bench -spin 20":                 "20us",
		"bench -device mlx5_0:x":         "NAME:PORT",
		"bench -service-level 16":        "0 to 15",
		"bench 127.0.0.1:99999":          "[IPv6]:PORT",
		"bench -listen :0 127.0.0.1":     "not both",
		"bench -listen :0 -sizes 64":     "-sizes belongs on the client",
		"selftest -timeout 1h":           "up to 10m",
		"selftest -duration 0":           "500ms",
		"selftest -report .json":         "needs a name",
		"selftest -listen :0 -report x":  "-report belongs on the client",
		"devices -from here":             "an IP address",
		"doctor 127.0.0.1:1 127.0.0.1:2": "unexpected argument",
	} {
		code, stdout, stderr := verbena(t, strings.Fields(line)...)
		require.Equal(t, exitUsage, code, line)
		require.Empty(t, stdout, line)
		require.Contains(t, stderr, want, line)
	}
}

func TestAddressesAreReadAsTyped(t *testing.T) {
	for text, want := range map[string]string{
		"node7": "node7:7471", " node7:80 ": "node7:80", "192.0.2.1": "192.0.2.1:7471", "::1": "[::1]:7471",
		"[::1]": "[::1]:7471", "[::1]:80": "[::1]:80", "fe80::1%eth0": "[fe80::1%eth0]:7471", ":80": ":80", "80": ":80",
	} {
		got, err := parseAddress(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got)
	}
	for _, text := range []string{"", "node7:", "tcp://node7:80", "a b", "[::1"} {
		_, err := parseAddress(text)
		require.Error(t, err, text)
	}
}

func TestVersionNamesTheToolchain(t *testing.T) {
	r, code := reported[versionReport](t, "version")
	require.Equal(t, exitOK, code)
	require.Equal(t, version(), r)
	require.True(t, strings.HasPrefix(r.Go, "go1."))
}

func TestBenchStartsASecondProcessAndComparesWithTCP(t *testing.T) {
	r, code := reported[benchReport](t, "bench", "-sizes", "64, 64k", "-duration", "5ms")
	require.Equal(t, exitOK, code)
	require.Equal(t, "shm", r.Path.Transport)
	require.Len(t, r.Results, 5)
	for _, row := range r.Results {
		require.Positive(t, row.Verbena.Rate)
		require.Equal(t, row.Work == bench.RoundTrip, row.Verbena.Latency != nil)
		require.Equal(t, row.Work == bench.Batched, row.TCP == nil)
	}
}

func TestBenchReadsBlockListsWhenAsked(t *testing.T) {
	r, code := reported[benchReport](t, "bench", "-sizes", "4k", "-blocks", "1k", "-duration", "5ms")
	require.Equal(t, exitOK, code)
	require.Len(t, r.Results, 3)
	row := r.Results[2]
	require.Equal(t, comparison{Work: bench.Blocks, Size: 1024, Verbena: row.Verbena}, row)
	require.Positive(t, row.Verbena.Messages)
	require.Zero(t, row.Verbena.Messages%512, "a timed pass reads whole lists")
}

func TestBenchAppliesTheClientsSettingsAtAServer(t *testing.T) {
	server := listen(t, "bench")
	t.Setenv("VERBENA_SPIN", "0")
	code, stdout, stderr := verbena(t, "bench", server, "-transport", " TCP", "-sizes", "4KiB", "-conns", "3", "-duration", "5ms", "-tcp=false")
	require.Equal(t, exitOK, code, stderr)
	for _, want := range []string{"Transport  tcp", server, "3 connection(s)", "spin 0s", "4KiB"} {
		require.Contains(t, stdout, want)
	}
	require.NotContains(t, stdout, "Go TCP")
	require.NotContains(t, stdout+stderr, "\x1b")
}

func TestBenchFailsWithTheCause(t *testing.T) {
	code, stdout, stderr := verbena(t, "bench", unusedAddress(t))
	require.Equal(t, exitFailure, code)
	require.Empty(t, stdout)
	require.Contains(t, stderr, "connection refused")

	t.Setenv("VERBENA_TRANSPORT", "udp")
	code, _, stderr = verbena(t, "bench")
	require.Equal(t, exitFailure, code)
	require.Contains(t, stderr, "VERBENA_TRANSPORT")
}

func openTerminal(t *testing.T) (screen, terminal *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { screen.Close() })
	require.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { terminal.Close() })
	return screen, terminal
}

func TestColourIsOnlyForATerminal(t *testing.T) {
	_, terminal := openTerminal(t)
	null, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer null.Close()
	t.Setenv("TERM", "xterm")
	t.Setenv("NO_COLOR", "")
	require.True(t, newConsole(terminal, null).colour)
	require.False(t, newConsole(null, terminal).colour)
	t.Setenv("NO_COLOR", "1")
	require.False(t, newConsole(terminal, terminal).colour)
}

func TestCtrlCStopsBothProcesses(t *testing.T) {
	screen, terminal := openTerminal(t)
	command := exec.CommandContext(context.WithoutCancel(t.Context()), os.Args[0], "bench", "-duration", "1h")
	command.Env, command.Stderr = append(os.Environ(), asCommand+"=1", "TERM=xterm"), terminal
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, command.Start())
	terminal.Close()
	output := bufio.NewReader(screen)
	progress, err := output.ReadString(']')
	require.NoError(t, err)
	require.Contains(t, progress, "[1/9]")

	require.NoError(t, syscall.Kill(-command.Process.Pid, syscall.SIGINT))
	rest, _ := io.ReadAll(output) // it ends, with EIO, when neither process holds the terminal
	require.Error(t, command.Wait())
	require.Equal(t, exitInterrupted, command.ProcessState.ExitCode())
	require.Contains(t, string(rest), "verbena bench: interrupted")
}
