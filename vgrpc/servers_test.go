//go:build linux

package vgrpc_test

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

func whoAnswers(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (string, error) {
	reply, err := testpb.NewTestServiceClient(conn).UnaryCall(ctx, &request{}, options...)
	return reply.GetHostname(), err
}

func requireShares(t *testing.T, conn grpc.ClientConnInterface, want map[string]int) {
	t.Helper()
	got := map[string]int{}
	for _, n := range want {
		for range n {
			name, err := whoAnswers(testContext(t), conn)
			require.NoError(t, err)
			got[name]++
		}
	}
	require.Equal(t, want, got)
}

// awaitServers waits until the client knows of just these servers, and reaches them so.
func awaitServers(t *testing.T, client *vgrpc.Client, want map[string]channel.Transport) {
	t.Helper()
	client.Connect()
	eventually(t, func() bool {
		got := map[string]channel.Transport{}
		for _, server := range client.Servers() {
			got[server.Address] = server.Transport
		}
		return assert.ObjectsAreEqual(want, got)
	})
}

// A switchboard is a dialer whose addresses are names for whatever a test puts behind them, so that a
// server can be restarted without another process taking its port.
type switchboard struct{ behind sync.Map }

func (s *switchboard) dial(ctx context.Context, address string) (net.Conn, error) {
	to, ok := s.behind.Load(address)
	if !ok {
		return nil, &net.OpError{Op: "dial", Err: assert.AnError}
	}
	return new(net.Dialer).DialContext(ctx, "tcp", to.(string))
}

func (s *switchboard) open(t *testing.T, config channel.Config) *channel.Endpoint {
	config.NetDial = func(ctx context.Context, _, address string) (net.Conn, error) { return s.dial(ctx, address) }
	return verbenatest.Open(t, &config)
}

func TestCallsGoInTurnToTheServersThatAreUp(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		var board switchboard
		home, on, ctx := verbenatest.Open(t, &config), config.Transport, testContext(t)
		start := func(name string) (stop func()) {
			server, address := serve(t, home, anyPort, nil, named(name).register)
			board.behind.Store(name, address)
			return func() { board.behind.Delete(name); server.Stop() }
		}
		stopA, stopB := start("a"), start("b")
		client := dial(t, board.open(t, config), "passthrough:/// a, b,c ,a", nil)
		awaitServers(t, client, map[string]channel.Transport{"a": on, "b": on, "c": ""})
		requireShares(t, client, map[string]int{"a": 3, "b": 3})
		assert.EqualValues(t, 6, client.Stats().Calls.Succeeded)

		stopA()
		awaitServers(t, client, map[string]channel.Transport{"a": "", "b": on, "c": ""})
		requireShares(t, client, map[string]int{"b": 4})

		stopB()
		eventually(t, func() bool { servers := client.Servers(); return servers[0].Err != nil && servers[1].Err != nil })
		_, err := whoAnswers(ctx, client)
		assert.Equal(t, codes.Unavailable, status.Code(err))
		assert.ErrorContains(t, err, assert.AnError.Error())
		brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		_, err = whoAnswers(brief, client, grpc.WaitForReady(true))
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.ErrorContains(t, err, assert.AnError.Error())

		waited := make(chan string, 1)
		go func() { name, _ := whoAnswers(ctx, client, grpc.WaitForReady(true)); waited <- name }()
		start("c")
		assert.Equal(t, "c", await(t, waited))
	})
}

func TestARollingUpgradeLosesNoCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		var board switchboard
		var served, made atomic.Int64
		counting := &service{unary: func(context.Context, *request) (*response, error) { served.Add(1); return &response{}, nil }}
		stops, states := map[string]func(){}, map[string]channel.Transport{}
		for _, name := range []string{"a", "b"} {
			server, address := servePlain(t, anyPort, counting.register)
			board.behind.Store(name, address)
			stops[name], states[name] = server.GracefulStop, vgrpc.Plain
		}
		client := dial(t, board.open(t, config), "passthrough:///a,b", &vgrpc.ClientConfig{
			Fallback: []grpc.DialOption{unencrypted, grpc.WithContextDialer(board.dial)},
		})
		awaitServers(t, client, states)

		var done atomic.Bool
		var callers sync.WaitGroup
		for range 2 {
			callers.Go(func() {
				for ctx := testContext(t); !done.Load(); made.Add(1) {
					assert.NoError(t, errorOf(whoAnswers(ctx, client)))
				}
			})
		}
		home := verbenatest.Open(t, &config)
		for _, name := range []string{"a", "b", "a", "b"} { // to Verbena, and then to its next version
			server, address := serve(t, home, anyPort, nil, counting.register)
			board.behind.Store(name, address)
			stops[name]()
			stops[name], states[name] = server.GracefulStop, config.Transport
			eventually(t, func() bool { return len(server.Stats().Calls) > 0 })
			awaitServers(t, client, states)
		}
		done.Store(true)
		callers.Wait()
		assert.Equal(t, made.Load(), served.Load())
	})
}

func TestAClientFallsBackOnlyIfItIsToldTo(t *testing.T) {
	verbenatest.CheckLeaks(t)
	_, address := servePlain(t, anyPort, named("old").register)
	_, err := whoAnswers(testContext(t), dial(t, verbenatest.Open(t, nil), address, nil))
	assert.Equal(t, codes.Unavailable, status.Code(err))
	assert.ErrorContains(t, err, channel.ErrNotVerbena.Error())
}

// A nameServer answers every question with the IPv4 addresses that it has.
type nameServer struct{ hosts atomic.Pointer[[]string] }

