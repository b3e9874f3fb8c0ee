//go:build linux

package vgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	_ "google.golang.org/grpc/encoding/gzip"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// table has the calls that are made on grpc-go and on vgrpc alike. Those that differ are in docs/grpc.md.
var table = []struct {
	name    string
	run     func(*trial)
	differs []string // what vgrpc gives, if that is not what grpc-go does
}{
	{name: "errors", run: tryErrors},
	{name: "request metadata", run: tryRequestMetadata},
	{name: "bad metadata", run: tryBadMetadata},
	{name: "unary headers and trailers", run: tryUnaryHeaders},
	{name: "stream headers and trailers", run: tryStreamHeaders},
	{name: "cancellation before the call", run: tryCancelBefore},
	{name: "cancellation in a unary handler", run: tryCancelUnary},
	{name: "cancellation at each stage of a stream", run: tryCancelStream},
	{name: "deadlines", run: tryDeadlines},
	{name: "message limits", run: tryLimits},
	{name: "a message that fails ends its stream", run: tryFailedMessage},
	{name: "nil messages", run: func(t *trial) {
		t.server.UnaryInterceptors = append(t.server.UnaryInterceptors,
			func(context.Context, any, *grpc.UnaryServerInfo, grpc.UnaryHandler) (any, error) { return nil, nil })
		t.start()
		t.note(t.conn.Invoke(t.ctx, testpb.TestService_UnaryCall_FullMethodName, nil, &response{}))
	}},
	{name: "one shape called as another", run: tryShapes},
	{name: "a handler that returns early", run: tryEarlyReturn},
	{name: "unknown method", run: func(t *trial) {
		t.start()
		t.note(t.conn.Invoke(t.ctx, "/grpc.testing.TestService/Absent", &request{}, &response{}))
		t.note(errorOf(t.EmptyCall(t.ctx, &testpb.Empty{})))
		t.note(status.Code(t.conn.Invoke(t.ctx, "malformed", &request{}, &response{})))
	}},
	{name: "codecs", run: tryCodecs},
	{name: "credentials", run: tryCredentials},
	{name: "interceptor order", run: tryInterceptors},
	{name: "stats events", run: tryStats},
	{name: "graceful stop", run: tryGracefulStop},
	{name: "stop", run: func(t *trial) { tryEnd(t, func() { t.stop() }) }},
	{name: "close", run: func(t *trial) { tryEnd(t, func() { _ = t.conn.Close() }) }},

	{name: "unknown service", differs: []string{`Unimplemented "unknown method Get for service absent.Store" []`}, run: func(t *trial) {
		t.start()
		t.note(t.conn.Invoke(t.ctx, "/absent.Store/Get", &request{}, &response{}))
	}},
	{name: "compression", differs: []string{"Unimplemented Unknown"}, run: func(t *trial) {
		var onServer error
		t.service.unary = func(ctx context.Context, _ *request) (*response, error) {
			onServer = grpc.SetSendCompressor(ctx, "gzip")
			return &response{}, nil
		}
		t.start()
		onClient := errorOf(t.UnaryCall(t.ctx, &request{}, grpc.UseCompressor("gzip")))
		require.NoError(t, errorOf(t.UnaryCall(t.ctx, &request{})))
		t.note(status.Code(onClient), status.Code(onServer))
	}},
	{name: "metadata over 64 KiB", differs: []string{"Internal"}, run: func(t *trial) {
		t.start()
		t.note(status.Code(errorOf(t.UnaryCall(metadata.AppendToOutgoingContext(t.ctx, "k", strings.Repeat("v", 64<<10)), &request{}))))
	}},
	{name: "status over 64 KiB", differs: []string{"NotFound false"}, run: func(t *trial) {
		text := strings.Repeat("m", 70<<10)
		t.service.unary = func(context.Context, *request) (*response, error) { return nil, status.Error(codes.NotFound, text) }
		t.start()
		st := status.Convert(errorOf(t.UnaryCall(t.ctx, &request{})))
		t.note(st.Code(), st.Message() == text)
	}},
	{name: "what HTTP adds to a header", differs: []string{"[]"}, run: func(t *trial) {
		t.start()
		var header metadata.MD
		require.NoError(t, errorOf(t.UnaryCall(t.ctx, &request{}, grpc.Header(&header))))
		t.note(header.Get("content-type"))
	}},
}

