package vgrpc

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"

	"github.com/verbena-rdma/verbena/rpc"
)

// A method is a handler of any of gRPC's four shapes, with its interceptors.
type method struct {
	config  *ServerConfig
	info    grpc.StreamServerInfo
	impl    any
	handler grpc.StreamHandler
	format  format // for a call that names none
}

func methodsOf(desc *grpc.ServiceDesc, impl any, config *ServerConfig) (methods []*method) {
	standard, _ := registeredFormat("")
	if config.Codec != nil {
		standard = formatOf(config.Codec)
	}
	prefix, interceptor := "/"+desc.ServiceName+"/", chainUnary(config.UnaryInterceptors)
	for _, m := range desc.Methods {
		handler := func(service any, stream grpc.ServerStream) error {
			reply, err := m.Handler(service, stream.Context(), stream.RecvMsg, interceptor)
			if err != nil {
				return err
			}
			return stream.SendMsg(reply)
		}
		methods = append(methods, &method{config, grpc.StreamServerInfo{FullMethod: prefix + m.MethodName}, impl, handler, standard})
	}
	for _, m := range desc.Streams {
		info := grpc.StreamServerInfo{FullMethod: prefix + m.StreamName, IsClientStream: m.ClientStreams, IsServerStream: m.ServerStreams}
		methods = append(methods, &method{config, info, impl, intercept(m.Handler, info, config.StreamInterceptors), standard})
	}
	return methods
}

func (m *method) serveCall(ctx context.Context, request *rpc.Request) (reply rpc.Message, err error) {
	call := &struct {
		serverStream
		wire unaryWire
	}{}
	call.wire.request = request.Body.Bytes()
	defer call.wire.Close()
	trailer, err := m.serve(ctx, request, &call.serverStream, &call.wire)
	return call.wire.finish(trailer, err)
}

func (m *method) serveStream(ctx context.Context, request *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
	trailer, err := m.serve(ctx, request, &serverStream{}, streamWire{stream})
	return trailer, encodeStatus(handlerStatus(err))
}

// serve runs the handler on s, which is blank. Package rpc catches a panic.
func (m *method) serve(ctx context.Context, request *rpc.Request, s *serverStream, wire serverWire) (trailer rpc.Metadata, err error) {
	s.method, s.conn, s.wire = m, request.Conn, wire
	s.codec = codec{m.format, m.config.MaxSendMsgSize, m.config.MaxRecvMsgSize}
	if subtype := subtypeOf(request.Metadata.Get(contentTypeKey)); subtype != "" && m.config.Codec == nil {
		if named, ok := registeredFormat(subtype); ok { // otherwise protobuf is tried, as in grpc-go
			s.codec.format = named
		}
	}
	ctx = metadata.NewIncomingContext(ctx, toMD(request.Metadata))
	if watchers := observers(m.config.StatsHandlers); len(watchers) > 0 {
		var begin *stats.Begin
		ctx, begin = m.tellBegin(ctx, request)
		err = errPanic // unless the handler returns
		defer func() {
			watchers.tell(s.ctx, &stats.OutTrailer{Trailer: toMD(trailer)})
			watchers.tell(s.ctx, &stats.End{BeginTime: begin.BeginTime, EndTime: time.Now(), Error: handlerStatus(err).Err()})
		}()
	}
	s.ctx = grpc.NewContextWithServerTransportStream(ctx, (*transportStream)(s))
	return s.finish(m.handler(m.impl, s))
}

func (m *method) tellBegin(ctx context.Context, request *rpc.Request) (context.Context, *stats.Begin) {
	watchers := observers(m.config.StatsHandlers)
	ctx = watchers.tagCall(ctx, stats.RPCTagInfo{FullMethodName: m.info.FullMethod})
	watchers.tell(ctx, &stats.InHeader{
		FullMethod: m.info.FullMethod, Header: toMD(request.Metadata), WireLength: request.Metadata.Size(),
		RemoteAddr: request.Conn.RemoteAddr(), LocalAddr: request.Conn.LocalAddr(),
	})
	begin := &stats.Begin{BeginTime: time.Now(), IsClientStream: m.info.IsClientStream, IsServerStream: m.info.IsServerStream}
	watchers.tell(ctx, begin)
	return ctx, begin
}
