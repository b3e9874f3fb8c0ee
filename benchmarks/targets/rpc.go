package main

import (
	"context"
	"encoding/binary"
	"errors"
	"net"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

var rpcOnVerbena = framework{name: "Verbena's rpc", serve: serveRPC, dial: dialRPC}

func serveRPC(ctx context.Context, announce func(net.Addr)) error {
	ep, err := open(channel.SHM)
	if err != nil {
		return err
	}
	defer ep.Close()
	listener, err := ep.Listen(loopback)
	if err != nil {
		return err
	}
	server, err := rpc.NewServer(nil)
	if err != nil {
		return err
	}
	server.Handle("echo", func(_ context.Context, request *rpc.Request) (rpc.Message, error) {
		return rpc.Message{Body: request.Body}, nil
	})
	context.AfterFunc(ctx, func() { server.Close() })
	announce(listener.Addr())
	if err := server.Serve(listener); !errors.Is(err, rpc.ErrServerClosed) {
		return err
	}
	return nil
}

func dialRPC(_ context.Context, address string) (caller, func() error, error) {
	ep, err := open(channel.SHM)
	if err != nil {
		return nil, nil, err
	}
	client := rpc.NewClient(ep, address)
	return func(ctx context.Context, number uint64) error {
		body, err := client.Alloc(ctx, callSize)
		if err != nil {
			return err
		}
		binary.LittleEndian.PutUint64(body.Bytes(), number)
		reply, err := client.Call(ctx, "echo", rpc.Message{Body: body})
		if err != nil {
			return err
		}
		defer reply.Body.Release()
		return checkReply(reply.Body.Bytes(), number)
	}, func() error { return errors.Join(client.Close(), ep.Close()) }, nil
}
