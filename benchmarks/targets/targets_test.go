//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
)

var update = flag.Bool("update", false, "rewrite the files in testdata")

func TestMain(m *testing.M) {
	bench.Assume(roles())
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func rowsOf(targets []target) (rows []int) {
	for _, t := range targets {
		rows = append(rows, t.row)
	}
	return slices.Compact(rows)
}

func TestRowsAreChosenByNumberAndPlace(t *testing.T) {
	all := rowsOf(allTargets())
	require.Len(t, all, 39)
	require.True(t, slices.IsSorted(all))
	chosen, err := choose(allTargets(), "2, 11-13", "host")
	require.NoError(t, err)
	require.Equal(t, []int{2, 11}, rowsOf(chosen))
	for _, bad := range [][2]string{{"0", ""}, {"40", ""}, {"99", ""}, {"3-2", ""}, {"x", ""}, {"1", "rdma"}, {"1", "moon"}} {
		_, err := choose(allTargets(), bad[0], bad[1])
		require.Error(t, err, bad)
	}
}

func TestPeersOutputIsRead(t *testing.T) {
	s, err := parseUCX("iterations,50.0_percentile_lat,avg_lat\n20000,0.075,0.135,0.135,453.30,453.30,7426833,7426833\n", 64)
	require.NoError(t, err)
	require.InDelta(t, 150, s[median], 0.01, "a round trip is twice what UCX prints")
	require.InDelta(t, 7426833, s[rate], 1)

	s, err = parseUCX("8,0.200,24390.519,24390.519,2623.97,2623.97,41,41\n", 64*mib)
	require.NoError(t, err)
	require.InEpsilon(t, 2623.97*mib, s[bandwidth], 0.001)

	s, err = parsePingpong("128000 bytes in 0.41 seconds = 2.47 Mbit/sec\n1000 iters in 0.41 seconds = 414.00 usec/iter\n")
	require.NoError(t, err)
	require.InDelta(t, 414_000, s[mean], 1)

	s, err = parsePerftest(" 65536      500      0.00      79.87  \t\t   0.001278\n-----\n", 64*kib)
	require.NoError(t, err)
	require.InDelta(t, 79.87*mib, s[bandwidth], 1)

	s, err = parsePerftest(" 64  8192  0.00  1.53  0.024992\n", 64)
	require.NoError(t, err)
	require.InDelta(t, 24992, s[rate], 0.01)

	_, err = parsePerftest(" 1048576  40  0.00  0.00  0.000000\n", mib)
	require.ErrorIs(t, err, errUncalibrated)
	_, err = parsePerftest("Couldn't connect\n", mib)
	require.ErrorIs(t, err, errNoFigures)
}

func TestRunsAreInterleavedAndJudgedByTheirMedians(t *testing.T) {
	var order []string
	scripted := func(name string, m metric, values ...float64) *probe {
		return &probe{name: name, take: func(context.Context, *rig) (sample, error) {
			if order = append(order, name); len(values) == 0 {
				return nil, errors.New("it broke")
			}
			value := values[0]
			values = values[1:]
			return sample{m: value}, nil
		}}
	}
	ours, peer := scripted("ours", median, 900, 100, 200), scripted("peer", median, 1000, 1100, 900)
	r := (&rig{runs: 3, log: io.Discard}).measure(t.Context(), []target{
		{1, onHost, "met", median, ours, peer, atMost(0.2)},
		{2, onHost, "missed", median, ours, peer, atLeast(1)},
		{3, onHost, "a count, met", allocs, scripted("few", allocs, 0.001, 0.002, 0), nil, atMost(0)},
		{4, onHost, "a count, missed", allocs, scripted("more", allocs, 0.01, 0.01, 0), nil, atMost(0)},
		{5, onHost, "broken", rate, scripted("broken", rate), nil, atLeast(0)},
	})
	require.Equal(t, "ours peer few more broken ours peer few more ours peer few more", strings.Join(order, " "))

	r.Version, r.Runs, r.Machines = reportVersion, 3, []machine{{onHost, "a processor", 2, "6.12", "go1.26.0", "", false}}
	var table bytes.Buffer
	r.print(&table)
	written := filepath.Join(t.TempDir(), "report.json")
	require.NoError(t, r.write(written))
	encoded, err := os.ReadFile(written)
	require.NoError(t, err)
	for file, got := range map[string][]byte{"testdata/report.txt": table.Bytes(), "testdata/report.json": encoded} {
		if *update {
			require.NoError(t, os.WriteFile(file, got, 0o644))
		}
		want, err := os.ReadFile(file)
		require.NoError(t, err)
		require.Equal(t, string(want), string(got))
	}
}

func TestCountsNearZeroAreComparedAtTheFloor(t *testing.T) {
	limit := atMost(1.2)
	limit.Floor = 0.1
	met := func(ours, peer float64) bool {
		a, b := new(probe), new(probe)
		r := judge(target{metric: cCalls, ours: a, peer: b, bound: limit},
			map[*probe]*series{a: {samples: []sample{{cCalls: ours}}}, b: {samples: []sample{{cCalls: peer}}}})
		require.Empty(t, r.Error)
		return r.Met
	}
	require.True(t, met(0, 0))
	require.True(t, met(0.04, 0.01))
	require.False(t, met(0.2, 0))
	require.False(t, met(1.3, 1))
}

func TestAJobRunsFromItsJSONAndPrintsItsSample(t *testing.T) {
	t.Setenv(profilesVariable, "") // restores what runJob sets
	var out bytes.Buffer
	profiles := t.TempDir()
	require.NoError(t, runJob(t.Context(), `{"work":"round-trip","rate":2000}`, 10*time.Millisecond, profiles, &out))
	var s sample
	require.NoError(t, json.Unmarshal(out.Bytes(), &s))
	require.Positive(t, s[serverCPU])
	require.Contains(t, s, lateness)
	require.FileExists(t, filepath.Join(profiles, "server.prof"))
	require.ErrorContains(t, runJob(t.Context(), `{"sise":64}`, time.Millisecond, "", &out), "sise")
}

func TestBunchedRequestsAreRefused(t *testing.T) {
	require.NoError(t, checkPace(sample{lateness: 20_000}, 10_000))
	require.ErrorContains(t, checkPace(sample{lateness: 30_000}, 10_000), "late")
}

func TestEachFrameworkAnswersItsCallers(t *testing.T) {
	frameworks := []framework{rpcOnVerbena}
	for _, n := range networks {
		frameworks = append(frameworks, grpcOn(n), httpOn(n, httpEcho), httpOn(n, httpReconnect), httpOn(n, httpBody), httpOn(n, httpFile))
	}
	for _, f := range frameworks {
		s, err := calls(f, 4).take(t.Context(), &rig{quick: true})
		require.NoError(t, err, f.name)
		require.Positive(t, s[rate])
	}
}
