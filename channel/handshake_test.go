//go:build linux

package channel

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func onHost(name string) *hooks.Set { return &hooks.Set{Host: name} }

func withoutLibrary(host string) *hooks.Set {
	return &hooks.Set{Host: host, RDMA: ibverbs.Driver{Library: "libabsent.so.1"}}
}

// hostWithCard gives the config of a host with a NIC: the real one, if the tests have one.
func hostWithCard(name string) Config {
	if realRDMA {
		return Config{testHooks: hooked(onHost(name))}
	}
	config, _ := simulatedCard(name, nil)
	return config
}

func TestOneListenerServesEveryTransportAndSaysWhy(t *testing.T) {
	checkResources(t)
	var log bytes.Buffer
	ln := listen(t, open(t, hostWithCard("server")))
	remote := Config{testHooks: hooked(withoutLibrary("plain")), Logger: slog.New(slog.NewTextHandler(&log, nil))}
	var clients, servers []*Conn
	for _, config := range []Config{hostWithCard("server"), hostWithCard("other"), remote} {
		client, server := connect(t, open(t, config), ln)
		clients, servers = append(clients, client), append(servers, server)
	}
	for i, want := range []Transport{SHM, RDMA, TCP} {
		require.Equal(t, want, clients[i].Transport())
		require.Equal(t, want, servers[i].Transport())
		require.Len(t, clients[i].Choice().PassedOver, i)
		send(t, clients[i], i, 5000)
		expect(t, servers[i], i, 5000)
	}
	require.NotEmpty(t, clients[1].Choice().Device)
	require.ErrorIs(t, clients[2].Choice().PassedOver[0].Err, handshake.ErrOtherHost)
	reason := clients[2].Choice().PassedOver[1].Err
	require.True(t, errors.Is(reason, driver.ErrNoLibrary) || errors.Is(reason, errors.ErrUnsupported), "%v", reason)
	require.Contains(t, servers[2].Choice().String(), "not rdma: at the peer: "+wire.Reason(reason.Error()))
	require.Contains(t, log.String(), "not shm: the peer is on another host")
}

func TestAnEndpointThatSpeaksOnlyVersion1ConnectsBothWays(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		var sent tap
		current := open(t, config)
		config.NetDial, config.testHooks = sent.dial, hooked(&hooks.Set{MaxVersion: wire.Version1})
		old := open(t, config)
		for from, to := range map[*Endpoint]*Endpoint{old: current, current: old} {
			client, server := connect(t, from, listen(t, to))
			send(t, client, 1, 5000)
			expect(t, server, 1, 5000)
		}
		require.True(t, sent.saw(greetingOf(wire.ClientMagic, 1, 1)))
		require.False(t, sent.saw([]byte(`"proposal"`)))
	})
}

func TestADialRightAfterTheGIDMovesWorks(t *testing.T) {
	checkResources(t)
	config, faults := simulatedCard("client", nil)
	config.Transport = RDMA
	other, _ := simulatedCard("server", nil)
	ep, ln := open(t, config), listen(t, open(t, other))
	for index := range 10 {
		faults.MoveGID(index)
		client, server := connect(t, ep, ln)
		send(t, client, index, 100)
		expect(t, server, index, 100)
		require.NoError(t, client.Close())
	}
}

func TestUnansweredProbeFallsBackUnlessRDMAWasNamed(t *testing.T) {
	checkResources(t)
	config, faults := simulatedCard("client", nil)
	config.HandshakeTimeout = 3 * time.Second
	faults.StallLink()
	other, _ := simulatedCard("server", nil)
	other.HandshakeTimeout = config.HandshakeTimeout
	ep, ln := open(t, config), listen(t, open(t, other))
	named := async(func() error {
		_, err := Dialer{Endpoint: ep, Transport: RDMA}.Dial(testContext(t), ln.Addr().String())
		return err
	})
	client, server := connect(t, ep, ln)
	require.Equal(t, TCP, client.Transport())
	require.Contains(t, client.Choice().String(), "a probe message got no answer")
	send(t, client, 1, 1)
	expect(t, server, 1, 1)
	require.ErrorContains(t, <-named, "a probe message got no answer")
}

func TestNamedTransportIsNeverReplaced(t *testing.T) {
	ln := listen(t, open(t, Config{testHooks: hooked(onHost("server")), Transport: TCP}))
	_, err := open(t, Config{Transport: SHM}).Dial(testContext(t), ln.Addr().String())
	require.ErrorContains(t, err, "not shm: at the peer: the transport is set to tcp")

	config, _ := simulatedCard("client", nil)
	_, err = Dialer{Endpoint: open(t, config), Transport: RDMA, Devices: "mlx5_9"}.Dial(testContext(t), ln.Addr().String())
	require.ErrorIs(t, err, driver.ErrNoDevice)
	require.ErrorContains(t, err, "mlx5_9")

	_, err = Open(&Config{Transport: RDMA, testHooks: hooked(withoutLibrary(""))})
	require.True(t, errors.Is(err, driver.ErrNoLibrary) || errors.Is(err, errors.ErrUnsupported), "%v", err)
}

