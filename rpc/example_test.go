//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

func Example() {
	ctx := context.Background()
	ep, err := channel.Open(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer ep.Close()

	server, err := rpc.NewServer(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	server.Handle("shout", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
		copy(r.Body.Bytes(), bytes.ToUpper(r.Body.Bytes()))
		return rpc.Message{Body: r.Body}, nil
	})
	ln, err := ep.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go server.Serve(ln) //nolint:errcheck // it returns ErrServerClosed

	client := rpc.NewClient(ep, ln.Addr().String())
	defer client.Close()
	body, err := client.Alloc(ctx, 5)
	if err != nil {
		log.Fatal(err)
	}
	copy(body.Bytes(), "hello")
	reply, err := client.Call(ctx, "shout", rpc.Message{Body: body})
	if err != nil {
		log.Fatal(err)
	}
	defer reply.Body.Release()
	fmt.Printf("%s\n", reply.Body.Bytes())
	// Output: HELLO
}

func ExampleError() {
	errNotFound := &rpc.Error{Code: 1, Message: "not found"} // known to both sides

	ep, err := channel.Open(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer ep.Close()
	server, err := rpc.NewServer(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	server.Handle("get", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
		return rpc.Message{}, fmt.Errorf("key %s: %w", r.Header, errNotFound)
	})
	ln, err := ep.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go server.Serve(ln) //nolint:errcheck // it returns ErrServerClosed

	client := rpc.NewClient(ep, ln.Addr().String())
	defer client.Close()
	_, err = client.Call(context.Background(), "get", rpc.Message{Header: []byte("colour")})
	fmt.Println(err, errors.Is(err, errNotFound))
	// Output: key colour: not found true
}
