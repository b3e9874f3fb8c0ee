// Blobstore keeps objects in memory, from bytes to hundreds of megabytes, and serves them over rpc.
// Small ones travel as bodies. A client fetches a large one with a one-sided read.
//
//	go run ./examples/blobstore -listen 127.0.0.1:7471
//	go run ./examples/blobstore -dial 127.0.0.1:7471 put KEY FILE
//	go run ./examples/blobstore -dial 127.0.0.1:7471 get KEY FILE
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// serve runs until ctx ends, and then lets the calls in flight finish.
func serve(ctx context.Context, ln *channel.Listener) error {
	server, err := rpc.NewServer(nil)
	if err != nil {
		return err
	}
	blobs := newStore(server)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(ln) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second)
	defer cancel()
	defer blobs.close()
	return errors.Join(err, server.Shutdown(grace))
}

func putFile(ctx context.Context, client *rpc.Client, key, name string) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	blob, err := client.Alloc(ctx, int(info.Size()))
	if err != nil {
		return err
	}
	if _, err := io.ReadFull(file, blob.Bytes()); err != nil {
		blob.Release()
		return err
	}
	return put(ctx, client, key, blob)
}

func getFile(ctx context.Context, client *rpc.Client, key, name string) error {
	blob, _, err := get(ctx, client, key)
	if err != nil {
		return err
	}
	defer blob.Release()
	return os.WriteFile(name, blob.Bytes(), 0o666)
}

func run(ctx context.Context, listen, dial string, args []string) error {
	ep, err := channel.Open(nil)
	if err != nil {
		return err
	}
	defer ep.Close()
	if listen != "" {
		ln, err := ep.Listen(listen)
		if err != nil {
			return err
		}
		fmt.Println("listening on", ln.Addr())
		return serve(ctx, ln)
	}
	if dial == "" || len(args) != 3 || args[0] != "put" && args[0] != "get" {
		return errors.New("usage: blobstore -listen ADDRESS, or blobstore -dial ADDRESS put|get KEY FILE")
	}
	client := rpc.NewClient(ep, dial)
	defer client.Close()
	if args[0] == "put" {
		return putFile(ctx, client, args[1], args[2])
	}
	return getFile(ctx, client, args[1], args[2])
}

func main() {
	listen := flag.String("listen", "", "serve at this `address`")
	dial := flag.String("dial", "", "use the server at this `address`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *listen, *dial, flag.Args())
	stop()
	if err != nil {
		log.Fatal(err)
	}
}