// These note the paths that queue pairs are given.
type (
	spiedDevice struct {
		driver.Device
		paths chan driver.Address
	}
	spiedPD struct {
		driver.PD
		paths chan driver.Address
	}
	spiedQP struct {
		driver.QP
		paths chan driver.Address
	}
	spiedDriver struct {
		soft.Driver
		paths chan driver.Address
	}
)

func (d spiedDriver) Open(name string) (driver.Device, error) {
	device, err := d.Driver.Open(name)
	return spiedDevice{device, d.paths}, err
}

func (d spiedDevice) AllocPD() (driver.PD, error) {
	pd, err := d.Device.AllocPD()
	return spiedPD{pd, d.paths}, err
}

func (d spiedPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	qp, err := d.PD.CreateQP(config)
	return spiedQP{qp, d.paths}, err
}

func (q spiedQP) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	if mask&driver.AttrPath != 0 {
		q.paths <- attr.Path
	}
	return q.QP.Modify(attr, mask)
}

func TestTrafficClassAndServiceLevelReachTheDevice(t *testing.T) {
	paths := make(chan driver.Address, 2*3) // up to two of each end are for its trial of the NIC
	pair(t, Config{Transport: RDMA, TrafficClass: 104, ServiceLevel: 3, testHooks: hooked(&hooks.Set{RDMA: spiedDriver{paths: paths}})})
	require.GreaterOrEqual(t, len(paths), 2)
	for len(paths) > 0 {
		path := <-paths
		require.Equal(t, [2]uint8{104, 3}, [2]uint8{path.TrafficClass, path.ServiceLevel})
	}
}

// fakeServer answers one client with script.
func fakeServer(t *testing.T, script func(net.Conn)) string {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	done := async(func() error {
		for { // a client dials again if it is hung up on
			conn, err := socket.Accept()
			if err != nil {
				return err
			}
			script(conn)
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	})
	t.Cleanup(func() { _, _ = socket.Close(), <-done })
	return socket.Addr().String()
}

func says(data ...[]byte) func(net.Conn) {
	return func(conn net.Conn) { _, _ = conn.Write(bytes.Join(data, nil)) }
}

// relay hides the sockets from io.Copy, whose splice would leave a pipe for the collector to close.
func relay(to, from net.Conn) { _, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from}) }

func echoes(conn net.Conn) { relay(conn, conn) }

func greetingOf(magic string, low, high wire.Version) []byte {
	return wire.Greeting{MinVersion: low, MaxVersion: high}.Append(nil, magic)
}

func stepOf(t *testing.T, step wire.Step) []byte {
	data, err := step.Marshal()
	require.NoError(t, err)
	return data
}

func TestDialNamesWhatIsWrongWithAServer(t *testing.T) {
	greeting := greetingOf(wire.ServerMagic, 1, 1)
	hello := stepOf(t, wire.Step{Hello: &wire.Hello{Window: defaultWindow}})
	for name, test := range map[string]struct {
		script func(net.Conn)
		is     error
		text   string
	}{
		"another protocol":    {says([]byte("SSH-2.0\r\n")), ErrNotVerbena, "SSH-2.0"},
		"an echo":             {echoes, ErrNotVerbena, "VERBENA"},
		"hangs up":            {func(c net.Conn) { _ = c.(*net.TCPConn).CloseWrite() }, ErrNotVerbena, "hung up"},
		"silent":              {says(), os.ErrDeadlineExceeded, "stalled"},
		"stalls after hello":  {says(greeting, hello), os.ErrDeadlineExceeded, "stalled"},
		"a later version":     {says(greetingOf(wire.ServerMagic, 7, 9)), ErrMismatch, "the server 7 to 9"},
		"garbage for a hello": {says(greeting, []byte{2, 0, '{', '{'}), ErrProtocol, "malformed"},
		"no hello":            {says(greeting, stepOf(t, wire.Step{})), ErrProtocol, "lacks a hello"},
		"no queue pair":       {says(greeting, hello, stepOf(t, wire.Step{})), ErrProtocol, "lacks a queue pair"},
	} {
		t.Run(name, func(t *testing.T) {
			checkResources(t)
			config := Config{Transport: TCP}
			if errors.Is(test.is, os.ErrDeadlineExceeded) {
				config.HandshakeTimeout = 300 * time.Millisecond
			}
			address := fakeServer(t, test.script)
			_, err := open(t, config).Dial(testContext(t), address)
			require.ErrorContains(t, err, test.text)
			require.ErrorIs(t, err, test.is)
		})
	}
}

