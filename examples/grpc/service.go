package main

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

type chunk = wrapperspb.BytesValue

// echoService is what protoc would generate for this, with the handlers filled in:
//
//	service Echo {
//	  rpc Once(google.protobuf.BytesValue) returns (google.protobuf.BytesValue);
//	  rpc Each(stream google.protobuf.BytesValue) returns (stream google.protobuf.BytesValue);
//	}
var echoService = grpc.ServiceDesc{
	ServiceName: "Echo",
	Methods:     []grpc.MethodDesc{{MethodName: "Once", Handler: echoOnce}},
	Streams:     []grpc.StreamDesc{{StreamName: "Each", Handler: echoEach, ClientStreams: true, ServerStreams: true}},
}

func echoOnce(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) { //nolint:revive // gRPC's signature
	request := new(chunk)
	return request, decode(request)
}

func echoEach(_ any, stream grpc.ServerStream) error {
	for {
		request := new(chunk)
		if err := stream.RecvMsg(request); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.SendMsg(request); err != nil {
			return err
		}
	}
}
