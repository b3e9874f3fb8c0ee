//go:build linux

package faulttest

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/verbenatest"
)

var (
	realRDMA = os.Getenv("VERBENA_TEST_RDMA") == "1"
	longRun  = os.Getenv("VERBENA_TEST_LONG") == "1"

	// afterImport is what goleak found before any test ran.
	afterImport error
)

// hang is the time after which a call is taken never to return.
const hang = 45 * time.Second

func TestMain(m *testing.M) {
	afterImport = goleak.Find()
	if address := os.Getenv(echoVariable); address != "" {
		fmt.Fprintln(os.Stderr, runEchoServer(address))
		os.Exit(1)
	}
	if os.Getenv(mixVariable) != "" {
		fmt.Fprintln(os.Stderr, runMixServer())
		os.Exit(1)
	}
	if os.Getenv(peerVariable) != "" {
		if err := playPeer(os.Args[1], os.Args[2], os.Args[3]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	for _, name := range []string{"VERBENA_TRANSPORT", "VERBENA_DEVICE", "VERBENA_SPIN", "VERBENA_SHM_DIR", "VERBENA_SHM_USERS"} {
		_ = os.Unsetenv(name)
	}
	// These are defaults, since the command line is parsed later.
	if err := errors.Join(flag.Set("rapid.checks", strconv.Itoa(rounds(50, 2000))), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

// rounds gives a guest, whose processor is emulated, a part of the quick number.
func rounds(quick, long int) int {
	if longRun {
		return long
	} else if realRDMA {
		return quick / 5
	}
	return quick
}

// A tester is a *testing.T or a *rapid.T.
type tester interface {
	require.TestingT
	Helper()
	Cleanup(func())
	Context() context.Context
}

// A medium is a transport and the kind of device under it.
type medium struct {
	name      string
	transport channel.Transport
	real      bool
	native    bool // it has no device, and so no fault switches
}

var (
	simulatedCard = medium{name: "card", transport: channel.RDMA}
	realCard      = medium{name: "rdma", transport: channel.RDMA, real: true}
	softMedia     = []medium{{name: "soft shm", transport: channel.SHM}, {name: "soft tcp", transport: channel.TCP}, simulatedCard}
	nativeMedia   = []medium{{name: "shm", transport: channel.SHM, native: true}, {name: "tcp", transport: channel.TCP, native: true}}
	localMedia    = slices.Concat(nativeMedia, softMedia)
)

// anyMedia is for tests that use no fault switch. Where there is a real device, that alone is news.
func anyMedia() []medium {
	if realRDMA {
		return []medium{realCard}
	}
	return localMedia
}

// ofFamily leaves only the played NIC in a run for one family, where that alone is news.
func ofFamily(media []medium) []medium {
	return slices.DeleteFunc(slices.Clone(media), func(m medium) bool { return testenv.Family() != nil && m != simulatedCard })
}

// idleReceives is how many receives of 4 KiB each connection has on the played NIC.
func idleReceives() int {
	if testenv.OwnReceives() {
		return 4
	}
	return 0
}

func each(t *testing.T, media []medium, test func(t *testing.T, m medium)) {
	for _, m := range ofFamily(media) {
		t.Run(m.name, func(t *testing.T) {
			checkLeaks(t)
			test(t, m)
		})
	}
}

// eachAtOnce is for tests that mostly wait.
func eachAtOnce(t *testing.T, media []medium, test func(t *testing.T, m medium)) {
	checkLeaks(t)
	for _, m := range ofFamily(media) {
		defer inBackground(t, m.name, func(t *testing.T) { test(t, m) })()
	}
}

// inBackground starts a subtest. Unlike t.Parallel, it is not limited by the number of processors.
func inBackground(t *testing.T, name string, test func(t *testing.T)) (wait func()) {
	var running sync.WaitGroup
	running.Go(func() { t.Run(name, test) })
	return running.Wait
}

// checkLeaks adds descriptors to what verbenatest looks for.
func checkLeaks(t *testing.T) {
	time.Sleep(time.Nanosecond) // the first timer makes the runtime open its own poller
	before := descriptors(t)
	t.Cleanup(func() { assert.Subset(t, before, descriptors(t), "descriptors were left open") })
	verbenatest.CheckLeaks(t)
}

func descriptors(t *testing.T) []string {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	var open []string
	for _, entry := range entries {
		if target, err := os.Readlink("/proc/self/fd/" + entry.Name()); err == nil {
			open = append(open, entry.Name()+" "+target)
		}
	}
	return open
}

// A setup describes a node.
type setup struct {
	channel.Config
	model func(*soft.Model)
	start uint32
}

// A node is an endpoint with a device, and a switchboard, of its own.
type node struct {
	*channel.Endpoint
	faults   *soft.Faults
	listener *channel.Listener
}

var lastHost atomic.Int32

func (m medium) configure(s setup) (*channel.Config, *soft.Faults) {
	faults := new(soft.Faults)
	if m == simulatedCard {
		faults = testenv.NewNIC()
	}
	s.Disable = testenv.Disable(s.Disable)
	if s.model != nil {
		faults.Describe(s.model)
		faults.Describe(func(m *soft.Model) { // no edit gives a shared receive queue to a family that has none
			if m.Attr.MaxSRQSGE == 0 {
				m.Attr.MaxSRQDepth = 0
			}
		})
	}
	set := hooks.Of(&s.Config)
	s.Transport, *set = cmp.Or(s.Transport, m.transport), hooks.Set{Start: s.start}
	if m == simulatedCard {
		set.RDMA = soft.Driver{Options: soft.Options{Faults: faults}}
		set.Host = strconv.Itoa(int(lastHost.Add(1)))
	} else if !m.native {
		set.Faults = faults
	}
	return &s.Config, faults
}

func (m medium) open(t tester, s setup) *node {
	t.Helper()
	config, faults := m.configure(s)
	return open(t, config, faults)
}

func open(t tester, config *channel.Config, faults *soft.Faults) *node {
	t.Helper()
	ep, err := channel.Open(config)
	require.NoError(t, err)
	n := &node{Endpoint: ep, faults: faults}
	t.Cleanup(func() {
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = ep.Shutdown(ended) // it reports the connections that it cut off
		assertUnused(t, faults)
	})
	n.listener, err = ep.Listen("127.0.0.1:0")
	require.NoError(t, err)
	return n
}

func assertUnused(t tester, faults *soft.Faults) {
	t.Helper()
	counts := faults.Counts()
	assert.Zero(t, counts.Contexts, "open contexts")
	assert.Zero(t, counts.LockedBytes, "locked bytes")
	assert.Equal(t, counts.EventsFetched, counts.EventsAcked, "events that were acknowledged")
}

func (n *node) address() string { return n.listener.Addr().String() }

func connect(t tester, from, to *node) (client, server *channel.Conn) {
	t.Helper()
	client, err := from.Dial(bounded(t), to.address())
	require.NoError(t, err)
	return client, accept(t, to, client)
}

// accept passes over connections that were left by dials which failed at the last step.
func accept(t tester, to *node, client *channel.Conn) *channel.Conn {
	t.Helper()
	for {
		server, err := to.listener.Accept(bounded(t))
		require.NoError(t, err)
		if server.RemoteAddr().String() == client.LocalAddr().String() {
			return server
		}
		_ = server.Close()
	}
}

// bounded ends only on a hang.
func bounded(t tester) context.Context { return within(t, hang) }

func within(t tester, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func async(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

func await[T any](t tester, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(hang):
		require.FailNow(t, "hung")
	}
	return value
}

// ending waits for a connection to end, and says why it did.
func ending(t tester, c *channel.Conn) error {
	t.Helper()
	await(t, c.Done())
	return c.Err()
}

// eventually is for a state that no event announces.
func eventually(t tester, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(hang); !holds(); time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "still waiting until %s", what)
	}
}

func requireEvent(t tester, err error, want driver.EventType) {
	t.Helper()
	var event *device.EventError
	require.ErrorAs(t, err, &event)
	require.Equal(t, want, event.Type, "%v", err)
}