func TestEndsWithNoTransportInCommonCanBeMatched(t *testing.T) {
	_, err := open(t, Config{Transport: TCP}).Dial(testContext(t), listen(t, open(t, Config{Transport: SHM})).Addr().String())
	require.ErrorIs(t, err, ErrNoTransport)
}

func TestDialEndsWithItsContextOrItsEndpoint(t *testing.T) {
	ep := open(t, Config{})
	ctx, cancel := context.WithCancel(t.Context())
	_, err := ep.Dial(ctx, fakeServer(t, func(net.Conn) { cancel() }))
	require.ErrorIs(t, err, context.Canceled)
	_, err = ep.Dial(t.Context(), fakeServer(t, func(net.Conn) { _ = ep.Close() }))
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = ep.Listen("127.0.0.1:0")
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestDialToAnAddressThatNeverAnswersTimesOut(t *testing.T) {
	// The kernel drops the SYNs that a full backlog has no room for.
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer syscall.Close(fd)
	require.NoError(t, errors.Join(syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}), syscall.Listen(fd, 0)))
	bound, err := syscall.Getsockname(fd)
	require.NoError(t, err)
	address := (&net.TCPAddr{IP: net.IP{127, 0, 0, 1}, Port: bound.(*syscall.SockaddrInet4).Port}).String()
	filler, err := net.Dial("tcp", address)
	require.NoError(t, err)
	defer filler.Close()

	_, err = open(t, Config{HandshakeTimeout: 50 * time.Millisecond}).Dial(testContext(t), address)
	timeout, ok := errors.AsType[net.Error](err)
	require.True(t, ok && timeout.Timeout(), "%v", err)
	require.ErrorContains(t, err, address)
}

func TestWrongKindOfListenerIsRefusedByName(t *testing.T) {
	ep := open(t, Config{})
	_, err := ep.Dial(testContext(t), listenStream(t, ep).Addr().String())
	require.ErrorContains(t, err, "a message client (Dial) reached a stream listener")
	_, err = ep.DialStream(testContext(t), listen(t, ep).Addr().String())
	require.ErrorContains(t, err, "a stream client (DialContext) reached a message listener")
}

// A heldListener accepts nothing until start is closed.
type heldListener struct {
	net.Listener
	start chan struct{}
}

func (l heldListener) Accept() (net.Conn, error) {
	<-l.start
	return l.Listener.Accept()
}

func TestBadClientsCannotKeepARealOneOut(t *testing.T) {
	checkResources(t)
	ep := open(t, Config{MaxHandshakes: 2, HandshakeTimeout: time.Hour, Transport: SHM})
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	start := make(chan struct{})
	ln, err := ep.ListenOn(heldListener{socket, start})
	require.NoError(t, err)
	ln.server.Sockets = handshake.NewLimiter(8, time.Second) // fewer sockets, with less patience, than any setting gives
	close(start)
	greeting := greetingOf(wire.ClientMagic, 1, 1)
	hello := stepOf(t, wire.Step{Hello: &wire.Hello{Window: defaultWindow, Host: ep.host.Boot, Network: ep.host.Network, User: ep.host.User}})
	scripts := []func(net.Conn){says(), says([]byte("GET /")), says(greeting[:9]), says(greeting), says(greeting, hello), says(greeting, noise.Bytes(0, 500))}
	for i := range 2 * len(scripts) {
		conn, err := net.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		defer conn.Close()
		scripts[i%len(scripts)](conn)
	}
	client, server := connect(t, open(t, Config{Transport: SHM}), ln)
	send(t, client, 1, 1)
	expect(t, server, 1, 1)
	require.NotZero(t, ep.Stats().HandshakesFailed)
}

func TestClientsThatStallAfterTheirHelloGiveWayWithoutBeingCutOff(t *testing.T) {
	ep := open(t, Config{MaxHandshakes: 20, HandshakeTimeout: time.Hour, Transport: TCP})
	ln := listen(t, ep)
	for range 40 {
		conn, err := net.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		defer conn.Close()
		says(greetingOf(wire.ClientMagic, 1, 1), stepOf(t, wire.Step{Hello: &wire.Hello{Window: defaultWindow}}))(conn)
	}
	connect(t, open(t, Config{}), ln)
	require.Zero(t, ep.Stats().HandshakesFailed)
}

// twoCards presents the soft device under two names.
type twoCards struct{ soft.Driver }

type renamedDevice struct {
	driver.Device
	name string
}

func (twoCards) List() ([]string, error) { return []string{"card0", "card1"}, nil }

