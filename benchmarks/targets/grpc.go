package main

import (
	"context"
	"encoding/binary"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// grpcOn is stock grpc-go, with one connection for all callers.
func grpcOn(n network) framework {
	return framework{
		name: "gRPC on " + n.name,
		serve: func(ctx context.Context, announce func(net.Addr)) error {
			server := grpc.NewServer()
			server.RegisterService(&echoService, nil)
			context.AfterFunc(ctx, server.Stop)
			return n.serve(ctx, announce, server.Serve)
		},
		dial: func(_ context.Context, address string) (caller, func() error, error) {
			if n == plainTCP {
				return dialGRPC(address) // with gRPC's own dialer
			}
			return n.client(func(dial dialFunc) (caller, func() error, error) {
				return dialGRPC(address, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
					return dial(ctx, "tcp", address)
				}))
			})
		},
	}
}

// echoService is what protoc would generate for a method that takes and returns bytes.
var echoService = grpc.ServiceDesc{
	ServiceName: "targets.Echo",
	Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			message := new(wrapperspb.BytesValue)
			return message, decode(message)
		},
	}},
}

func dialGRPC(address string, options ...grpc.DialOption) (caller, func() error, error) {
	conn, err := grpc.NewClient("passthrough:///"+address,
		append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return nil, nil, err
	}
	return func(ctx context.Context, number uint64) error {
		request, reply := wrapperspb.Bytes(make([]byte, callSize)), new(wrapperspb.BytesValue)
		binary.LittleEndian.PutUint64(request.Value, number)
		if err := conn.Invoke(ctx, "/targets.Echo/Echo", request, reply); err != nil {
			return err
		}
		return checkReply(reply.Value, number)
	}, conn.Close, nil
}
