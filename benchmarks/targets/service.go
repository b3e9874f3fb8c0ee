package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"runtime"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/vgrpc"
)

// The service here is called as a real one is: with a deadline, a token and a trace id of its own each time.
const tokenSize = 600

var token = ("Bearer " + strings.Repeat("eyJhbGciOiJSUzI1NiJ9.", tokenSize))[:tokenSize]

var guardedService = grpc.ServiceDesc{
	ServiceName: "targets.Guarded",
	Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			given, trace := metadata.ValueFromIncomingContext(ctx, "authorization"), metadata.ValueFromIncomingContext(ctx, "traceparent")
			if _, bounded := ctx.Deadline(); !bounded || len(given) != 1 || given[0] != token || len(trace) != 1 {
				return nil, status.Error(codes.InvalidArgument, "the deadline, the token or the trace id did not arrive")
			}
			message := new(wrapperspb.BytesValue)
			return message, decode(message)
		},
	}},
}

func guardedCaller(conn grpc.ClientConnInterface, size int) caller {
	requests := sync.Pool{New: func() any { return wrapperspb.Bytes(make([]byte, size)) }}
	return func(ctx context.Context, number uint64) error {
		request, _ := requests.Get().(*wrapperspb.BytesValue)
		defer requests.Put(request)
		binary.LittleEndian.PutUint64(request.Value, number)
		trace := []byte("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")
		hex.Encode(trace[3:], request.Value[:8])
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", token, "traceparent", string(trace))
		var reply wrapperspb.BytesValue
		if err := conn.Invoke(ctx, "/targets.Guarded/Echo", request, &reply); err != nil {
			return err
		}
		if len(reply.Value) != size || binary.LittleEndian.Uint64(reply.Value) != number {
			return fmt.Errorf("call %d got the reply %.16x, of %d bytes", number, reply.Value, len(reply.Value))
		}
		return nil
	}
}

// serviceOnGRPC gives grpc-go its best settings: fixed windows, which spare it its pings, long buffers, and
// workers whose stacks have grown.
func serviceOnGRPC(size int) framework {
	const window, buffer = 16 << 20, 512 << 10
	return framework{
		name: "grpc-go on TCP", replySize: size,
		serve: func(ctx context.Context, announce func(net.Addr)) error {
			server := grpc.NewServer(grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window),
				grpc.ReadBufferSize(buffer), grpc.WriteBufferSize(buffer), grpc.NumStreamWorkers(uint32(32*runtime.GOMAXPROCS(0))))
			server.RegisterService(&guardedService, nil)
			context.AfterFunc(ctx, server.Stop)
			return plainTCP.serve(ctx, announce, server.Serve)
		},
		dial: func(_ context.Context, address string) (caller, func() error, error) {
			conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(window),
				grpc.WithReadBufferSize(buffer), grpc.WithWriteBufferSize(buffer))
			if err != nil {
				return nil, nil, err
			}
			return guardedCaller(conn, size), conn.Close, nil
		},
	}
}

func serviceOnVerbena(transport channel.Transport, size int) framework {
	return framework{
		name: "vgrpc on " + string(transport), replySize: size,
		serve: func(ctx context.Context, announce func(net.Addr)) error {
			ep, err := open(transport)
			if err != nil {
				return err
			}
			defer ep.Close()
			listener, listenErr := ep.Listen(loopback)
			server, err := vgrpc.NewServer(nil)
			if err := cmp.Or(listenErr, err); err != nil {
				return err
			}
			server.RegisterService(&guardedService, nil)
			context.AfterFunc(ctx, server.Stop)
			announce(listener.Addr())
			return server.Serve(listener)
		},
		dial: func(_ context.Context, address string) (caller, func() error, error) {
			ep, err := open(transport)
			if err != nil {
				return nil, nil, err
			}
			conn, err := vgrpc.NewClient(ep, address, nil)
			if err != nil {
				return nil, nil, errors.Join(err, ep.Close())
			}
			return guardedCaller(conn, size), func() error { return errors.Join(conn.Close(), ep.Close()) }, nil
		},
	}
}
