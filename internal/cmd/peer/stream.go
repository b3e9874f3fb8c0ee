package main

import (
	"context"
	"io"
	"sync"

	"github.com/verbena-rdma/verbena/channel"
)

// streamWrites are the lengths of the client's writes.
var streamWrites = []int{1, 10, 256, 257, 4096, 64 << 10, 64<<10 + 1, 3, 1<<20 + 5, 300_000, 1}

func streamContents() []byte { return pattern(1, shape{parts: streamWrites}.size()) }

// useStream writes, half-closes, and meanwhile reads the echo and the server's last word.
func useStream(ctx context.Context, p *peer) {
	stream := must(p.endpoint.DialStream(ctx, p.nextAddress())).(*channel.Stream)
	p.requireTransport(stream.Transport())
	var writer sync.WaitGroup
	writer.Go(func() {
		rest := streamContents()
		for _, n := range streamWrites {
			must(stream.Write(rest[:n]))
			rest = rest[n:]
		}
		check(stream.CloseWrite())
	})
	requireBytes("the echo", must(io.ReadAll(stream)), append(streamContents(), "bye"...))
	writer.Wait()
	check(stream.Close())
}

func echoStream(_ context.Context, p *peer) {
	ln := must(p.endpoint.ListenStream(loopback))
	announce(ln.Addr())
	stream := must(ln.Accept()).(*channel.Stream)
	check(ln.Close())
	p.requireTransport(stream.Transport())
	requireBytes("the stream", must(io.ReadAll(io.TeeReader(stream, stream))), streamContents())
	must(stream.Write([]byte("bye")))
	check(stream.Close())
}
