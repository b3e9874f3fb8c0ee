//go:build linux

package vgrpc_test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/experimental"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

func TestBadSettingsAreRefusedByName(t *testing.T) {
	verbenatest.CheckLeaks(t)
	for cause, config := range map[string]vgrpc.ServerConfig{
		"MaxRecvMsgSize": {MaxRecvMsgSize: -1}, "MaxSendMsgSize": {MaxSendMsgSize: -1}, "MaxCalls": {MaxCalls: 1 << 16}, "MaxStreams": {MaxStreams: -1},
		"UnaryInterceptors[0] is nil": {UnaryInterceptors: make([]grpc.UnaryServerInterceptor, 1)},
		"StatsHandlers[0] is nil":     {StatsHandlers: make([]stats.Handler, 1)},
	} {
		assert.ErrorContains(t, errorOf(vgrpc.NewServer(&config)), cause)
	}
	ep := verbenatest.Open(t, nil)
	for address, cause := range map[string]string{
		" , ": "empty", "store": "a host and a port", "a:1,b:": `"b:"`, "xds:///store": `scheme "xds"`, "dns://127.0.0.1/store:1": "Resolver",
	} {
		assert.ErrorContains(t, errorOf(vgrpc.NewClient(ep, address, nil)), cause)
	}
	secret := []credentials.PerRPCCredentials{token{secure: true}}
	for cause, config := range map[string]vgrpc.ClientConfig{
		`UseCompressor("gzip")`:            {CallOptions: []grpc.CallOption{grpc.UseCompressor("gzip")}},
		"acceptCompressorsCallOption":      {CallOptions: []grpc.CallOption{experimental.AcceptCompressors("gzip")}},
		"Credentials[0] is nil":            {Credentials: make([]credentials.PerRPCCredentials, 1)},
		"no transport security set":        {Fallback: []grpc.DialOption{grpc.WithUserAgent("a")}},
		"require transport level security": {Fallback: []grpc.DialOption{unencrypted}, Credentials: secret},
	} {
		assert.ErrorContains(t, errorOf(vgrpc.NewClient(ep, "127.0.0.1:1", &config)), cause)
	}
	assert.ErrorContains(t, errorOf(vgrpc.NewClient(nil, "127.0.0.1:1", nil)), "dialer")

	server, err := vgrpc.NewServer(nil)
	require.NoError(t, err)
	assert.PanicsWithError(t, "vgrpc: int does not implement grpc_testing.TestServiceServer", func() { server.RegisterService(&testpb.TestService_ServiceDesc, 1) })
	named("a").register(server)
	assert.PanicsWithError(t, "vgrpc: service grpc.testing.TestService is registered twice", func() { named("b").register(server) })
	server.Stop()
	ln, err := ep.Listen(anyPort)
	require.NoError(t, err)
	assert.Equal(t, grpc.ErrServerStopped, server.Serve(ln))
}

func TestACallThatGoesWrongFailsAlone(t *testing.T) {
	oversize := metadata.Pairs("k", strings.Repeat("v", rpc.MaxMetadataSize))
	mistakes := map[string]func(context.Context) error{
		"panic":        func(context.Context) error { panic("a secret") },
		"long header":  func(ctx context.Context) error { return grpc.SetHeader(ctx, oversize) },
		"long trailer": func(ctx context.Context) error { return grpc.SetTrailer(ctx, oversize) },
		"none":         func(context.Context) error { return nil },
	}
	mistake := func(ctx context.Context) error {
		return mistakes[metadata.ValueFromIncomingContext(ctx, "mistake")[0]](ctx)
	}
	eachTransport(t, func(t *testing.T, config channel.Config) {
		config.MaxMessageSize = 200 << 10
		events := newRecorder()
		_, address := serve(t, verbenatest.Open(t, &config), anyPort, &vgrpc.ServerConfig{StatsHandlers: []stats.Handler{events}}, (&service{
			unary: func(ctx context.Context, r *request) (*response, error) {
				return &response{Payload: payload(int(r.GetResponseSize()))}, mistake(ctx)
			},
			duplex: func(stream duplexServer) error { return mistake(stream.Context()) },
		}).register)
		callers := verbenatest.Open(t, &config)
		client := testpb.NewTestServiceClient(dial(t, callers, address, nil))
		making := func(name string) context.Context {
			return metadata.AppendToOutgoingContext(testContext(t), "mistake", name)
		}
		requireInternal := func(client testpb.TestServiceClient, name string) {
			stream, err := client.FullDuplexCall(making(name))
			require.NoError(t, err)
			for _, err := range []error{errorOf(stream.Recv()), errorOf(client.UnaryCall(making(name), &request{}))} {
				assert.Equal(t, codes.Internal, status.Code(err), name)
				assert.NotContains(t, err.Error(), "secret")
				seen := await(t, events.calls)
				assert.Contains(t, seen[len(seen)-1], "Internal", name)
			}
		}
		requireInternal(testpb.NewTestServiceClient(dialPlain(t, address, unencrypted)), "panic")
		for _, name := range []string{"panic", "long header", "long trailer"} {
			requireInternal(client, name)
		}
		for _, r := range []*request{{Payload: payload(300 << 10)}, {ResponseSize: 300 << 10}} {
			assert.Equal(t, codes.ResourceExhausted, status.Code(errorOf(client.UnaryCall(making("none"), r))))
		}
		assert.NoError(t, errorOf(client.UnaryCall(making("none"), &request{})))
		assert.EqualValues(t, 1, callers.Stats().ConnsOpened)
	})
}

func TestLongPollsAndUnreadStreamsHoldUpNoOtherCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		const polls = 300 // which is more than rpc has workers by default
		ctx, cancel := context.WithCancel(testContext(t))
		defer cancel()
		polling, flooding := make(chan struct{}, polls), make(chan struct{})
		client := testpb.NewTestServiceClient(connect(t, config, (&service{
			unary: func(ctx context.Context, r *request) (*response, error) {
				if r.GetFillUsername() {
					polling <- struct{}{}
					<-ctx.Done()
				}
				return &response{}, nil
			},
			duplex: func(stream duplexServer) (err error) {
				for sent := 0; err == nil; sent++ {
					if err = stream.Send(&chunkReply{Payload: payload(100 << 10)}); sent == rpc.StreamWindow/(100<<10) {
						close(flooding)
					}
				}
				return err
			},
		}).register))
		require.NoError(t, errorOf(client.FullDuplexCall(ctx)))
		await(t, flooding)
		ended := make(chan error, polls)
		for range polls {
			go func() { ended <- errorOf(client.UnaryCall(ctx, &request{FillUsername: true})) }()
		}
		for range polls {
			await(t, polling)
		}
		assert.NoError(t, errorOf(client.UnaryCall(ctx, &request{})))
		cancel()
		for range polls {
			assert.Equal(t, codes.Canceled, status.Code(await(t, ended)))
		}
	})
}

func TestMessagesAreMarshalledWhereTheyAreSentFrom(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		home, callers := verbenatest.Open(t, &config), verbenatest.Open(t, &config)
		_, address := serve(t, home, anyPort, nil, new(service).register)
		client := testpb.NewTestServiceClient(dial(t, callers, address, nil))
		reply, err := client.UnaryCall(testContext(t), &request{Payload: payload(2 << 20)})
		require.NoError(t, err)
		assert.Len(t, reply.GetPayload().GetBody(), 2<<20)
		assert.Zero(t, home.Stats().BytesCopied+callers.Stats().BytesCopied)
	})
}
