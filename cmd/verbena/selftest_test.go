//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/selftest"
)

// savedReport gives what the JSON file holds, and the text of both files.
func savedReport(t *testing.T, name string) (r selftestReport, both string) {
	text, err := os.ReadFile(name + ".txt")
	require.NoError(t, err)
	encoded, err := os.ReadFile(name + ".json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(encoded, &r))
	return r, string(text) + string(encoded)
}

// onSoftCard gives the options of a client of the server, on the soft device.
func onSoftCard(t *testing.T, server bench.Server) selftest.Options {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- server.Serve(t.Context(), listener) }()
	t.Cleanup(func() { assert.NoError(t, <-served) })
	return selftest.Options{
		Local: selftest.Local{Driver: soft.Driver{}}, Server: listener.Addr().String(), Timeout: time.Minute, Duration: time.Millisecond,
	}
}

func TestSelftestWithNoCardSaysSo(t *testing.T) {
	name := filepath.Join(t.TempDir(), "report")
	code, stdout, stderr := verbena(t, "selftest", "-device", "absent0", "-report", name+".json")
	require.Equal(t, exitUnhealthy, code)
	require.Contains(t, stdout, "there is no card to test")
	require.Contains(t, stderr, name+".txt")
	r, both := savedReport(t, name)
	require.Equal(t, []string{"setup/client"}, r.Faults())
	require.Contains(t, both, stdout)

	code, _, stderr = verbena(t, "selftest", "-device", "absent0", "-listen", "127.0.0.1:0")
	require.Equal(t, exitFailure, code)
	require.Contains(t, stderr, "there is no card to test")
}

func TestSelftestNamesAFaultInTheDriver(t *testing.T) {
	faults := new(soft.Faults)
	faults.Describe(func(m *soft.Model) { m.FailsBinds = true })
	server := selftest.Server{Local: selftest.Local{Driver: soft.Driver{Options: soft.Options{Faults: faults}}}}
	t.Setenv("VERBENA_DISABLE", "windows") // with which channels work on such a card
	var stdout bytes.Buffer
	name := filepath.Join(t.TempDir(), "report")
	err := runSelftest(t.Context(), newConsole(&stdout, io.Discard), onSoftCard(t, server.Extend(bench.Server{})), name)
	require.ErrorIs(t, err, errUnhealthy)
	require.Contains(t, stdout.String(), "Failed: verbs/windows, verbs/window-bounds\n")
	r, both := savedReport(t, name)
	require.Equal(t, "windows", r.Server.Settings["VERBENA_DISABLE"])
	require.Contains(t, both, "on the server: binding a window")
	require.Len(t, r.Measurements, 3, "the run goes on")
	require.NotContains(t, both, "127.0.0.1")
}

func TestSelftestHasAReportOnDiskDuringAHangAndAfterIt(t *testing.T) {
	name := filepath.Join(t.TempDir(), "report")
	during := make(chan []byte, 1)
	o := onSoftCard(t, bench.Server{Lend: func(_ context.Context, conn net.Conn, _ netip.AddrPort) {
		text, _ := os.ReadFile(name + ".txt")
		during <- text
		_, _ = io.Copy(io.Discard, conn)
	}})
	o.Timeout = 2 * time.Second
	require.ErrorIs(t, runSelftest(t.Context(), newConsole(io.Discard, io.Discard), o, name), errUnhealthy)
	_, both := savedReport(t, name)
	require.Regexp(t, `timeout +setup/server .* timed out after 2s`, both)
	require.Regexp(t, `unfinished +setup/server`, string(<-during))
}

func TestSelftestStopsAtOnceIfItCannotWriteTheReport(t *testing.T) {
	code, stdout, stderr := verbena(t, "selftest", unusedAddress(t), "-report", filepath.Join(t.TempDir(), "absent", "report"))
	require.Equal(t, exitFailure, code)
	require.Empty(t, stdout)
	require.Contains(t, stderr, "give -report another name")
}

func TestTheCommandLinksNoTestModule(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{.ImportPath}}", ".").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), "internal/selftest\n")
	for _, unwanted := range []string{"\ntesting\n", "testify", "goleak", "rapid"} {
		require.NotContains(t, string(out), unwanted)
	}
}
