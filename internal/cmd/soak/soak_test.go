//go:build linux

package main

import (
	"cmp"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerVariable) != "" {
		main()
		return
	}
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func TestAShortSoakPassesAndCountsItsWork(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var out strings.Builder
	require.NoError(t, run([]string{"-duration=1200ms", "-kill-every=50ms", "-rate=500"}, &out))
	require.Regexp(t, `ok: [1-9]\d* messages, .* [1-9]\d* connections, `, out.String())
}

func TestAShortSoakOutlivesFailingNICs(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var out strings.Builder
	require.NoError(t, run([]string{"-nics=3", "-duration=2s", "-outage=100ms", "-kill-every=1h", "-rate=500"}, &out))
	require.Regexp(t, `ok: [1-9]\d* messages, .* [1-9]\d* NIC faults, `, out.String())
}

func TestOnlyFaultsThatLeaveARailAreTolerated(t *testing.T) {
	rails := []channel.Rail{{Local: "soft0:1", Remote: "soft0:1"}, {Local: "soft1:1", Remote: "soft2:1"}}
	require.Equal(t, 3, tolerated(rails, 1, 2, []fault{{1, 0, linkCut}, {2, 1, linkCut}, {3, 2, linkCut}}))
	require.Equal(t, 1, tolerated(rails, 1, 2, []fault{{1, 0, linkCut}, {2, 2, portDown}, {3, 2, linkCut}}))
}

func TestAProcessThatEndsByItselfFailsTheSoak(t *testing.T) {
	t.Setenv("VERBENA_DEVICE", "absent0")
	require.ErrorContains(t, run([]string{"-transport=rdma"}, io.Discard), "ended by itself")
}

func TestAStallFailsTheSoak(t *testing.T) {
	require.Error(t, run([]string{"-stall=1ns"}, io.Discard))
}

func TestOnlyAKillExcusesALoss(t *testing.T) {
	s := &supervisor{options: options{Stall: time.Hour}, gone: map[int]bool{}}
	require.False(t, s.excuses(&loss{Peer: 2}))
	require.False(t, s.excuses(&loss{}))
	s.dismiss(&process{last: report{Self: peer{Worker: 2}}})
	require.True(t, s.excuses(&loss{Peer: 2}))
	require.False(t, s.excuses(&loss{Peer: 3}))
}

func TestAWrongOrMissingEchoIsCorruption(t *testing.T) {
	for name, echoes := range map[string][]string{"changed": {"a", "c"}, "lost": {"a"}, "doubled": {"a", "b", "b"}, "swapped": {"b", "a"}} {
		t.Run(name, func(t *testing.T) {
			client, server := verbenatest.Pair(t, nil)
			books := &ledger{accepted: []checksum{checksumOf(nil, []byte("a")), checksumOf(nil, []byte("b"))}}
			for _, text := range echoes {
				require.NoError(t, server.SendBytes(t.Context(), []byte(text)))
			}
			require.NoError(t, server.CloseWrite())
			s := &session{worker: new(worker), watchdog: time.NewTimer(0)}
			err := s.receiveEchoes(client, rand.New(rand.NewPCG(1, 1)), books)
			require.ErrorIs(t, cmp.Or(err, books.balance(true)), errCorrupt)
		})
	}
}

func TestGrowthOfEachKindIsFound(t *testing.T) {
	ep := verbenatest.Open(t, nil)
	rested, err := measure(ep)
	require.NoError(t, err)
	require.NoError(t, rested.growth(rested))

	client, _ := verbenatest.Connect(t, ep, ep)
	b, err := client.Alloc(t.Context(), 96<<20)
	require.NoError(t, err)
	defer b.Release()
	for page := range slices.Chunk(b.Bytes(), 4096) {
		page[0] = 1
	}
	heap := make([]byte, 4<<20)
	for range 20 {
		file, err := os.Open(os.DevNull)
		require.NoError(t, err)
		defer file.Close()
		go func() { <-t.Context().Done() }()
	}
	grown, err := measure(ep)
	require.NoError(t, err)
	runtime.KeepAlive(heap)
	for _, what := range []string{"connections", "buffers", "goroutines", "descriptors", "heap", "resident"} {
		require.ErrorContains(t, grown.growth(rested), what)
	}
}