func tryErrors(t *trial) {
	detailed, err := status.New(codes.NotFound, "no such key").WithDetails(&errdetails.ErrorInfo{Reason: strings.Repeat("r", 3000)})
	require.NoError(t, err)
	failures := []error{
		detailed.Err(), errors.New("plain"), io.EOF, context.Canceled, fmt.Errorf("wrapped: %w", context.DeadlineExceeded),
		fmt.Errorf("wrapped: %w", status.Error(codes.Aborted, "inner")), status.Error(99, ""),
		status.Error(codes.DataLoss, strings.Repeat("é\n", 2000)), status.Error(codes.Internal, "not \xff\xfe UTF-8"),
	}
	t.service.unary = func(_ context.Context, r *request) (*response, error) {
		return &response{}, failures[r.GetResponseSize()]
	}
	t.service.duplex = func(stream duplexServer) error {
		m, _ := stream.Recv()
		_ = stream.Send(&chunkReply{})
		return failures[len(m.GetPayload().GetBody())]
	}
	t.start()
	for i := range failures {
		t.note(errorOf(t.UnaryCall(t.ctx, &request{ResponseSize: int32(i)})))
		stream := t.duplex(t.ctx)
		t.note(stream.Send(&chunk{Payload: payload(i)}), errorOf(stream.Recv()), errorOf(stream.Recv()))
	}
}

func (t *trial) duplex(ctx context.Context, options ...grpc.CallOption) testpb.TestService_FullDuplexCallClient {
	stream, err := t.FullDuplexCall(ctx, options...)
	require.NoError(t, err)
	return stream
}

func tryRequestMetadata(t *trial) {
	t.client.UserAgent = "tests/1"
	t.service.unary = func(ctx context.Context, _ *request) (*response, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		md.Delete("grpc-accept-encoding")
		method, _ := grpc.Method(ctx)
		from, _ := peer.FromContext(ctx)
		_, outgoing := metadata.FromOutgoingContext(ctx)
		t.note(md, md.Get("content-type"), method, from.Addr.Network(), from.AuthInfo == nil || from.AuthInfo.AuthType() == "insecure", outgoing)
		return &response{}, nil
	}
	t.start()
	ctx := metadata.NewOutgoingContext(t.ctx, metadata.Pairs("k", "1", "k", "", "data-bin", "\x00\xff", "te", "reserved", "token", strings.Repeat("t", 16<<10)))
	var to peer.Peer
	t.note(errorOf(t.UnaryCall(metadata.AppendToOutgoingContext(ctx, "K", "3", "user-agent", "reserved"), &request{}, grpc.Peer(&to))))
	t.note(to.Addr.Network(), to.AuthInfo.AuthType())
	t.note(errorOf(t.UnaryCall(t.ctx, &request{}, grpc.CallAuthority("other"))))
}

func tryBadMetadata(t *trial) {
	t.service.duplex = func(stream duplexServer) error { return stream.SetHeader(metadata.MD{"Upper": {"v"}}) }
	t.start()
	for _, pair := range [][]string{{"", "v"}, {"a b", "v"}, {"k", "line\nbreak, and more"}, {"k", "\x7f"}} {
		ctx := metadata.AppendToOutgoingContext(t.ctx, pair...)
		t.note(errorOf(t.UnaryCall(ctx, &request{})), errorOf(t.FullDuplexCall(ctx)))
	}
	t.note(errorOf(t.duplex(t.ctx).Recv()))
}

func tryUnaryHeaders(t *trial) {
	const setHeader, sendHeader, fail = 1, 2, 4
	t.service.unary = func(ctx context.Context, r *request) (_ *response, err error) {
		if r.GetResponseSize()&setHeader != 0 {
			t.note(grpc.SetHeader(ctx, metadata.Pairs("k", "1")), grpc.SetHeader(ctx, metadata.Pairs("k", "2", "h-bin", "\x00")))
		}
		if r.GetResponseSize()&sendHeader != 0 {
			t.note(grpc.SendHeader(ctx, metadata.Pairs("k", "3")), grpc.SendHeader(ctx, nil), grpc.SetHeader(ctx, metadata.Pairs("k", "4")))
		}
		t.note(grpc.SetTrailer(ctx, metadata.Pairs("k", "5")), grpc.SetTrailer(ctx, metadata.Pairs("k", strings.Repeat("6", 16<<10))))
		if r.GetResponseSize()&fail != 0 {
			err = status.Error(codes.Aborted, "no")
		}
		return &response{}, err
	}
	t.start()
	for steps := range int32(8) {
		var header, trailer metadata.MD
		finished := errors.New("OnFinish was not called")
		err := errorOf(t.UnaryCall(t.ctx, &request{ResponseSize: steps}, grpc.Header(&header), grpc.Trailer(&trailer), grpc.OnFinish(func(err error) { finished = err })))
		t.note(err, header, header == nil, trailer, finished)
	}
}

