//go:build linux

//verbena:rdma
//verbena:rdma:kernel61 TestMessagesOfEverySize|TestAcceptedMessagesArrive|TestGrant|TestCloseLeavesNothing
//verbena:rdma:lesser TestMessagesOfEverySize|TestGrantAllows|TestCloseLeavesNothing
//verbena:rdma:unequal TestAcceptedMessagesArrive|TestCloseLeavesNothing
//verbena:rdma:asan TestMessagesOfEverySize|TestGrantAllows

package channel

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/internal/track"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		os.Exit(playRole(role))
	}
	for _, name := range []string{"VERBENA_TRANSPORT", "VERBENA_DEVICE", "VERBENA_DISABLE", "VERBENA_SPIN", "VERBENA_SHM_DIR", "VERBENA_SHM_USERS"} {
		_ = os.Unsetenv(name)
	}
	goleak.VerifyTestMain(m)
}

var (
	realRDMA = os.Getenv("VERBENA_TEST_RDMA") == "1"
	longRun  = os.Getenv("VERBENA_TEST_LONG") == "1"
	family   = testenv.Family()
)

// testTransports lists what a test runs on. Where there is a real device, that alone is news.
func testTransports() []Transport {
	if realRDMA {
		return []Transport{RDMA}
	} else if family != nil {
		return nil
	}
	return []Transport{SHM, TCP}
}

// eachSingleLink runs a test on each transport, and on queue pairs of the soft device.
func eachSingleLink(t *testing.T, test func(t *testing.T, config Config)) {
	eachNativeTransport(t, test)
	eachQueuePair(t, test)
}

// eachTransport also runs it on two played NICs.
func eachTransport(t *testing.T, test func(t *testing.T, config Config)) {
	eachSingleLink(t, test)
	if !realRDMA {
		runOn(t, "rails", onNICs(newNICs(2)), test)
	}
}

// eachWayToGrant is eachTransport, and also NICs with and without memory windows.
func eachWayToGrant(t *testing.T, test func(t *testing.T, config Config)) {
	eachTransport(t, test)
	if realRDMA {
		runOn(t, "no windows", Config{Transport: RDMA, Disable: "windows"}, test)
		return
	}
	runOn(t, "one NIC", onNICs(newNICs(1)), test)
	for name, nics := range map[string]int{"no windows": 1, "rails without windows": 2} {
		config := onNICs(newNICs(nics))
		config.Disable = "windows"
		runOn(t, name, config, test)
	}
}

// playedOnly leaves a test on played NICs to the run without a real device, where it is quick.
func playedOnly(t *testing.T) {
	if realRDMA {
		t.Skip("uses no real device")
	}
}

func newNICs(n int) soft.Host {
	nics := make([]*soft.Faults, n)
	for i := range nics {
		nics[i] = testenv.NewNIC()
	}
	return soft.NewHost(nics...)
}

func onNICs(nics soft.Host) Config {
	return Config{Transport: RDMA, testHooks: hooked(&hooks.Set{RDMA: nics})}
}

func eachNativeTransport(t *testing.T, test func(t *testing.T, config Config)) {
	for _, transport := range testTransports() {
		if transport != RDMA {
			runOn(t, string(transport), Config{Transport: transport}, test)
		}
	}
}

// eachQueuePair runs a test on the real device, or on a played family, or else on shm and tcp as they serve
// version 1.
func eachQueuePair(t *testing.T, test func(t *testing.T, config Config)) {
	if family != nil {
		runOn(t, family.Name, onNICs(newNICs(1)), test)
	}
	for _, transport := range testTransports() {
		if transport == RDMA {
			runOn(t, string(transport), Config{Transport: transport}, test)
		} else {
			runOn(t, "soft "+string(transport), Config{Transport: transport, testHooks: hooked(&hooks.Set{SoftDevice: true})}, test)
		}
	}
}

func onQueuePair(config Config) bool { return config.Transport == RDMA || hooks.Of(&config).SoftDevice }

// usesWindows is false in a run that takes memory windows from the endpoint's NICs.
func usesWindows(ep *Endpoint) bool {
	return !ep.settings.disabled.windows && testenv.NIC().Capabilities.Has(driver.CapWindows)
}

func runOn(t *testing.T, name string, config Config, test func(t *testing.T, config Config)) {
	t.Run(name, func(t *testing.T) {
		checkResources(t)
		test(t, config)
	})
}

// checkResources fails the test if it leaves a buffer, a future or a verbs object.
func checkResources(t *testing.T) {
	stop := track.Watch()
	t.Cleanup(func() {
		for _, item := range stop() {
			t.Errorf("leaked: %v", item)
		}
	})
}

