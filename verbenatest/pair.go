package verbenatest

import (
	"context"
	"net"
	"os"
	"testing"

	"github.com/verbena-rdma/verbena/channel"
)

const loopback = "127.0.0.1:0"

// Transports lists the transports to test on: SHM and TCP, and RDMA too if the environment has
// VERBENA_TEST_RDMA=1. It does not look for a device, so that a test which was meant to run on one
// fails when it is missing.
func Transports() []channel.Transport {
	transports := []channel.Transport{channel.SHM, channel.TCP}
	if os.Getenv("VERBENA_TEST_RDMA") == "1" {
		transports = append(transports, channel.RDMA)
	}
	return transports
}

// Open opens an endpoint, or fails the test. The config may be nil. When the test ends, the
// endpoint is closed, and connections that are still open are cut off without lingering.
func Open(t testing.TB, config *channel.Config) *channel.Endpoint {
	t.Helper()
	ep, err := channel.Open(config)
	must(t, err)
	t.Cleanup(func() {
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = ep.Shutdown(ended) // it reports the connections that it cut off
	})
	return ep
}

// Pair returns the two ends of a connection between two endpoints that [Open] makes with config.
func Pair(t testing.TB, config *channel.Config) (client, server *channel.Conn) {
	t.Helper()
	return Connect(t, Open(t, config), Open(t, config))
}

// StreamPair is [Pair] for byte streams.
func StreamPair(t testing.TB, config *channel.Config) (client, server net.Conn) {
	t.Helper()
	from, to := Open(t, config), Open(t, config)
	ln, err := to.ListenStream(loopback)
	must(t, err)
	defer ln.Close()
	client, err = from.DialStream(t.Context(), ln.Addr().String())
	must(t, err)
	server, err = ln.Accept()
	must(t, err)
	return client, server
}

// Connect returns the two ends of a new connection between two endpoints, or fails the test. It is
// for ends that differ in their settings, and for many connections on one endpoint.
func Connect(t testing.TB, from, to *channel.Endpoint) (client, server *channel.Conn) {
	t.Helper()
	ln, err := to.Listen(loopback)
	must(t, err)
	defer ln.Close()
	client, err = from.Dial(t.Context(), ln.Addr().String())
	must(t, err)
	server, err = ln.Accept(t.Context())
	must(t, err)
	return client, server
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("verbenatest: %v", err)
	}
}
