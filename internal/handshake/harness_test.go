package handshake

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errInjected = errors.New("injected")

// A side is one end of a handshake: its settings, a fake backend, and the outcome.
type side struct {
	config     Config
	candidates []fabric.Candidate
	// faults names the calls that fail, as in "connect shm" or "probe rdma a0-b0". A probe
	// fails by never being answered.
	faults  map[string]bool
	refusal error // of reserve
	pathMTU int   // unless it is 0, a probe with a higher MTU loses its full packet

	attempts      []*fakeAttempt
	tried         []string
	invalidations int
	result        *Result
	err           error
}

// newSide returns a side with one RoCE device for each address, named after the host.
func newSide(host string, addresses ...string) *side {
	s := &side{config: Config{
		Timeout: 10 * time.Second, Host: Host{Boot: host}, Limits: Limits{Window: 4096, MaxMessage: 100},
	}}
	for i, address := range addresses {
		s.candidates = append(s.candidates, fabric.Candidate{
			Device: fmt.Sprint(host, i), Port: 1, LinkLayer: driver.LinkEthernet, GIDType: driver.GIDRoCEv2,
			GID: netip.MustParseAddr(address).As16(), Prefix: 24, MTU: 1024, Rank: 4,
		})
	}
	return s
}

func (s *side) Candidates(netip.Addr) ([]fabric.Candidate, error) {
	if s.candidates == nil {
		return nil, driver.ErrNoDevice
	}
	return s.candidates, nil
}

func (s *side) InvalidateCandidates() { s.invalidations++ }

func (s *side) Prepare(path Path) (Attempt, error) {
	name := string(path.Transport)
	if path.Transport == wire.RDMA {
		name += " " + path.Local.Device + "-" + path.Remote.Device
	}
	s.tried = append(s.tried, name)
	if s.faults["prepare "+name] {
		return nil, errInjected
	}
	a := &fakeAttempt{side: s, name: name, mtu: path.MTU()}
	s.attempts = append(s.attempts, a)
	return a, nil
}

func (s *side) Meeting() ([]byte, error) {
	if s.faults["meeting"] {
		return nil, errInjected
	}
	return []byte(s.config.Host.Boot), nil
}

func (s *side) PrepareNative(path Path, theirs *wire.Join) (NativeAttempt, error) {
	name := "native " + string(path.Transport)
	s.tried = append(s.tried, name)
	if s.faults["prepare "+name] {
		return nil, errInjected
	}
	a := &fakeAttempt{side: s, name: name, joined: theirs}
	s.attempts = append(s.attempts, a)
	return a, nil
}

type fakeAttempt struct {
	side     *side
	name     string
	theirs   *wire.Attach
	joined   *wire.Join
	mtu      int
	probed   bool
	discards int
}

func (a *fakeAttempt) Attach() *wire.Attach {
	return &wire.Attach{Nonce: fmt.Appendf(nil, "%16s", a.side.config.Host.Boot)}
}

func (a *fakeAttempt) Connect(theirs *wire.Attach) error {
	a.theirs = theirs
	if a.side.faults["connect "+a.name] {
		return errInjected
	}
	return nil
}

func (a *fakeAttempt) Probe(ctx context.Context, _ time.Duration) error {
	a.probed = true
	if a.side.faults["probe "+a.name] {
		<-ctx.Done()
		return ctx.Err()
	}
	if limit := a.side.pathMTU; limit > 0 && a.mtu > limit {
		<-ctx.Done()
		return fmt.Errorf("%w: %w", wire.ErrFullPacketsLost, context.Cause(ctx))
	}
	return nil
}

func (a *fakeAttempt) Join() *wire.Join { return &wire.Join{Segment: 7} }

func (a *fakeAttempt) Discard(error) { a.discards++ }

func (s *side) dial(ctx context.Context, socket net.Conn) {
	s.result, s.err = Client(ctx, socket, s.config, s)
}

func (s *side) server() *Server {
	return &Server{Config: s.config, Sockets: NewSocketLimiter(1), Running: NewRunLimiter(1)}
}

func (s *side) serve(ctx context.Context, server *Server, socket net.Conn) {
	incoming, err := server.Admit(ctx, socket)
	if err != nil {
		s.err = err
		return
	}
	defer incoming.Close()
	s.result, s.err = incoming.Run(s, func() error { return s.refusal })
}

// requireNoLeak checks that each attempt was discarded once, except the one in the result.
func (s *side) requireNoLeak(t *testing.T) {
	t.Helper()
	for _, a := range s.attempts {
		if s.result != nil && s.result.Attempt == a {
			require.Zero(t, a.discards, a.name)
		} else {
			require.Equal(t, 1, a.discards, a.name)
		}
	}
}

// start runs a function in a goroutine, and returns one that waits for it.
func start(run func()) (wait func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		run()
	}()
	return func() { <-done }
}

func pipe(t *testing.T) (near, far net.Conn) {
	near, far = net.Pipe()
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

// shake runs a handshake between two sides.
func shake(t *testing.T, client, server *side) {
	t.Helper()
	near, far := pipe(t)
	shakeOver(t, client, near, server, far)
}

func shakeOver(t *testing.T, client *side, near net.Conn, server *side, far net.Conn) {
	t.Helper()
	served := start(func() { server.serve(t.Context(), server.server(), far) })
	client.dial(t.Context(), near)
	served()
	client.requireNoLeak(t)
	server.requireNoLeak(t)
}

func requireTransport(t *testing.T, want wire.Transport, sides ...*side) {
	t.Helper()
	for _, s := range sides {
		require.NoError(t, s.err)
		require.Equal(t, want, s.result.Path.Transport)
	}
}

// A scriptedConn reads a fixed script and then the end of the stream, and keeps what is written.
type scriptedConn struct {
	net.Conn
	script  io.Reader
	written []byte
}

func (c *scriptedConn) Read(p []byte) (int, error)  { return c.script.Read(p) }
func (c *scriptedConn) Close() error                { return nil }
func (c *scriptedConn) SetDeadline(time.Time) error { return nil }
func (c *scriptedConn) LocalAddr() net.Addr         { return nil }
func (c *scriptedConn) RemoteAddr() net.Addr        { return nil }

func (c *scriptedConn) Write(p []byte) (int, error) {
	c.written = append(c.written, p...)
	return len(p), nil
}

// script encodes a greeting for one version, and steps that are given as JSON.
func script(magic string, version wire.Version, steps ...string) []byte {
	data := wire.Greeting{MinVersion: version, MaxVersion: version}.Append(nil, magic)
	for _, step := range steps {
		data = append(append(data, byte(len(step)), byte(len(step)>>8)), step...)
	}
	return data
}