func tryStreamHeaders(t *trial) {
	t.service.duplex = func(stream duplexServer) error {
		stream.SetTrailer(metadata.Pairs("k", "last"))
		switch metadata.ValueFromIncomingContext(stream.Context(), "how")[0] {
		case "sent":
			return errors.Join(stream.SendHeader(metadata.Pairs("k", "early")), echoChunks(stream))
		case "set":
			return stream.SetHeader(metadata.Pairs("k", "at the end"))
		case "with a message":
			return errors.Join(stream.SetHeader(metadata.Pairs("k", "with it")), stream.Send(&chunkReply{}), stream.SetHeader(metadata.Pairs("k", "late")))
		}
		return status.Error(codes.Aborted, "no header")
	}
	t.start()
	for _, how := range []string{"sent", "set", "with a message", "none"} {
		var header, trailer metadata.MD
		stream := t.duplex(metadata.AppendToOutgoingContext(t.ctx, "how", how), grpc.Header(&header), grpc.Trailer(&trailer))
		got, err := stream.Header()
		t.note(how, got, got == nil, err, stream.CloseSend())
		for err == nil {
			_, err = stream.Recv()
			t.note(err)
		}
		_, hasPeer := peer.FromContext(stream.Context())
		t.note(stream.Trailer(), header, trailer, stream.Context().Err(), hasPeer)
	}
}

func tryCancelBefore(t *trial) {
	t.start()
	cancelled, cancel := context.WithCancelCause(t.ctx)
	cancel(errors.New("a cause"))
	expired, cancelExpired := context.WithTimeout(t.ctx, -1)
	defer cancelExpired()
	for range 2 { // before it has connected, and after
		for _, ctx := range []context.Context{cancelled, expired} {
			t.note(status.Code(errorOf(t.UnaryCall(ctx, &request{}))), status.Code(errorOf(t.FullDuplexCall(ctx))))
		}
		t.note(errorOf(t.UnaryCall(t.ctx, &request{})))
	}
}

func tryCancelUnary(t *trial) {
	ctx, cancel := context.WithCancel(t.ctx)
	ended := make(chan error, 1)
	t.service.unary = func(ctx context.Context, _ *request) (*response, error) {
		cancel()
		<-ctx.Done()
		ended <- ctx.Err()
		return &response{}, nil
	}
	t.start()
	t.note(errorOf(t.UnaryCall(ctx, &request{})), await(t, ended))
}

func tryCancelStream(t *trial) {
	started, ended := make(chan struct{}, 1), make(chan []any, 1)
	t.service.duplex = func(stream duplexServer) error {
		started <- struct{}{}
		var err error
		if metadata.ValueFromIncomingContext(stream.Context(), "stage")[0] == "flooded" {
			for err == nil {
				err = stream.Send(&chunkReply{Payload: payload(100 << 10)})
			}
			err = nil // whose code grpc-go leaves to chance
		} else {
			err = echoChunks(stream)
		}
		<-stream.Context().Done()
		ended <- []any{stream.Context().Err(), err == nil || status.Code(err) == codes.Canceled}
		return nil
	}
	t.start()
	for _, stage := range []string{"opened", "sent", "received", "half closed", "flooded"} {
		ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(t.ctx, "stage", stage))
		finished := make(chan error, 1)
		stream := t.duplex(ctx, grpc.OnFinish(func(err error) { finished <- err }))
		await(t, started)
		switch stage {
		case "sent":
			t.note(stream.Send(&chunk{}))
		case "received", "flooded":
			t.note(stream.Send(&chunk{}), errorOf(stream.Recv()))
		case "half closed":
			t.note(stream.CloseSend())
		}
		cancel()
		t.note(stage, await(t, finished), await(t, ended))
		var err error
		for err == nil { // messages that had arrived may still come
			_, err = stream.Recv()
		}
		t.note(err, stream.Send(&chunk{}))
	}
}