func (s *nameServer) resolver(t *testing.T) *net.Resolver {
	socket, err := net.ListenPacket("udp", anyPort)
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() { _ = socket.Close(); running.Wait() })
	running.Go(func() {
		for packet := make([]byte, 1500); ; {
			n, from, err := socket.ReadFrom(packet)
			var m dnsmessage.Message
			if err != nil || !assert.NoError(t, m.Unpack(packet[:n])) {
				return
			}
			m.Response, m.Authoritative, m.Additionals = true, true, nil
			for _, host := range *s.hosts.Load() {
				if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
					m.Answers = append(m.Answers, dnsmessage.Resource{
						Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: netip.MustParseAddr(host).As4()},
					})
				}
			}
			answer, err := m.Pack()
			assert.NoError(t, err)
			_, _ = socket.WriteTo(answer, from)
		}
	})
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", socket.LocalAddr().String())
	}}
}

func TestANameStandsForItsCurrentAddresses(t *testing.T) {
	verbenatest.CheckLeaks(t)
	var names nameServer
	var board switchboard
	home, ctx := verbenatest.Open(t, nil), testContext(t)
	at := func(n int) string { return "127.0.0." + strconv.Itoa(n) + ":7471" }
	servers := map[int]*vgrpc.Server{}
	for n := 1; n <= 3; n++ {
		var address string
		servers[n], address = serve(t, home, anyPort, nil, named(strconv.Itoa(n)).register)
		board.behind.Store(at(n), address)
	}
	names.hosts.Store(new([]string{}))
	resolver := names.resolver(t)
	_, err := whoAnswers(ctx, dial(t, home, "store.test.:7471", &vgrpc.ClientConfig{Resolver: resolver}))
	assert.Equal(t, codes.Unavailable, status.Code(err))
	assert.ErrorContains(t, err, "no such host")

	names.hosts.Store(&[]string{"127.0.0.1", "127.0.0.2"})
	client := dial(t, board.open(t, channel.Config{}), "dns:///store.test.:7471", &vgrpc.ClientConfig{Resolver: resolver})
	awaitServers(t, client, map[string]channel.Transport{at(1): channel.SHM, at(2): channel.SHM})
	requireShares(t, client, map[string]int{"1": 2, "2": 2})

	board.behind.Delete(at(1))
	servers[1].Stop()
	awaitServers(t, client, map[string]channel.Transport{at(1): "", at(2): channel.SHM})
	stream, err := testpb.NewTestServiceClient(client).FullDuplexCall(ctx)
	require.NoError(t, err)
	names.hosts.Store(&[]string{"127.0.0.3"})
	awaitServers(t, client, map[string]channel.Transport{at(3): channel.SHM})
	requireShares(t, client, map[string]int{"3": 2})

	require.NoError(t, stream.Send(&chunk{}))
	require.NoError(t, errorOf(stream.Recv()), "a call outlives its server's place in DNS")
	require.NoError(t, stream.CloseSend())
	require.Error(t, errorOf(stream.Recv()))
	eventually(t, func() bool { return servers[2].Stats().Conns == 0 })
	require.NoError(t, client.Close())
	assert.EqualValues(t, 6, client.Stats().Calls.Succeeded, "the counts outlive the servers")
}

func TestAPinnedCallReachesItsConnectionsGrant(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		reader := &service{unary: func(ctx context.Context, r *request) (*response, error) {
			conn := vgrpc.Conn(ctx)
			remote, err := conn.OpenGrant(ctx, r.GetPayload().GetBody())
			if err != nil {
				return nil, err
			}
			local, err := conn.Alloc(ctx, remote.Len())
			if err != nil {
				return nil, err
			}
			defer local.Release()
			var list channel.BlockList
			list.Add(0, 2, 3)
			list.Add(3, 0, 2)
			transfer, err := conn.ReadBlocks(ctx, local, remote, &list, nil)
			if err == nil {
				err = transfer.Finish(ctx)
			}
			return &response{Hostname: string(local.Bytes())}, err
		}}
		home, ctx := verbenatest.Open(t, &config), testContext(t)
		one, first := serve(t, home, anyPort, nil, reader.register)
		other, second := serve(t, home, anyPort, nil, reader.register)
		client := dial(t, verbenatest.Open(t, &config), first+","+second, nil)
		awaitServers(t, client, map[string]channel.Transport{first: config.Transport, second: config.Transport})

		_, err := client.Pin(ctx, grpc.Header(nil))
		assert.ErrorContains(t, err, "HeaderCallOption")
		pinned, err := client.Pin(ctx, grpc.WaitForReady(true))
		require.NoError(t, err)
		memory, err := pinned.Conn().Alloc(ctx, 5)
		require.NoError(t, err)
		defer memory.Release()
		copy(memory.Bytes(), "lohel")
		grant, err := pinned.Conn().Grant(ctx, memory, channel.AllowRead)
		require.NoError(t, err)
		read := func() (*response, error) {
			return testpb.NewTestServiceClient(pinned).UnaryCall(ctx, &request{Payload: &testpb.Payload{Body: grant.Token()}})
		}
		for range 4 {
			reply, err := read()
			require.NoError(t, err)
			assert.Equal(t, "hello", reply.GetHostname())
		}

		if pinned.Conn().RemoteAddr().String() == second {
			one = other
		}
		one.GracefulStop()
		assert.Equal(t, codes.Unavailable, status.Code(errorOf(read())))
		assert.Equal(t, codes.Unavailable, status.Code(errorOf(testpb.NewTestServiceClient(pinned).FullDuplexCall(ctx))))
	})
}