func (d twoCards) Open(name string) (driver.Device, error) {
	device, err := d.Driver.Open(soft.Name)
	return renamedDevice{device, name}, err
}

func (d renamedDevice) Attr() driver.DeviceAttr {
	attr := d.Device.Attr()
	attr.Name = d.name
	return attr
}

func TestEachDialCanNameItsDevice(t *testing.T) {
	checkResources(t)
	config := Config{Transport: RDMA, testHooks: hooked(&hooks.Set{RDMA: twoCards{}})}
	ep, ln := open(t, config), listen(t, open(t, config))
	for _, name := range []string{"card1", "card0"} {
		c, err := Dialer{Endpoint: ep, Devices: name}.Dial(testContext(t), ln.Addr().String())
		require.NoError(t, err)
		require.Equal(t, name, c.Choice().Device)
	}
}

func TestIdleMemoryOfOneReactorMakesRoomForAnother(t *testing.T) {
	checkResources(t)
	config, _ := simulatedCard("a", nil)
	config.Transport, config.Reactors, config.MaxPinned = RDMA, 2, 4<<20
	other, _ := simulatedCard("b", nil)
	ep, ln := open(t, config), listen(t, open(t, other))
	ep.turn.Store(1) // next is the shard that Open has equipped
	first, _ := connectRogue(t, ep, ln)
	var all []buffer.Buffer
	for ep.Stats().PoolMisses == 0 {
		all = append(all, alloc(t, first.Conn, 0, 64<<10))
	}
	for _, b := range all {
		b.Release()
	}
	second, _ := connectRogue(t, ep, ln)
	require.NotSame(t, first.parts.Queue, second.parts.Queue)
}

func TestHeldBuffersLeavePinnedMemoryForNewConnections(t *testing.T) {
	for name, config := range map[string]Config{
		"with receives of their own": {Reactors: 1, Disable: "srq"},
		"on another reactor":         {Reactors: 2},
	} {
		runOn(t, name, config, func(t *testing.T, config Config) {
			config.Transport, config.MaxPinned, config.testHooks = RDMA, 6<<20, onNICs(newNICs(1)).testHooks
			ep, ln := open(t, config), listen(t, open(t, onNICs(newNICs(1))))
			ep.turn.Store(1) // next is the shard that Open has equipped
			first, peer := connect(t, ep, ln)
			for _, size := range []int{64 << 10, 4 << 10, 300} {
				for misses := ep.Stats().PoolMisses; ep.Stats().PoolMisses == misses; {
					defer alloc(t, first, 0, size).Release()
				}
			}
			for range 8 { // plain memory, which is registered for a large message if there is room
				b := alloc(t, first, 1, 128<<10)
				defer b.Release()
				sent := async(func() error { return first.Send(testContext(t), b.Retain()) })
				expect(t, peer, 1, 128<<10)
				require.NoError(t, <-sent)
			}
			for range 8 {
				client, server := connect(t, ep, ln)
				exchangeEverySize(t, client, server)
			}
		})
	}
}

func TestConnectionsBeyondTheLimitAreRefused(t *testing.T) {
	ep, ln := open(t, Config{}), listen(t, open(t, Config{MaxConns: 1}))
	_, server := connect(t, ep, ln)
	_, err := ep.Dial(testContext(t), ln.Addr().String())
	require.ErrorContains(t, err, "limit of 1 connections")
	require.ErrorIs(t, err, ErrTooManyConns)
	_, err = ln.ep.Dial(testContext(t), ln.Addr().String())
	require.ErrorIs(t, err, ErrTooManyConns)
	require.NoError(t, server.Close())
	connect(t, ep, ln)
}

func TestClientThatWasNeverAcceptedGetsAnError(t *testing.T) {
	ln := listen(t, open(t, Config{}))
	client, err := open(t, Config{}).Dial(testContext(t), ln.Addr().String())
	require.NoError(t, err)
	require.NoError(t, ln.Close())
	_, err = client.Recv(testContext(t))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestShutdownWaitsForConnectionsOrCutsThemOff(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		ep := open(t, config)
		ln := listen(t, ep)
		client, server := connect(t, open(t, config), ln)
		done := async(func() error { return ep.Shutdown(testContext(t)) })
		_, err := ln.Accept(testContext(t))
		require.ErrorIs(t, err, net.ErrClosed)
		send(t, server, 1, 5000)
		expect(t, client, 1, 5000)
		send(t, client, 2, 5000)
		require.NoError(t, client.Close())
		expect(t, server, 2, 5000)
		require.Empty(t, done)
		require.NoError(t, server.Close())
		require.NoError(t, <-done)

		client, server = pair(t, config)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.Equal(t, context.Canceled, server.ep.Shutdown(ctx))
		_, err = client.Recv(testContext(t))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	})
}
