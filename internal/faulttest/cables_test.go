//go:build linux

package faulttest

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
)

// These tests run in a guest that has two cables to the mix server. Cable N joins the devices rxeN.
const cables = 2

// A cabled is the client's end of a mix between the guests.
type cabled struct {
	*mix
	ep  *channel.Endpoint
	log *journal
}

func dialMix(t *testing.T, r recipe) cabled {
	log, config := newJournal(t), mixConfig()
	config.Logger = log.logger()
	ep := guestEndpoint(t, "cables", config)

	memory, err := mapWeights()
	require.NoError(t, err)
	region, err := ep.RegisterReadOnly(memory)
	require.NoError(t, err)
	weights, err := region.Buffer(0, len(memory))
	require.NoError(t, err)
	t.Cleanup(func() {
		weights.Release()
		require.NoError(t, region.Close())
		require.NoError(t, unix.Munmap(memory))
	})

	c := dialGuest(t, ep, mixAddress)
	first, err := json.Marshal(r)
	require.NoError(t, err)
	require.NoError(t, c.SendBytes(bounded(t), first))
	m, err := newMix(t.Context(), c, r, weights)
	t.Cleanup(func() { assert.NoError(t, m.close()) })
	require.NoError(t, err)
	return cabled{m, ep, log}
}

// A railed is a connection or a stream.
type railed interface {
	Choice() channel.Choice
	Stats() channel.ConnStats
}

// railOn returns the zero Rail if the cable has not been tried.
func railOn(c railed, cable int) channel.Rail {
	port := fmt.Sprintf("rxe%d:1", cable)
	for _, rail := range c.Choice().Rails {
		if rail.Local == port && rail.Remote == port {
			return rail
		}
	}
	return channel.Rail{}
}

// awaitRails waits until each connection has a rail on every cable but the dead one, which may be -1.
func (m cabled) awaitRails(t *testing.T, dead int, conns ...railed) {
	t.Helper()
	m.log.await(t, fmt.Sprintf("all rails are up but that of cable %d", dead), func() bool {
		require.NoError(t, cmp.Or(context.Cause(m.ctx), m.c.Err()))
		for cable := range cables {
			if slices.ContainsFunc(conns, func(c railed) bool { return railOn(c, cable).Up == (cable == dead) }) {
				return false
			}
		}
		return true
	})
}

// packets reads a counter of each device.
func packets(t *testing.T, counter string) (counts [cables]int) {
	for cable := range counts {
		text, err := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/rxe%d/ports/1/hw_counters/%s", cable, counter))
		require.NoError(t, err)
		counts[cable], err = strconv.Atoi(strings.TrimSpace(string(text)))
		require.NoError(t, err)
	}
	return counts
}

func TestTwoCablesShareTheBulkTrafficOfOneConnection(t *testing.T) {
	needGuest(t, "cables")
	// The kernel otherwise gives counts that are up to 10 ms old.
	shell(t, "for file in /sys/class/infiniband/rxe?/ports/1/hw_counters/lifespan; do echo 0 >$file; done")
	for name, r := range map[string]recipe{"large messages": {Sizes: []int{4 << 20}}, "block lists": {Loads: []string{"block lists"}}} {
		t.Run(name, func(t *testing.T) {
			m := dialMix(t, r)
			m.awaitRails(t, -1, m.c)
			before := map[string][cables]int{"sent_pkts": packets(t, "sent_pkts"), "rcvd_pkts": packets(t, "rcvd_pkts")}
			m.start()
			m.advance(t, 2)
			require.NoError(t, m.finish())
			for counter, earlier := range before {
				now := packets(t, counter)
				first, second := now[0]-earlier[0], now[1]-earlier[1]
				t.Logf("%s: %d on rxe0, %d on rxe1", counter, first, second)
				require.Greater(t, first+second, 1000, "%s: the traffic bypassed the devices", counter)
				require.Greater(t, min(first, second), (first+second)/5, "%s of the less busy device", counter)
			}
		})
	}
}

// The plug comes out too, so that what the peer sends is lost as on a real cable. QEMU would otherwise hold it back
// in the peer's queue, and Soft-RoCE cannot destroy a queue pair that has a packet there.
func TestTwoCablesGoDownInTurnUnderTrafficOfEveryKind(t *testing.T) {
	failInTurn(t, "echo rx%[1]d off >>$RXE_PLUGS; ip link set rx%[1]d down", "ip link set rx%[1]d up; echo rx%[1]d on >>$RXE_PLUGS")
}

// What the peer sends still arrives, so its operations take effect and it never hears of that.
func TestTwoCablesFallSilentInTurnUnderTrafficOfEveryKind(t *testing.T) {
	failInTurn(t, "tc qdisc add dev rx%d root netem loss 100%%", "tc qdisc del dev rx%d root")
}

// failInTurn starts with the cable that carries the stream, which then moves to the other. A stream leaves its
// second rail idle, so it would not notice a silence there.
func failInTurn(t *testing.T, fault, cure string) {
	m := dialMix(t, recipe{Sizes: everyPath, Loads: slices.Collect(maps.Keys(loads))})
	conn, err := m.ep.DialStream(bounded(t), mixStreamsAddress)
	require.NoError(t, err)
	stream := conn.(*channel.Stream)
	t.Cleanup(stream.Abort)
	m.awaitRails(t, -1, m.c, stream)
	m.start()
	m.repeat("stream", func(round int) error { return echoBytes(stream, round) })
	m.advance(t, 1)

	order := []int{0, 1}
	if railOn(stream, 1).Ordered {
		slices.Reverse(order)
	}
	for _, cable := range order {
		failovers := m.c.Stats().Failovers
		require.True(t, t.Run(fmt.Sprint("cable ", cable), func(t *testing.T) {
			alter(t, fmt.Sprintf(fault, cable), fmt.Sprintf(cure, cable))
			start := time.Now()
			m.awaitRails(t, cable, m.c, stream)
			t.Logf("both connections had given the rail up after %v", time.Since(start))
			m.advance(t, 2) // the first may have begun before the fault
			t.Logf("every kind of traffic had gone on after %v", time.Since(start))
			require.Greater(t, m.c.Stats().Failovers, failovers)
		}))
		cured := time.Now()
		m.awaitRails(t, -1, m.c, stream)
		t.Logf("both had it back after %v", time.Since(cured))
		m.requireUse(t, cable)
	}
	require.NoError(t, m.finish())
	require.NoError(t, stream.Close())
	t.Logf("%v; %d failovers; %d atomics with an unknown outcome", m.tally(), m.c.Stats().Failovers, m.uncertain)
}

// requireUse waits until a cable's rail has carried bulk data.
func (m cabled) requireUse(t *testing.T, cable int) {
	t.Helper()
	before := railOn(m.c, cable).Bytes
	m.progress.await(t, "the rail carries data again", func() bool {
		require.NoError(t, context.Cause(m.ctx))
		return railOn(m.c, cable).Bytes >= before+pageSize
	})
}
