// Echo is a server that sends each message back, and a client that sends it one.
//
//	go run ./examples/echo -listen 127.0.0.1:7471
//	go run ./examples/echo -dial 127.0.0.1:7471 hello
//
// With neither flag it runs both, in one process.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/verbena-rdma/verbena/channel"
)

func serve(ctx context.Context, ln *channel.Listener) error {
	for {
		c, err := ln.Accept(ctx)
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			for {
				m, err := c.Recv(ctx)
				if err != nil || c.Send(ctx, m) != nil { // the very buffer that arrived
					return
				}
			}
		}()
	}
}

func ask(ctx context.Context, ep *channel.Endpoint, address, text string, out io.Writer) error {
	c, err := ep.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer c.Close()
	b, err := c.Alloc(ctx, len(text))
	if err != nil {
		return err
	}
	copy(b.Bytes(), text)
	if err := c.Send(ctx, b); err != nil {
		return err
	}
	m, err := c.Recv(ctx)
	if err != nil {
		return err
	}
	defer m.Release()
	_, err = fmt.Fprintf(out, "%s (over %s)\n", m.Bytes(), c.Transport())
	return err
}

func run(ctx context.Context, listen, dial, text string, out io.Writer) error {
	ep, err := channel.Open(nil)
	if err != nil {
		return err
	}
	defer ep.Close()
	if dial != "" {
		return ask(ctx, ep, dial, text, out)
	}
	both := listen == ""
	if both {
		listen = "127.0.0.1:0"
	}
	ln, err := ep.Listen(listen)
	if err != nil {
		return err
	}
	if both {
		go serve(ctx, ln) //nolint:errcheck // it ends when the endpoint closes
		return ask(ctx, ep, ln.Addr().String(), text, out)
	}
	fmt.Fprintln(out, "listening on", ln.Addr())
	return serve(ctx, ln)
}

func main() {
	listen := flag.String("listen", "", "serve at this `address`")
	dial := flag.String("dial", "", "send the arguments to the server at this `address`")
	flag.Parse()
	text := "hello"
	if flag.NArg() > 0 {
		text = strings.Join(flag.Args(), " ")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *listen, *dial, text, os.Stdout)
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(1)
	}
}