func tryDeadlines(t *trial) {
	t.service.unary = func(ctx context.Context, r *request) (*response, error) {
		if r.GetFillUsername() {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		deadline, ok := ctx.Deadline()
		t.note(ok, time.Until(deadline).Round(time.Hour) == 2*time.Hour)
		return &response{}, nil
	}
	t.start()
	distant, cancel := context.WithTimeout(context.Background(), 2*time.Hour)
	defer cancel()
	t.note(errorOf(t.UnaryCall(distant, &request{})), errorOf(t.UnaryCall(context.Background(), &request{})))
	near, cancel := context.WithTimeout(t.ctx, 20*time.Millisecond)
	defer cancel()
	stream, err := t.FullDuplexCall(near)
	if err == nil {
		_, err = stream.Recv()
	}
	t.note(status.Code(err))
	near, cancel = context.WithTimeout(t.ctx, 20*time.Millisecond)
	defer cancel()
	t.note(status.Code(errorOf(t.UnaryCall(near, &request{FillUsername: true}))))
}

func tryLimits(t *trial) {
	t.server.MaxRecvMsgSize, t.server.MaxSendMsgSize = 3000, 2000
	t.client.CallOptions = []grpc.CallOption{grpc.MaxCallSendMsgSize(4000), grpc.MaxCallRecvMsgSize(1000)}
	t.service.duplex = func(stream duplexServer) error {
		_ = echoChunks(stream) // the limit's error is the status all the same
		return nil
	}
	t.start()
	for _, size := range []int{4500, 3500, 2500, 1500, 500} {
		t.note(errorOf(t.UnaryCall(t.ctx, &request{Payload: payload(size)})))
		stream := t.duplex(t.ctx)
		t.note(stream.Send(&chunk{Payload: payload(size)}), stream.CloseSend(), status.Code(errorOf(stream.Recv())))
	}
	t.note(errorOf(t.UnaryCall(t.ctx, &request{Payload: payload(1500)}, grpc.MaxCallRecvMsgSize(1600))))
}

func tryFailedMessage(t *trial) {
	t.server.MaxRecvMsgSize, t.server.MaxSendMsgSize = 1000, 1000
	pumped := make(chan []any, 1)
	t.service.duplex = func(stream duplexServer) error {
		go func() { pumped <- []any{status.Code(errorOf(stream.Recv())), errorOf(stream.Recv()) != nil} }()
		<-stream.Context().Done()
		return nil
	}
	t.start()
	stream := t.duplex(t.ctx)
	t.note(stream.Send(&chunk{Payload: payload(2000)}))
	_ = stream.Send(&chunk{})
	t.note(errorOf(stream.Recv()), await(t, pumped))
}

func tryShapes(t *trial) {
	const unary, download = testpb.TestService_UnaryCall_FullMethodName, testpb.TestService_StreamingOutputCall_FullMethodName
	t.service.download = func(r *chunk, stream testpb.TestService_StreamingOutputCallServer) (err error) {
		for range r.GetPayload().GetBody() {
			err = stream.Send(&chunkReply{})
		}
		return err
	}
	t.service.upload = func(testpb.TestService_StreamingInputCallServer) error { return nil }
	t.start()
	for n := range 3 {
		t.note(t.conn.Invoke(t.ctx, download, &chunk{Payload: payload(n)}, &chunkReply{}))

		stream, err := t.conn.NewStream(t.ctx, &grpc.StreamDesc{ClientStreams: true}, unary)
		require.NoError(t, err)
		for range n {
			_ = stream.SendMsg(&request{})
		}
		t.note(stream.CloseSend(), stream.RecvMsg(&response{}))

		stream, err = t.conn.NewStream(t.ctx, &grpc.StreamDesc{}, download)
		require.NoError(t, err)
		t.note(stream.SendMsg(&chunk{Payload: payload(n)}), stream.RecvMsg(&chunkReply{}))
	}
	upload, err := t.StreamingInputCall(t.ctx)
	require.NoError(t, err)
	t.note(errorOf(upload.CloseAndRecv()))
	stream := t.duplex(t.ctx)
	t.note(stream.CloseSend(), stream.CloseSend(), stream.Send(&chunk{}))
	t.note(t.conn.Invoke(t.ctx, unary, "no message", &response{}), status.Code(t.conn.Invoke(t.ctx, unary, &request{}, new(string))))
}

func tryEarlyReturn(t *trial) {
	t.service.duplex = func(stream duplexServer) error {
		return errors.Join(stream.Send(&chunkReply{Payload: payload(1 << 10)}), status.Error(codes.Aborted, "enough"))
	}
	t.start()
	stream := t.duplex(t.ctx)
	var err error
	for err == nil {
		err = stream.Send(&chunk{Payload: payload(100 << 10)})
	}
	t.note(err, errorOf(stream.Recv()), errorOf(stream.Recv()), errorOf(stream.Recv()))
}

type jsonCodec struct{}

func (jsonCodec) Name() string                  { return "json" }
func (jsonCodec) Marshal(m any) ([]byte, error) { return protojson.Marshal(m.(proto.Message)) }
func (jsonCodec) Unmarshal(data []byte, m any) error {
	return protojson.Unmarshal(data, m.(proto.Message))
}

func init() { encoding.RegisterCodec(jsonCodec{}) }

func tryCodecs(t *trial) {
	t.service.unary = func(ctx context.Context, r *request) (*response, error) {
		return &response{Hostname: fmt.Sprint(metadata.ValueFromIncomingContext(ctx, "content-type"), r.GetResponseSize())}, nil
	}
	t.start()
	for _, option := range []grpc.CallOption{
		grpc.CallContentSubtype("JSON"), grpc.CallContentSubtype("absent"), grpc.ForceCodec(jsonCodec{}),
		grpc.ForceCodecV2(encoding.GetCodecV2("proto")), grpc.UseCompressor("identity"), grpc.MaxRetryRPCBufferSize(1),
	} {
		reply, err := t.UnaryCall(t.ctx, &request{ResponseSize: 7}, option)
		t.note(reply.GetHostname(), err)
	}
}

// A token is credentials that say what they were asked.
type token struct {
	key    string
	secure bool
	err    error
}

func (c token) RequireTransportSecurity() bool { return c.secure }

func (c token) GetRequestMetadata(ctx context.Context, uri ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	if c.secure {
		if err := credentials.CheckSecurityLevel(info.AuthInfo, credentials.PrivacyAndIntegrity); err != nil {
			return nil, err
		}
	}
	return map[string]string{c.key: fmt.Sprint(uri, info.Method)}, c.err
}

func tryCredentials(t *trial) {
	t.client.Credentials = []credentials.PerRPCCredentials{token{key: "Client"}}
	t.service.unary = func(ctx context.Context, _ *request) (*response, error) {
		t.note(metadata.ValueFromIncomingContext(ctx, "client"), metadata.ValueFromIncomingContext(ctx, "call"))
		return &response{}, nil
	}
	t.start()
	for _, given := range []token{
		{key: "call"}, {key: "bad key"}, {err: errors.New("plain")}, {err: status.Error(codes.Unavailable, "later")}, {err: status.Error(codes.NotFound, "no")},
	} {
		t.note(errorOf(t.UnaryCall(t.ctx, &request{}, grpc.PerRPCCredentials(given))))
	}
	t.note(status.Code(errorOf(t.UnaryCall(t.ctx, &request{}, grpc.PerRPCCredentials(token{key: "call", secure: true})))))
}

func tryInterceptors(t *trial) {
	t.client.CallOptions = []grpc.CallOption{grpc.WaitForReady(true)}
	for _, name := range []string{"outer", "inner"} {
		t.client.UnaryInterceptors = append(t.client.UnaryInterceptors,
			func(ctx context.Context, method string, in, out any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				t.note("client", name, method, options, strings.HasPrefix(cc.CanonicalTarget(), "passthrough:///127.0.0.1:"))
				defer t.note("client", name, "done")
				return invoke(metadata.AppendToOutgoingContext(ctx, "k", name), method, in, out, cc, options...)
			})
		t.client.StreamInterceptors = append(t.client.StreamInterceptors,
			func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
				t.note("client", name, method, desc.StreamName)
				return open(ctx, desc, cc, method, options...)
			})
		t.server.UnaryInterceptors = append(t.server.UnaryInterceptors,
			func(ctx context.Context, in any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
				t.note("server", name, info.FullMethod, info.Server == &t.service, metadata.ValueFromIncomingContext(ctx, "k"))
				defer t.note("server", name, "done")
				return handle(ctx, in)
			})
		t.server.StreamInterceptors = append(t.server.StreamInterceptors,
			func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
				t.note("server", name, *info, service == &t.service)
				defer t.note("server", name, "done")
				return handle(service, stream)
			})
	}
	t.start()
	t.note(errorOf(t.UnaryCall(t.ctx, &request{})))
	stream := t.duplex(t.ctx)
	t.note(stream.CloseSend(), errorOf(stream.Recv()))
}

