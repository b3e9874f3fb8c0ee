//go:build linux

//verbena:rdma TestAnyInterleavingKeepsTheProtocol

package faulttest

import (
	"context"
	"errors"
	"math"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// drawSetup favours the smallest windows and queues. Those are larger where an end may have receives of its own.
func drawSetup(t *rapid.T, side string, ownReceives bool) setup {
	pick := func(label string, values ...int) int { return rapid.SampledFrom(values).Draw(t, side+" "+label) }
	config := channel.Config{
		Window: pick("window", 1024, 0, 100_000), MaxPinned: pick("pinned", 1<<20, 0),
		Spin: time.Duration(pick("spin", int(channel.NoSpin), 0)), PeerTimeout: time.Hour, Linger: hang / 2,
	}
	depth, slots, entries := pick("depth", 2, 4, 128), pick("slots", 2, 64), pick("entries", 4, 16, 8192)
	if ownReceives {
		depth, slots, entries = max(depth, 4), slots*pick("shared", 0, 1), max(entries, 16)
	}
	inline, sges := pick("inline", 0, 512), pick("SGEs", 1, 8)
	lacks := driver.Capability(pick("lacks", 0, int(driver.CapWindowBounds|driver.CapPipelinedBinds), int(driver.CapWindowBounds|driver.CapWindows)))
	return setup{Config: config, start: math.MaxUint32 - 8, model: func(model *soft.Model) {
		attr := &model.Attr
		attr.MaxQPDepth, attr.MaxSRQDepth, attr.MaxCQEntries, attr.MaxSGE, model.MaxInline = depth, slots, entries, sges, inline
		attr.Capabilities &^= lacks
	}}
}

// A witness also logs a failure at once. Rapid shows only those that happen again, and one that
// depends on timing may not.
type witness struct {
	*rapid.T
	test *testing.T
}

func (w witness) Errorf(format string, args ...any) {
	w.test.Logf(format, args...)
	w.T.Errorf(format, args...)
}

func TestAnyInterleavingKeepsTheProtocol(test *testing.T) {
	checkLeaks(test)
	rapid.Check(test, func(draws *rapid.T) {
		t := witness{draws, test}
		m := rapid.SampledFrom(ofFamily(anyMedia())).Draw(draws, "medium")
		own := rapid.Bool().Draw(draws, "own receives") || idleReceives() > 0
		a, b := m.open(t, drawSetup(draws, "client", own)), m.open(t, drawSetup(draws, "server", own))
		for range 2 { // the second finds what the first left in the shared queues
			client, server := connect(t, a, b)
			requireNoFailure(t, playBoth(t, [2]script{anyScript.Draw(draws, "client"), anyScript.Draw(draws, "server")}, client, server))
		}
		for _, n := range []*node{a, b} {
			require.Zero(t, n.faults.Counts().PostsRejected, "a queue overflowed")
			require.Zero(t, n.Stats().BuffersInUse)
			require.NoError(t, n.Close())
		}
	})
}

// underRandomFaults plays random scripts on several connections of one pair of endpoints.
func underRandomFaults(t *testing.T, m medium, inject func(*verbenatest.Faults, testing.TB) func(), mayFail bool) {
	seed := verbenatest.Seed(t)
	t.Setenv("VERBENA_TEST_SEED", strconv.FormatUint(seed, 10))
	var faults verbenatest.Faults
	config := &channel.Config{Transport: m.transport, Linger: hang / 2}
	if mayFail {
		config.Linger, config.HandshakeTimeout, config.PeerTimeout = time.Second, time.Second, time.Second
	}
	a, b := open(t, faults.Apply(config), new(soft.Faults)), open(t, new(verbenatest.Faults).Apply(config), new(soft.Faults))
	stop := inject(&faults, t)

	ctx := within(t, time.Duration(rounds(300, 20_000))*time.Millisecond)
	var plays sync.WaitGroup
	running := make(chan struct{}, 4)
	for n := int(seed >> 2); ctx.Err() == nil && !t.Failed(); n += 2 {
		client, err := a.Dial(bounded(t), b.address())
		if err != nil {
			assert.True(t, mayFail && !errors.Is(err, context.DeadlineExceeded), "%v", err)
			continue
		}
		// The server has no faults, so it finishes a handshake that the client finished.
		server := accept(t, b, client)
		running <- struct{}{}
		plays.Go(func() {
			defer func() { <-running }()
			if outcomes := playBoth(t, [2]script{exampleScript(n), exampleScript(n + 1)}, client, server); !mayFail {
				requireNoFailure(t, outcomes)
			}
		})
	}
	plays.Wait()
	stop()

	// An event that was raised just now may still end a connection.
	eventually(t, "the endpoint works again", func() bool {
		client, err := a.Dial(bounded(t), b.address())
		if err != nil {
			return false
		}
		traffic := script{Senders: [][]message{{{Size: 10}, {Size: 300_000}}}}
		return len(playBoth(t, [2]script{traffic, traffic}, client, accept(t, b, client))[0].received[0]) == 2
	})
	require.Zero(t, a.Stats().BuffersInUse)
}

func TestRandomDelaysChangeNothing(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) { underRandomFaults(t, m, (*verbenatest.Faults).Jitter, false) })
}

func TestRandomFailuresAreReportedAndCorruptNothing(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) { underRandomFaults(t, m, (*verbenatest.Faults).Havoc, true) })
}

var drawing sync.Mutex // rapid's generators are not safe from several goroutines

func exampleScript(seed int) script {
	drawing.Lock()
	defer drawing.Unlock()
	return anyScript.Example(seed)
}
