package main

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/rpc"
)

var errRefused = &rpc.Error{Code: 7, Message: "refused"}

func serveCalls(ctx context.Context, p *peer) {
	server := must(rpc.NewServer(nil))
	server.Handle("reverse", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
		p.requireTransport(r.Conn.Transport())
		slices.Reverse(r.Body.Bytes())
		return rpc.Message{Header: slices.Clone(r.Header), Body: r.Body}, nil
	})
	server.Handle("refuse", func(context.Context, *rpc.Request) (rpc.Message, error) {
		return rpc.Message{}, errRefused
	})
	started, cancelled := make(chan struct{}), make(chan struct{})
	server.Handle("hang", func(ctx context.Context, _ *rpc.Request) (rpc.Message, error) {
		_, hasDeadline := ctx.Deadline()
		require(hasDeadline, "the call's deadline did not arrive")
		close(started)
		<-ctx.Done()
		close(cancelled)
		return rpc.Message{}, ctx.Err()
	})

	control, ln := p.accept(ctx), p.listen()
	served := make(chan error)
	go func() { served <- server.Serve(ln) }()
	<-started
	signal(ctx, control, "started")
	<-cancelled
	signal(ctx, control, "cancelled")
	expectEOF(ctx, control)
	check(server.Close())
	requireError(<-served, rpc.ErrServerClosed)
	check(control.Close())
}

func makeCalls(ctx context.Context, p *peer) {
	control := p.dial(ctx)
	client := rpc.NewClient(p.endpoint, p.nextAddress())
	var calls sync.WaitGroup
	for seed, size := range []int{0, 1, 256, 5000, 64 << 10, eagerSize, 1 << 20} {
		calls.Go(func() { callReverse(ctx, client, pattern(seed+1, seed*32), pattern(seed, size)) })
	}
	calls.Wait()

	_, err := client.Call(ctx, "refuse", rpc.Message{})
	requireError(err, errRefused)
	_, err = client.Call(ctx, "absent", rpc.Message{})
	requireError(err, rpc.ErrUnknownMethod)

	hanging, cancel := context.WithTimeout(ctx, time.Hour)
	go func() {
		defer cancel()
		await(ctx, control, "started")
	}()
	_, err = client.Call(hanging, "hang", rpc.Message{})
	requireError(err, context.Canceled)
	await(ctx, control, "cancelled")

	callReverse(ctx, client, nil, []byte("still usable"))
	check(client.Close())
	check(control.Close())
}

func callReverse(ctx context.Context, client *rpc.Client, header, body []byte) {
	reply := must(client.Call(ctx, "reverse", rpc.Message{Header: header, Body: bufferOf(ctx, client, body)}))
	defer reply.Body.Release()
	slices.Reverse(body)
	requireBytes("a reply's header", reply.Header, header)
	requireBytes("a reply", reply.Body.Bytes(), body)
}