func tryStats(t *trial) {
	onClient, onServer := newRecorder(), newRecorder()
	t.client.StatsHandlers, t.server.StatsHandlers = []stats.Handler{onClient}, []stats.Handler{onServer}
	t.service.unary = func(ctx context.Context, r *request) (*response, error) {
		_ = grpc.SetTrailer(ctx, metadata.Pairs("k", "trailer"))
		if r.GetPayload() == nil {
			return nil, status.Error(codes.Aborted, "no")
		}
		return &response{Payload: payload(20)}, grpc.SetHeader(ctx, metadata.Pairs("k", "header"))
	}
	t.start()
	ctx := metadata.AppendToOutgoingContext(t.ctx, "k", "request")
	for _, r := range []*request{{Payload: payload(10)}, {}} {
		t.note(errorOf(t.UnaryCall(ctx, r)), await(t, onClient.calls), await(t, onServer.calls))
	}
	stream := t.duplex(ctx, grpc.WaitForReady(true))
	t.note(stream.Send(&chunk{Payload: payload(5)}), errorOf(stream.Recv()), stream.CloseSend(), errorOf(stream.Recv()))
	t.note(await(t, onClient.calls), await(t, onServer.calls))
	t.note(t.conn.Close(), await(t, onClient.conns), await(t, onClient.conns), await(t, onServer.conns), await(t, onServer.conns))
}

