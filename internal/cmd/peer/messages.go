package main

import (
	"context"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/buffer"
)

const (
	// eagerSize is more than a frame and fits any credit window, and lazySize fits none.
	eagerSize = 200_000
	lazySize  = 5<<20 + 3
)

// A shape is the length of a message's header, and of each buffer that its payload is sent from.
type shape struct {
	header int
	parts  []int
}

// shapes has the sizes round each limit of the protocol: a record of a pack, a frame, the first
// credit window, and an extent.
func shapes() []shape {
	var all []shape
	for _, size := range []int{
		0, 1, 64, 255, 256, 257, 4096, 8193, 64<<10 - 1, 64 << 10, 64<<10 + 1, eagerSize, 256 << 10, 256<<10 + 1, 1<<20 + 1,
	} {
		all = append(all, shape{0, []int{size}}, shape{1, []int{size}}, shape{256, []int{size}})
	}
	return append(all,
		shape{9, nil},
		shape{0, []int{3, 0, 5}},
		shape{7, []int{100, 5000, 1, 30_000}},
		shape{0, []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 4000}},
		shape{7, []int{70_000, 1, 90_000}},
		shape{256, []int{1 << 20, 17, lazySize}},
		shape{0, []int{20 << 20}},
	)
}

func (s shape) size() (n int) {
	for _, part := range s.parts {
		n += part
	}
	return n
}

func sendEverySize(ctx context.Context, p *peer) {
	c := p.dial(ctx)
	for seed, s := range shapes() {
		rest := pattern(seed, s.size())
		var parts []buffer.Buffer
		for _, n := range s.parts {
			parts = append(parts, bufferOf(ctx, c, rest[:n]))
			rest = rest[n:]
		}
		check(c.SendMessage(ctx, pattern(seed+1, s.header), parts...))
	}
	check(c.Close())
}

func receiveEverySize(ctx context.Context, p *peer) {
	c := p.accept(ctx)
	for seed, s := range shapes() {
		expect(ctx, c, pattern(seed+1, s.header), pattern(seed, s.size()))
	}
	expectEOF(ctx, c)
	check(c.Close())
}

// The batches add up to several credit windows, so they arrive only if credit comes back.
const batches, batchSize = 40, 100

func shortMessage(number int) []byte { return pattern(number, number%257) }

func sendBatches(ctx context.Context, p *peer) {
	c := p.dial(ctx)
	for batch := range batches {
		messages := make([]buffer.Buffer, batchSize)
		for i := range messages {
			messages[i] = bufferOf(ctx, c, shortMessage(batch*batchSize+i))
		}
		must(c.SendBatch(ctx, messages))
	}
	check(c.Close())
}

func receiveBatches(ctx context.Context, p *peer) {
	c := p.accept(ctx)
	for number := range batches * batchSize {
		expect(ctx, c, nil, shortMessage(number))
	}
	expectEOF(ctx, c)
	check(c.Close())
}

// cancelLargeSend withdraws a message that the server has seen announced, and then sends others.
func cancelLargeSend(ctx context.Context, p *peer) {
	c, control := p.dial(ctx), p.dial(ctx)
	sending, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		await(ctx, control, "announced")
	}()
	requireError(c.Send(sending, bufferOf(ctx, c, pattern(1, lazySize))), context.Canceled)
	signal(ctx, control, "cancelled")
	signal(ctx, c, "next")
	check(c.Send(ctx, bufferOf(ctx, c, pattern(2, lazySize))))
	check(c.Close())
	check(control.Close())
}

func ignoreLargeSend(ctx context.Context, p *peer) {
	c, control := p.accept(ctx), p.accept(ctx)
	announced := make(chan struct{})
	c.OnReadable(nil, sync.OnceFunc(func() { close(announced) }))
	<-announced
	c.OnReadable(nil, nil)
	signal(ctx, control, "announced")
	await(ctx, control, "cancelled")
	await(ctx, c, "next")
	expect(ctx, c, nil, pattern(2, lazySize))
	expectEOF(ctx, c)
	check(c.Close())
	check(control.Close())
}

func halfClose(ctx context.Context, p *peer) {
	c := p.dial(ctx)
	check(c.SendBytes(ctx, pattern(1, eagerSize)))
	check(c.CloseWrite())
	expect(ctx, c, nil, pattern(2, lazySize))
	expectEOF(ctx, c)
	check(c.Close())
}

func answerAfterEOF(ctx context.Context, p *peer) {
	c := p.accept(ctx)
	expect(ctx, c, nil, pattern(1, eagerSize))
	expectEOF(ctx, c)
	check(c.SendBytes(ctx, pattern(2, lazySize)))
	check(c.Close())
}

// closeFirst shows that Close is confirmed while the peer has yet to receive the messages.
func closeFirst(ctx context.Context, p *peer) {
	c, control := p.accept(ctx), p.accept(ctx)
	signal(ctx, c, "first")
	check(c.SendBytes(ctx, pattern(1, eagerSize)))
	check(c.Close())
	signal(ctx, control, "closed")
	check(control.Close())
}

func outliveClose(ctx context.Context, p *peer) {
	c, control := p.dial(ctx), p.dial(ctx)
	await(ctx, control, "closed")
	await(ctx, c, "first")
	expect(ctx, c, nil, pattern(1, eagerSize))
	expectEOF(ctx, c)
	requireError(c.SendBytes(ctx, []byte("too late")), syscall.EPIPE)
	check(c.Close())
	check(control.Close())
}
