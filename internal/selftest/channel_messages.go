package selftest

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/rpc"
)

// largestMessage is longer than a credit window usually grows, so it waits for its receiver.
const largestMessage = 5<<20 + 3

// messageSizes lie on both sides of each change in how a message travels: inline, copied, in one
// frame, and by reads.
var messageSizes = []int{
	0, 1, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097, 16 << 10,
	64<<10 - 1, 64 << 10, 64<<10 + 1, 300_001, 1 << 20, largestMessage,
}

func checkMessages(l *link) {
	conn := l.connect()
	for i, size := range messageSizes {
		l.note("sending a message of %d bytes each way", size)
		l.spawn(func() { l.send(conn, i, size) })
		l.recv(conn, i, size)
		l.wait()
	}

	l.note("sending a message with a header")
	header := noise.Bytes(0, channel.MaxHeaderSize)
	l.must(conn.SendMessage(l.ctx, header, l.payload(conn, 0, 5000)))
	m, err := conn.Recv(l.ctx)
	l.must(err)
	defer l.take(m, 0, 5000)
	l.same(m.Header(), header)
}

// checkMessageBatches sends more than a credit window, and more messages than there are receives.
func checkMessageBatches(l *link) {
	const batches, length = 16, 32
	size := func(i int) int { return i * 131 % (64 << (i % 8)) }
	conn := l.connect()
	l.note("sending %d messages each way, %d at a time", batches*length, length)
	l.spawn(func() {
		for first := 0; first < batches*length; first += length {
			var batch [length]buffer.Buffer
			for i := range batch {
				batch[i] = l.payload(conn, first+i, size(first+i))
			}
			_, err := conn.SendBatch(l.ctx, batch[:])
			l.must(err)
		}
	})
	for i := range batches * length {
		l.recv(conn, i, size(i))
	}
}

func (l *link) connectStream() net.Conn {
	l.note("connecting")
	if !l.serving {
		conn, err := l.ep.DialStream(l.ctx, l.announced().String())
		l.must(err)
		return conn
	}
	listener, err := l.ep.ListenStream(l.next.String())
	l.must(err)
	defer context.AfterFunc(l.ctx, func() { listener.Close() })()
	l.announce(listener.Addr())
	conn, err := listener.Accept()
	l.must(err)
	return conn
}

func checkStreams(l *link) {
	const total = 1<<20 + 7
	stream := l.connectStream().(*channel.Stream)
	defer context.AfterFunc(l.ctx, stream.Abort)()
	l.note("streaming %d bytes each way", total)
	l.spawn(func() {
		seed, _ := l.seeds(0)
		for rest, n := noise.Bytes(seed, total), 1; len(rest) > 0; n *= 3 {
			written, err := stream.Write(rest[:min(n, len(rest))])
			l.must(err)
			rest = rest[written:]
		}
		l.must(stream.CloseWrite())
	})
	got, err := io.ReadAll(io.LimitReader(stream, total+1))
	l.must(err)
	l.same(got, l.theirPayload(0, total))
	l.wait()
	l.must(stream.Close())
}

func checkRPC(l *link) {
	const callers = 8
	sizes := []int{0, 64, 4096, 100_000}
	l.note("making calls from %d goroutines", callers)
	l.listen()
	if l.serving {
		server, err := rpc.NewServer(&rpc.ServerConfig{Workers: callers, MaxCalls: callers})
		l.must(err)
		defer server.Close()
		server.Handle("echo", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			return rpc.Message{Body: r.Body}, nil
		})
		l.spawn(func() {
			if err := server.Serve(l.listener); !errors.Is(err, rpc.ErrServerClosed) {
				l.must(err)
			}
		})
		l.meet()
		return
	}
	client := rpc.NewClient(l.ep, l.address)
	defer client.Close()
	for caller := range callers {
		l.spawn(func() {
			for i, size := range sizes {
				number := caller*len(sizes) + i
				reply, err := client.Call(l.ctx, "echo", rpc.Message{Body: l.payload(client, number, size)})
				l.must(err)
				var got []byte
				if !reply.Body.IsZero() {
					got = append(got, reply.Body.Bytes()...)
					reply.Body.Release()
				}
				seed, _ := l.seeds(number)
				l.same(got, noise.Bytes(seed, size))
			}
		})
	}
	l.wait()
	l.meet()
}

func checkConnections(l *link) {
	conns := make([]*channel.Conn, maxConns)
	for i := range conns {
		conns[i] = l.connect()
		l.meet() // so that both ends number them alike
	}
	l.note("sending on %d connections at once", len(conns))
	for i, conn := range conns {
		l.spawn(func() {
			for round, size := range []int{64, 5000} {
				l.send(conn, 2*i+round, size)
				l.recv(conn, 2*i+round, size)
			}
		})
	}
}

func checkClose(l *link) {
	const messages, size = 16, 10_000
	for _, closes := range []bool{l.serving, !l.serving} {
		closed := l.connect()
		l.meet()
		aborted := l.connect()
		l.meet()
		if closes {
			l.note("closing right after sending")
			for i := range messages {
				l.send(closed, i, size)
			}
			l.must(closed.CloseContext(l.ctx))
		} else {
			l.note("receiving from a peer that closes")
			for i := range messages {
				l.recv(closed, i, size)
			}
			l.endsWith(closed, io.EOF)
			l.note("receiving from a peer that aborts")
			l.endsWith(aborted, syscall.ECONNRESET)
		}
		aborted.Abort()
	}
}

func (l *link) endsWith(conn *channel.Conn, want error) {
	m, err := conn.Recv(l.ctx)
	if err == nil {
		m.Release()
	}
	l.failsWith(err, want)
}

func (l *link) failsWith(err, want error) {
	if !errors.Is(err, want) {
		l.failf("the error is %v, and not %v", err, want)
	}
}
