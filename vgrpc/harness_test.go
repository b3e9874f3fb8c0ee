//go:build linux

//verbena:rdma /rdma

package vgrpc_test

import (
	"context"
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

func TestMain(m *testing.M) {
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func eachTransport(t *testing.T, test func(t *testing.T, config channel.Config)) {
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			test(t, channel.Config{Transport: transport})
		})
	}
}

// testContext ends only on a hang.
func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

type (
	request      = testpb.SimpleRequest
	response     = testpb.SimpleResponse
	chunk        = testpb.StreamingOutputCallRequest
	chunkReply   = testpb.StreamingOutputCallResponse
	duplexServer = testpb.TestService_FullDuplexCallServer
)

func payload(n int) *testpb.Payload { return &testpb.Payload{Body: make([]byte, n)} }

// A service is generated code's TestService, with handlers that each test supplies. By default they echo.
type service struct {
	testpb.UnimplementedTestServiceServer
	unary    func(context.Context, *request) (*response, error)
	duplex   func(duplexServer) error
	download func(*chunk, testpb.TestService_StreamingOutputCallServer) error
	upload   func(testpb.TestService_StreamingInputCallServer) error
}

func (s *service) register(r grpc.ServiceRegistrar) { testpb.RegisterTestServiceServer(r, s) }

func (s *service) UnaryCall(ctx context.Context, r *request) (*response, error) {
	if s.unary != nil {
		return s.unary(ctx, r)
	}
	return &response{Payload: r.GetPayload()}, nil
}

func (s *service) FullDuplexCall(stream duplexServer) error {
	if s.duplex != nil {
		return s.duplex(stream)
	}
	return echoChunks(stream)
}

func (s *service) StreamingOutputCall(r *chunk, stream testpb.TestService_StreamingOutputCallServer) error {
	return s.download(r, stream)
}

func (s *service) StreamingInputCall(stream testpb.TestService_StreamingInputCallServer) error {
	return s.upload(stream)
}

func echoChunks(stream duplexServer) error {
	for {
		m, err := stream.Recv()
		if err == nil {
			err = stream.Send(&chunkReply{Payload: m.GetPayload()})
		}
		if err == io.EOF { //nolint:errorlint // it is never wrapped
			return nil
		} else if err != nil {
			return err
		}
	}
}

// named answers each unary call with a name.
func named(name string) *service {
	return &service{unary: func(context.Context, *request) (*response, error) { return &response{Hostname: name}, nil }}
}

// serve runs a server until the test ends, and returns the address that it listens at.
func serve(t testing.TB, ep *channel.Endpoint, address string, config *vgrpc.ServerConfig, register func(grpc.ServiceRegistrar)) (*vgrpc.Server, string) {
	if config == nil {
		config = &vgrpc.ServerConfig{}
	}
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	server, err := vgrpc.NewServer(config)
	require.NoError(t, err)
	register(server)
	ln, err := ep.Listen(address)
	require.NoError(t, err)
	served := make(chan error, 1)
	go func() { served <- server.Serve(ln) }()
	t.Cleanup(func() {
		server.Stop()
		server.GracefulStop()
		if err := <-served; err != nil {
			assert.Equal(t, grpc.ErrServerStopped, err)
		}
	})
	return server, ln.Addr().String()
}

const anyPort = "127.0.0.1:0"

func dial(t testing.TB, ep *channel.Endpoint, address string, config *vgrpc.ClientConfig) *vgrpc.Client {
	client, err := vgrpc.NewClient(ep, address, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return client
}

// connect returns a client of a new server, each with an endpoint of its own.
func connect(t testing.TB, config channel.Config, register func(grpc.ServiceRegistrar)) *vgrpc.Client {
	_, address := serve(t, verbenatest.Open(t, &config), anyPort, nil, register)
	return dial(t, verbenatest.Open(t, &config), address, nil)
}

func await[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(2 * time.Minute):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 2*time.Minute, time.Millisecond)
}