func tryGracefulStop(t *trial) {
	entered, release := make(chan struct{}), make(chan struct{})
	t.service.unary = func(ctx context.Context, r *request) (*response, error) {
		if r.GetPayload() != nil {
			close(entered)
			<-release
		}
		return &response{}, ctx.Err()
	}
	t.start()
	stream, held, stopped := t.duplex(t.ctx), make(chan error, 1), make(chan struct{})
	t.note(stream.Send(&chunk{}), errorOf(stream.Recv()))
	go func() { held <- errorOf(t.UnaryCall(t.ctx, &request{Payload: payload(1)})) }()
	await(t, entered)
	go func() { t.gracefulStop(); close(stopped) }()
	var err error
	for err == nil {
		_, err = t.UnaryCall(t.ctx, &request{})
	}
	t.note(status.Code(err), stream.Send(&chunk{}), errorOf(stream.Recv()))
	close(release)
	t.note(await(t, held))
	select {
	case <-stopped:
		t.note("it did not wait for the stream")
	default:
	}
	t.note(stream.CloseSend(), errorOf(stream.Recv()))
	await(t, stopped)
}

// tryEnd has end cut a unary call and a stream short.
func tryEnd(t *trial, end func()) {
	entered, ended, held := make(chan struct{}), make(chan error, 1), make(chan error, 1)
	t.service.unary = func(ctx context.Context, _ *request) (*response, error) {
		close(entered)
		<-ctx.Done()
		ended <- ctx.Err()
		<-t.ctx.Done() // or grpc-go might send its reply
		return nil, ctx.Err()
	}
	t.service.duplex = func(stream duplexServer) error {
		defer func() { <-t.ctx.Done() }()
		return echoChunks(stream)
	}
	t.start()
	stream := t.duplex(t.ctx)
	t.note(stream.Send(&chunk{}), errorOf(stream.Recv()))
	go func() { held <- errorOf(t.UnaryCall(t.ctx, &request{})) }()
	await(t, entered)
	end()
	t.note(status.Code(await(t, held)), await(t, ended), status.Code(errorOf(stream.Recv())), stream.Send(&chunk{}))
	t.note(status.Code(errorOf(t.EmptyCall(t.ctx, &testpb.Empty{}))))
}