// simulatedCard makes an endpoint take the soft device for an RDMA NIC on a host of its own.
func simulatedCard(host string, edit func(*soft.Model)) (Config, *soft.Faults) {
	faults := testenv.NewNIC()
	if edit != nil {
		faults.Describe(edit)
	}
	return Config{testHooks: hooked(&hooks.Set{Host: host, RDMA: soft.Driver{Options: soft.Options{Faults: faults}}})}, faults
}

// testContext ends only on a hang.
func testContext(t *testing.T) context.Context {
	limit := 4 * time.Minute
	if longRun {
		limit = 25 * time.Minute
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// lessen gives a config the NICs of a run that asks for lesser ones.
func lessen(config Config) *Config {
	config.Disable = testenv.Disable(config.Disable)
	if set := hooks.Of(&config); family != nil && set.RDMA == nil {
		set.RDMA = newNICs(1)
	}
	return &config
}

func open(t *testing.T, config Config) *Endpoint {
	t.Helper()
	ep, err := Open(lessen(config))
	require.NoError(t, err)
	t.Cleanup(func() { _ = ep.Close() })
	return ep
}

func listen(t *testing.T, ep *Endpoint) *Listener {
	t.Helper()
	ln, err := ep.Listen("127.0.0.1:0")
	require.NoError(t, err)
	return ln
}

func connect(t *testing.T, from *Endpoint, ln *Listener) (client, server *Conn) {
	t.Helper()
	client, err := from.Dial(testContext(t), ln.Addr().String())
	require.NoError(t, err)
	server, err = ln.Accept(testContext(t))
	require.NoError(t, err)
	return client, server
}

func hooked(set *hooks.Set) (slot testHooks) {
	*hooks.Of(&slot) = *set
	return slot
}

func pair(t *testing.T, config Config) (client, server *Conn) {
	t.Helper()
	return connect(t, open(t, config), listen(t, open(t, config)))
}

func alloc(t *testing.T, c *Conn, seed, n int) buffer.Buffer {
	t.Helper()
	b, err := c.Alloc(t.Context(), n)
	require.NoError(t, err)
	noise.Fill(b.Bytes(), seed)
	return b
}

func send(t *testing.T, c *Conn, seed, n int) {
	t.Helper()
	require.NoError(t, c.Send(testContext(t), alloc(t, c, seed, n)))
}

// sendAsync is for a Send that may wait for Recv.
func sendAsync(ctx context.Context, t *testing.T, c *Conn, seed, n int) <-chan error {
	b := alloc(t, c, seed, n)
	return async(func() error { return c.Send(ctx, b) })
}

func async(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

func expect(t *testing.T, c *Conn, seed, n int) {
	t.Helper()
	m, err := c.Recv(testContext(t))
	require.NoError(t, err)
	defer m.Release()
	requirePattern(t, m.Bytes(), seed, n)
}

func requirePattern(t *testing.T, data []byte, seed, n int) {
	t.Helper()
	require.Equal(t, n, len(data))
	require.True(t, noise.Matches(data, seed), "wrong bytes in message %d of %d bytes", seed, n)
}

// awaitReadable returns once a reader of c would have something to do, and takes nothing.
func awaitReadable(t *testing.T, c *Conn) {
	t.Helper()
	ctx, readable := testContext(t), make(chan struct{})
	c.OnReadable(nil, func() {
		c.OnReadable(nil, nil)
		close(readable)
	})
	select {
	case <-readable:
	case <-ctx.Done():
		t.Fatal("nothing arrived")
	}
}

// lazyBytes is how much of its budget for lazy messages an endpoint has given out.
func lazyBytes(ep *Endpoint) int {
	_, lazy := ep.budgets.InUse()
	return int(lazy)
}

// windowGrowth is how much an endpoint's credit windows have grown.
func windowGrowth(ep *Endpoint) int {
	growth, _ := ep.budgets.InUse()
	return int(growth)
}

func mapMemory(t *testing.T, n int) []byte {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	return memory
}

// A stamped message names its sender and its place, and ends in a checksum.
const stampSize = 12

func stamp(data []byte, sender, number int) {
	noise.Fill(data, sender+number)
	binary.LittleEndian.PutUint32(data, uint32(sender))
	binary.LittleEndian.PutUint32(data[4:], uint32(number))
	binary.LittleEndian.PutUint32(data[len(data)-4:], crc32.ChecksumIEEE(data[:len(data)-4]))
}

func readStamp(data []byte) (sender, number int, err error) {
	if n := len(data); n < stampSize || binary.LittleEndian.Uint32(data[n-4:]) != crc32.ChecksumIEEE(data[:n-4]) {
		return 0, 0, fmt.Errorf("a message of %d bytes is damaged", n)
	}
	return int(binary.LittleEndian.Uint32(data)), int(binary.LittleEndian.Uint32(data[4:])), nil
}
