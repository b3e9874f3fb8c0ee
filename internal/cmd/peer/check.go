package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// require ends the process unless ok. It panics, so that the stack shows which check failed.
func require(ok bool, format string, args ...any) {
	if !ok {
		log.Panicf(format, args...)
	}
}

func check(err error) { require(err == nil, "%v", err) }

func must[T any](value T, err error) T {
	check(err)
	return value
}

func requireError(err, want error) { require(errors.Is(err, want), "got error %v, want %v", err, want) }

func requireBytes(what string, got, want []byte) {
	require(len(got) == len(want), "%s has %d bytes, want %d", what, len(got), len(want))
	require(bytes.Equal(got, want), "%s of %d bytes has the wrong contents", what, len(got))
}

// noise has an odd length, so that a pattern repeats at no power of two and a misplaced piece shows.
var noise = func() []byte {
	data := make([]byte, 100_003)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
}()

// pattern returns n bytes that differ for each seed.
func pattern(seed, n int) []byte {
	data := make([]byte, 0, n)
	for from := seed * 7919 % len(noise); len(data) < n; from = 0 {
		data = append(data, noise[from:min(len(noise), from+n-len(data))]...)
	}
	return data
}

// An allocator is a connection or an rpc client.
type allocator interface {
	Alloc(ctx context.Context, n int) (buffer.Buffer, error)
}

func bufferOf(ctx context.Context, from allocator, data []byte) buffer.Buffer {
	b := must(from.Alloc(ctx, len(data)))
	copy(b.Bytes(), data)
	return b
}

func expect(ctx context.Context, c *channel.Conn, header, payload []byte) {
	m := must(c.Recv(ctx))
	defer m.Release()
	requireBytes("a header", m.Header(), header)
	requireBytes("a message", m.Bytes(), payload)
}

func expectEOF(ctx context.Context, c *channel.Conn) {
	_, err := c.Recv(ctx)
	requireError(err, io.EOF)
}

// signal and await order the steps of the two sides.
func signal(ctx context.Context, c *channel.Conn, word string) { check(c.SendBytes(ctx, []byte(word))) }
func await(ctx context.Context, c *channel.Conn, word string)  { expect(ctx, c, nil, []byte(word)) }
