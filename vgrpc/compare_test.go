//go:build linux

package vgrpc_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

// A trial is one row of the table, on one pair of client and server. The row sets the service and the configs,
// calls start, and notes what it sees.
type trial struct {
	*testing.T
	ctx     context.Context
	service service
	server  vgrpc.ServerConfig
	client  vgrpc.ClientConfig
	stack   stack

	testpb.TestServiceClient
	conn               clientConn
	stop, gracefulStop func()

	mu    sync.Mutex
	notes []string
}

type clientConn interface {
	grpc.ClientConnInterface
	Close() error
}

// A stack says which end is ours.
type stack struct {
	ourClient, ourServer bool
	config               channel.Config
}

var unencrypted = grpc.WithTransportCredentials(insecure.NewCredentials())

func (t *trial) start() {
	var address string
	if t.stack.ourServer {
		var server *vgrpc.Server
		server, address = serve(t, verbenatest.Open(t, &t.stack.config), anyPort, &t.server, t.service.register)
		t.stop, t.gracefulStop = server.Stop, server.GracefulStop
	} else {
		var server *grpc.Server
		server, address = servePlain(t, anyPort, t.service.register, t.serverOptions()...)
		t.stop, t.gracefulStop = server.Stop, server.GracefulStop
	}
	if t.stack.ourClient {
		t.client.Fallback, t.client.Authority = []grpc.DialOption{unencrypted}, "store"
		t.conn = dial(t, verbenatest.Open(t, &t.stack.config), address, &t.client)
	} else {
		t.conn = dialPlain(t, address, t.dialOptions()...)
	}
	t.TestServiceClient = testpb.NewTestServiceClient(t.conn)
}

func (t *trial) serverOptions() []grpc.ServerOption {
	options := []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(t.server.UnaryInterceptors...), grpc.ChainStreamInterceptor(t.server.StreamInterceptors...),
	}
	for _, handler := range t.server.StatsHandlers {
		options = append(options, grpc.StatsHandler(handler))
	}
	if limit := t.server.MaxRecvMsgSize; limit > 0 {
		options = append(options, grpc.MaxRecvMsgSize(limit), grpc.MaxSendMsgSize(t.server.MaxSendMsgSize))
	}
	return options
}

func (t *trial) dialOptions() []grpc.DialOption {
	options := []grpc.DialOption{
		unencrypted, grpc.WithAuthority("store"), grpc.WithUserAgent(t.client.UserAgent), grpc.WithDefaultCallOptions(t.client.CallOptions...),
		grpc.WithChainUnaryInterceptor(t.client.UnaryInterceptors...), grpc.WithChainStreamInterceptor(t.client.StreamInterceptors...),
	}
	for _, handler := range t.client.StatsHandlers {
		options = append(options, grpc.WithStatsHandler(handler))
	}
	for _, given := range t.client.Credentials {
		options = append(options, grpc.WithPerRPCCredentials(given))
	}
	return options
}

func servePlain(t testing.TB, address string, register func(grpc.ServiceRegistrar), options ...grpc.ServerOption) (*grpc.Server, string) {
	ln, err := net.Listen("tcp", address)
	require.NoError(t, err)
	server := grpc.NewServer(options...)
	register(server)
	go server.Serve(ln) //nolint:errcheck // it ends with Stop
	t.Cleanup(server.Stop)
	return server, ln.Addr().String()
}

