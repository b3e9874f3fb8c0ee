// Command peer checks that two builds of Verbena understand each other.
//
//	peer -transport shm -server path/to/another/peer
//
// The command starts the other build as its server, plays the client of each scenario against it on
// loopback, and fails unless both sides saw exactly what they expected.
//
// dev/test-released compiles this folder against the first release as well as against this
// tree. It may therefore import only the standard library and what that release exported.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"runtime/pprof"
	"time"

	"github.com/verbena-rdma/verbena/channel"
)

// A scenario is one conversation. Its server listens and its client dials, and each side checks
// what it receives. Swapping the builds covers the other direction.
type scenario struct {
	name           string
	server, client func(context.Context, *peer)
}

var scenarios = []scenario{
	{"messages of every size", receiveEverySize, sendEverySize},
	{"packed messages", receiveBatches, sendBatches},
	{"a cancelled large send", ignoreLargeSend, cancelLargeSend},
	{"half-close", answerAfterEOF, halfClose},
	{"close", closeFirst, outliveClose},
	{"streams", echoStream, useStream},
	{"grants", grantMemory, useGrant},
	{"rpc", serveCalls, makeCalls},
}

func main() {
	transport := flag.String("transport", "shm", "the `transport` to use: shm, rdma or tcp")
	server := flag.String("server", "", "the `program` to start as the server; without one, this process is the server")
	limit := flag.Duration("timeout", 2*time.Minute, "the time after which a run counts as hung")
	flag.Parse()
	log.SetFlags(0)
	time.AfterFunc(*limit, func() {
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1) // the message below matters more
		log.Fatalf("not finished after %v", *limit)
	})

	p := &peer{transport: must(channel.ParseTransport(*transport))}
	p.endpoint = must(channel.Open(&channel.Config{Transport: p.transport}))
	if *server == "" {
		runServer(p)
	} else {
		runClient(p, exec.Command(*server, "-transport", *transport, "-timeout", limit.String()))
	}
	check(p.endpoint.Close())
}

func runServer(p *peer) {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // the pipe ends only if the client dies
		os.Exit(1)
	}()
	for _, s := range scenarios {
		log.SetPrefix(fmt.Sprintf("server %s: %s: ", os.Args[0], s.name))
		s.server(context.Background(), p)
	}
}

func runClient(p *peer, server *exec.Cmd) {
	server.Stderr = os.Stderr
	must(server.StdinPipe())
	p.addresses = bufio.NewScanner(must(server.StdoutPipe()))
	check(server.Start())
	for _, s := range scenarios {
		log.SetPrefix(fmt.Sprintf("client %s: %s: ", os.Args[0], s.name))
		s.client(context.Background(), p)
	}
	check(server.Wait())
}

// A peer is one side's endpoint. The server prints each address at which it listens, and the client
// reads them in the same order.
type peer struct {
	endpoint  *channel.Endpoint
	transport channel.Transport
	addresses *bufio.Scanner // the server's output, on the client
}

const loopback = "127.0.0.1:0"

func announce(address net.Addr) { fmt.Println(address) }

func (p *peer) nextAddress() string {
	require(p.addresses.Scan(), "the server has exited")
	return p.addresses.Text()
}

func (p *peer) listen() *channel.Listener {
	ln := must(p.endpoint.Listen(loopback))
	announce(ln.Addr())
	return ln
}

func (p *peer) accept(ctx context.Context) *channel.Conn {
	ln := p.listen()
	c := must(ln.Accept(ctx))
	check(ln.Close())
	p.requireTransport(c.Transport())
	return c
}

func (p *peer) dial(ctx context.Context) *channel.Conn {
	c := must(p.endpoint.Dial(ctx, p.nextAddress()))
	p.requireTransport(c.Transport())
	return c
}

func (p *peer) requireTransport(got channel.Transport) {
	require(got == p.transport, "connected on %s, want %s", got, p.transport)
}
