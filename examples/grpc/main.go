// Grpc moves a gRPC service and its client to Verbena. Three lines differ from a program on grpc-go, and a
// comment beside each has the old one. The service and the calls are unchanged.
//
//	go run -C examples/grpc . -size 268435456
//
// The client makes a unary call, and then has that many bytes echoed on a stream and checks them.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"math/rand/v2"
	"os"

	"google.golang.org/grpc"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/vgrpc"
)

func run(ctx context.Context, size int64, out io.Writer) error {
	ep, err := channel.Open(nil)
	if err != nil {
		return err
	}
	defer ep.Close()

	ln, err := ep.Listen("127.0.0.1:0") // net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server, err := vgrpc.NewServer(nil) // grpc.NewServer()
	if err != nil {
		return err
	}
	server.RegisterService(&echoService, nil)
	go server.Serve(ln) //nolint:errcheck // it ends with Stop
	defer server.Stop()

	conn, err := vgrpc.NewClient(ep, ln.Addr().String(), nil) // grpc.NewClient(ln.Addr().String(), credentials)
	if err != nil {
		return err
	}
	defer conn.Close()

	var reply chunk
	if err := conn.Invoke(ctx, "/Echo/Once", &chunk{Value: []byte("hello")}, &reply); err != nil {
		return err
	}
	fmt.Fprintf(out, "unary over %s: %s\n", conn.Servers()[0].Transport, reply.GetValue())
	return echoStream(ctx, conn, size, out)
}

func echoStream(ctx context.Context, conn grpc.ClientConnInterface, size int64, out io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := conn.NewStream(ctx, &echoService.Streams[0], "/Echo/Each")
	if err != nil {
		return err
	}
	sent := make(chan uint32, 1)
	go func() { sent <- sendNoise(stream, size) }()

	var received int64
	var sum uint32
	for {
		var reply chunk
		if err := stream.RecvMsg(&reply); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		received += int64(len(reply.GetValue()))
		sum = crc32.Update(sum, crc32.IEEETable, reply.GetValue())
	}
	if want := <-sent; received != size || sum != want {
		return fmt.Errorf("got %d bytes with CRC %08x, want %d with %08x", received, sum, size, want)
	}
	_, err = fmt.Fprintf(out, "stream: %d bytes each way, with CRC %08x\n", received, sum)
	return err
}

// sendNoise returns the checksum of what it sent. RecvMsg reports a stream's errors.
func sendNoise(stream grpc.ClientStream, size int64) (sum uint32) {
	noise := rand.NewChaCha8([32]byte{})
	for size > 0 {
		data := make([]byte, min(size, 256<<10))
		_, _ = noise.Read(data)
		sum, size = crc32.Update(sum, crc32.IEEETable, data), size-int64(len(data))
		if stream.SendMsg(&chunk{Value: data}) != nil {
			break
		}
	}
	_ = stream.CloseSend()
	return sum
}

func main() {
	size := flag.Int64("size", 16<<20, "how many `bytes` to send each way")
	flag.Parse()
	if err := run(context.Background(), *size, os.Stdout); err != nil {
		log.Fatal(err)
	}
}
