// Pingpong bounces messages between two queue pairs. It takes the flags, speaks the protocol and
// prints the output of rdma-core's ibv_rc_pingpong, ibv_uc_pingpong, ibv_ud_pingpong and
// ibv_srq_pingpong, so either end can be one of those.
//
//	pingpong rc|uc|ud|srq [flags]        the server
//	pingpong rc|uc|ud|srq [flags] host   the client
//
// On a host with no RDMA device it uses the soft device.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"time"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout, net.Listen)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "pingpong:", err)
		os.Exit(1)
	}
}

type listenFunc func(network, address string) (net.Listener, error)

func run(ctx context.Context, args []string, out io.Writer, listen listenFunc) (err error) {
	o, err := parse(args)
	if err != nil {
		return err
	}
	p, err := newPlayer(ctx, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.close()) }()
	if err := p.meet(ctx, out, listen); err != nil {
		return err
	}

	start := time.Now()
	if err := p.play(ctx); err != nil {
		return err
	}
	seconds, bytes := time.Since(start).Seconds(), 2*o.size*o.iters
	fmt.Fprintf(out, "%d bytes in %.2f seconds = %.2f Mbit/sec\n", bytes, seconds, float64(bytes)*8/seconds/1e6)
	fmt.Fprintf(out, "%d iters in %.2f seconds = %.2f usec/iter\n", o.iters, seconds, seconds*1e6/float64(o.iters))
	return nil
}
