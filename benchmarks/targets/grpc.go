package main

import (
	"context"
	"encoding/binary"
	"errors"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/verbena-rdma/verbena/channel"
)

const loopback = "127.0.0.1:0"

func openSHM() (*channel.Endpoint, error) {
	return channel.Open(&channel.Config{Transport: channel.SHM})
}

var grpcOnTCP = framework{
	name: "gRPC on TCP",
	serve: func(ctx context.Context, announce func(net.Addr)) error {
		listener, err := net.Listen("tcp", loopback)
		if err != nil {
			return err
		}
		return serveGRPC(ctx, listener, announce)
	},
	dial: func(_ context.Context, address string) (caller, func() error, error) { return dialGRPC(address) },
}

var grpcOnVerbena = framework{
	name: "gRPC on Verbena",
	serve: func(ctx context.Context, announce func(net.Addr)) error {
		ep, err := openSHM()
		if err != nil {
			return err
		}
		defer ep.Close()
		listener, err := ep.ListenStream(loopback)
		if err != nil {
			return err
		}
		return serveGRPC(ctx, listener, announce)
	},
	dial: func(_ context.Context, address string) (caller, func() error, error) {
		ep, err := openSHM()
		if err != nil {
			return nil, nil, err
		}
		call, closeClient, err := dialGRPC(address, grpc.WithContextDialer(
			func(ctx context.Context, address string) (net.Conn, error) {
				return ep.DialContext(ctx, "tcp", address)
			}))
		if err != nil {
			return nil, nil, errors.Join(err, ep.Close())
		}
		return call, func() error { return errors.Join(closeClient(), ep.Close()) }, nil
	},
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

func serveGRPC(ctx context.Context, listener net.Listener, announce func(net.Addr)) error {
	server := grpc.NewServer()
	server.RegisterService(&echoService, nil)
	context.AfterFunc(ctx, server.Stop)
	announce(listener.Addr())
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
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