func dialPlain(t testing.TB, address string, options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+address, options...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// note keeps a line. An error is given as its status, and metadata less what HTTP/2 adds to a reply.
func (t *trial) note(values ...any) {
	words := make([]string, len(values))
	for i, value := range values {
		switch v := value.(type) {
		case error:
			if st, ok := status.FromError(v); ok {
				value = fmt.Sprintf("%v %q %v", st.Code(), st.Message(), st.Details())
			}
		case metadata.MD:
			v = v.Copy()
			v.Delete("content-type")
			v.Delete("grpc-status-details-bin")
			value = fmt.Sprintf("%q", map[string][]string(v))
		}
		words[i] = fmt.Sprint(value)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.notes = append(t.notes, strings.Join(words, " "))
}

func errorOf[T any](_ T, err error) error { return err }

// A recorder is a stats handler that keeps each call's events, and reports them at its end.
type recorder struct {
	calls chan []string
	conns chan string
}

type eventsKey struct{}

type events struct {
	sync.Mutex
	seen []string
}

func newRecorder() recorder { return recorder{make(chan []string, 16), make(chan string, 16)} }

func (recorder) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (r recorder) HandleConn(_ context.Context, event stats.ConnStats) {
	r.conns <- fmt.Sprintf("%T %v", event, event.IsClient())
}

func (recorder) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	return context.WithValue(ctx, eventsKey{}, &events{seen: []string{fmt.Sprint(info.FullMethodName, " ", info.FailFast)}})
}

func (r recorder) HandleRPC(ctx context.Context, event stats.RPCStats) {
	var detail any
	switch e := event.(type) {
	case *stats.DelayedPickComplete:
		return
	case *stats.Begin:
		detail = []bool{e.FailFast, e.IsClientStream, e.IsServerStream, e.BeginTime.IsZero()}
	case *stats.InHeader:
		detail = []any{e.FullMethod, e.Header["k"], e.RemoteAddr != nil}
	case *stats.OutHeader:
		detail = []any{e.FullMethod, e.Header["k"], e.RemoteAddr != nil}
	case *stats.InPayload:
		detail = fmt.Sprintf("%T %d", e.Payload, e.Length)
	case *stats.OutPayload:
		detail = fmt.Sprintf("%T %d", e.Payload, e.Length)
	case *stats.InTrailer:
		detail = e.Trailer["k"]
	case *stats.OutTrailer:
		detail = e.Trailer["k"]
	case *stats.End:
		detail = []any{e.Error, e.EndTime.Before(e.BeginTime)}
	}
	call := ctx.Value(eventsKey{}).(*events)
	call.Lock()
	defer call.Unlock()
	call.seen = append(call.seen, fmt.Sprintf("%T %v %v", event, event.IsClient(), detail))
	if _, last := event.(*stats.End); last {
		// In grpc-go a client's events for what arrives come from two goroutines, and so in any order.
		if event.IsClient() {
			slices.Sort(call.seen[2 : len(call.seen)-1])
		}
		r.calls <- slices.Clone(call.seen)
	}
}

func TestCallsGiveWhatGRPCGives(t *testing.T) {
	run := func(t *testing.T, s stack, row func(*trial)) []string {
		verbenatest.CheckLeaks(t)
		trial := &trial{T: t, ctx: testContext(t), stack: s}
		row(trial)
		trial.mu.Lock()
		defer trial.mu.Unlock()
		require.NotEmpty(t, trial.notes)
		return slices.Clone(trial.notes)
	}
	for _, row := range table {
		// The transport comes second in the name, where the runs on real RDMA look for it.
		var reference []string
		for _, transport := range verbenatest.Transports() {
			t.Run(string(transport)+"/"+row.name, func(t *testing.T) {
				if reference == nil {
					t.Run("grpc-go", func(t *testing.T) { reference = run(t, stack{}, row.run) })
				}
				config := channel.Config{Transport: transport}
				t.Run("vgrpc", func(t *testing.T) {
					if got := run(t, stack{true, true, config}, row.run); row.differs == nil {
						assert.Equal(t, reference, got)
					} else {
						assert.Equal(t, row.differs, got)
						assert.NotEqual(t, reference, got)
					}
				})
				if transport == channel.TCP && row.differs == nil {
					t.Run("old client", func(t *testing.T) { assert.Equal(t, reference, run(t, stack{false, true, config}, row.run)) })
					t.Run("old server", func(t *testing.T) { assert.Equal(t, reference, run(t, stack{true, false, config}, row.run)) })
				}
			})
		}
	}
}
