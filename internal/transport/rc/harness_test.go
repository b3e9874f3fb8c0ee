//go:build linux

//verbena:rdma TestConformanceOnARealNIC

package rc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var pattern = transporttest.Pattern

// fastGbps is a speed that gets deep queues.
const fastGbps = 400

// A setup describes a node. The zero value is a slow NIC, played by the soft device.
type setup struct {
	kind      wire.Transport
	realNIC   bool
	noSRQ     bool // is disabled
	gbps      float64
	model     func(*soft.Model)
	maxPinned int
	// lockLimited has the transport believe in a memlock limit. Only a real NIC gets the process's own.
	lockLimited bool
	stream      bool
	bare        bool
	uncredited  bool // the peer has no frame credit
	logs        slog.Handler
}

// A node is a transport with one shard. When the test is over, it must have nothing left.
type node struct {
	setup
	t         *testing.T
	faults    *soft.Faults
	nic       *playedNIC
	transport *Transport
	shard     *Shard
	lostCount int // blocks that the test expects never to come back

	mu       sync.Mutex
	reported error
}

func newNode(t *testing.T, s setup) *node {
	s.kind = cmp.Or(s.kind, wire.RDMA)
	n := &node{setup: s, t: t, faults: new(soft.Faults)}
	if s.model != nil {
		n.faults.Describe(s.model)
	}
	config := Config{
		Shards: 1, MaxPinned: s.maxPinned, PeerTimeout: time.Hour, Report: n.report, NoSRQ: s.noSRQ,
		Logger: slog.New(cmp.Or(s.logs, slog.DiscardHandler)),
	}
	config.Hooks.Faults, config.Hooks.Start = n.faults, math.MaxUint32-20 // tickets and frame numbers wrap
	if !s.realNIC {
		n.nic = newPlayedNIC(n.faults, s.gbps)
		config.Hooks.RDMA = n.nic
	}
	n.transport = New(config)
	if tr := n.transport; !s.realNIC {
		tr.lockLimited, tr.pinnedLimit = s.lockLimited, cmp.Or(s.maxPinned, defaultPinned)
		tr.pinned = mem.NewBudget(tr.pinnedLimit)
	}
	r, err := reactor.New()
	require.NoError(t, err)
	n.shard = n.transport.NewShard(r)
	t.Cleanup(func() {
		n.transport.Wait()
		_, usage := n.transport.Stats()
		require.NoError(t, errors.Join(n.shard.Close(), r.Close(), n.takeReported()))
		require.Equal(t, n.lostCount, usage.Blocks, "blocks in use")
		counts := n.faults.Counts()
		require.Zero(t, counts.Contexts, "open devices")
		require.Zero(t, counts.PostsRejected, "posts that the device refused")
	})
	return n
}

func (n *node) report(err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.reported = errors.Join(n.reported, err)
}

func (n *node) takeReported() (err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	err, n.reported = n.reported, nil
	return err
}

// slots counts the receive slots that have memory.
func (n *node) slots() (count int) {
	n.shard.eachContext(func(c *deviceContext) { c.receives.whileSteady(func(slots int) { count += slots }) })
	return count
}

// refusePinning leaves the node only the registered memory that is in use.
func (n *node) refusePinning() {
	n.transport.FreeIdle()
	n.faults.LimitMemlock(0)
}

func (n *node) candidates() []fabric.Candidate {
	candidates, err := n.shard.Candidates(nil, netip.Addr{})
	require.NoError(n.t, err)
	return candidates
}

func (n *node) startLink(local, remote fabric.Candidate) (*Link, *transporttest.End) {
	link, err := n.shard.NewLink(Path{Transport: n.kind, Local: local, Remote: remote, Stream: n.stream, BareFrames: n.bare, FrameCredit: !n.uncredited})
	require.NoError(n.t, err)
	end := transporttest.NewEnd(n.t, link.Parts())
	require.NoError(n.t, link.Start(end.Handler()))
	return link, end
}

// connect takes a link of each node through the steps of a handshake.
func connect(from, to *node) (a, b *transporttest.End) {
	t := from.t
	var here, there fabric.Candidate
	if from.kind == wire.RDMA {
		ours, theirs := from.candidates(), to.candidates()
		pairs := fabric.Pairs(ours, theirs)
		require.NotEmpty(t, pairs)
		here, there = ours[pairs[0].Client], theirs[pairs[0].Server]
	}
	client, a := from.startLink(here, there)
	server, b := to.startLink(there, here)
	require.NoError(t, client.Connect(server.Attach()))
	require.NoError(t, server.Connect(client.Attach()))
	if from.kind != wire.TCP {
		ctx, cancel := context.WithTimeout(t.Context(), transporttest.Patience)
		defer cancel()
		probed := make(chan error, 1)
		go func() { probed <- server.Probe(ctx) }()
		require.NoError(t, errors.Join(client.Probe(ctx), <-probed))
	}
	dialled, accepted := transporttest.SocketPair(t)
	require.NoError(t, errors.Join(client.TakeSocket(dialled), server.TakeSocket(accepted)))
	return a, b
}

// newPair connects a node to a plain one of the same kind. End a is the returned node's.
func newPair(t *testing.T, s setup) (n *node, a, b *transporttest.End) {
	n = newNode(t, s)
	a, b = connect(n, newNode(t, setup{kind: s.kind}))
	return n, a, b
}

func await[T any](t *testing.T, what string, events <-chan T) T {
	t.Helper()
	select {
	case event := <-events:
		return event
	case <-time.After(transporttest.Patience):
		t.Fatalf("gave up waiting for %s", what)
		panic("unreachable")
	}
}
