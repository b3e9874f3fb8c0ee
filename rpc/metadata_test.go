//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// metadataOf returns metadata whose Size is n.
func metadataOf(n int) rpc.Metadata {
	m := rpc.Metadata{{Key: "k", Value: "\x00\xff"}, {}, {Key: "k"}}
	m[2].Value = strings.Repeat("v", n-m.Size())
	return m
}

func TestMetadataTravelsBesideBodiesOfEverySize(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client, long := s.client(), strings.Repeat("m", rpc.MaxLongMethodSize)
		s.Handle(long, func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			assert.Equal(t, long, r.Method)
			return rpc.Message{Header: r.Header, Body: r.Body, Metadata: r.Metadata}, nil
		})
		for _, size := range []int{0, 100, 4096, 32<<10 + 1, 1<<20 + 1} {
			for method, metadata := range map[string]rpc.Metadata{"echo": metadataOf(rpc.MaxMetadataSize), long: metadataOf(200)} {
				body, err := client.Alloc(s.ctx, size)
				require.NoError(t, err)
				fill(body.Bytes(), size)
				want := string(body.Bytes())
				reply, err := client.Call(s.ctx, method, rpc.Message{Header: []byte("h"), Body: body, Metadata: metadata})
				require.NoError(t, err)
				assert.True(t, want == string(reply.Body.Bytes()) && string(reply.Header) == "h")
				if size >= 4096 {
					assert.Zero(t, uintptr(unsafe.Pointer(&reply.Body.Bytes()[0]))%4096)
				}
				reply.Body.Release()
				assert.Equal(t, metadata, reply.Metadata)
				assert.Equal(t, "\x00\xff", reply.Metadata.Get("k"))
			}
		}
	})
}

func TestAFieldThatRepeatsIsSentOnce(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		config := m.config(channel.Config{MaxMessageSize: 2000})
		s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0", nil)
		s.Handle("spoil", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			reply := rpc.Message{Metadata: append(rpc.Metadata{}, r.Metadata...)}
			clear(r.Metadata)
			return reply, nil
		})
		client, token := s.client(), rpc.Field{Key: "token", Value: strings.Repeat("t", 1000)}
		for i := range 20 {
			sent := rpc.Metadata{{Key: "id", Value: strconv.Itoa(i / 2)}, token}[i%2:]
			reply, err := client.Call(s.ctx, "spoil", rpc.Message{Metadata: sent})
			require.NoError(t, err)
			reply.Body.Release()
			require.Equal(t, sent, reply.Metadata)

			s.requireEcho(client)
			_, err = client.Call(s.ctx, "spoil", rpc.Message{Metadata: metadataOf(3000)})
			require.ErrorIs(t, err, channel.ErrTooLarge, "and the server has not noted it")
		}
		assert.Less(t, s.callers.Stats().BytesSent, uint64(3000))
	})
}

func TestAnErrorCarriesDetailsAndMetadata(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		failure, trailer := &rpc.Error{Code: 9, Message: "no", Details: strings.Repeat("\xff", rpc.MaxMetadataSize)}, metadataOf(16<<10)
		s.Handle("fail", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			return rpc.Message{Body: r.Body, Metadata: trailer}, failure
		})
		s.HandleStream("fail", func(context.Context, *rpc.Request, *rpc.Stream) (rpc.Metadata, error) { return trailer, failure })
		client := s.client()
		reply, err := client.Call(s.ctx, "fail", rpc.Message{})
		assert.Equal(t, failure, err)
		assert.Equal(t, rpc.Message{Metadata: trailer}, reply)

		stream := s.open(client, "fail")
		_, err = stream.Recv()
		assert.Equal(t, failure, err)
		got, err := stream.Wait()
		assert.Equal(t, failure, err)
		assert.Equal(t, trailer, got)
	})
}

func TestOversizeMetadataFailsAlone(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client, oversize := s.client(), metadataOf(rpc.MaxMetadataSize+1)
		for name, failure := range map[string]error{"reply": nil, "error": errors.New("no")} {
			s.Handle(name, func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
				return rpc.Message{Body: r.Body, Metadata: oversize}, failure
			})
		}
		s.Handle("details", func(context.Context, *rpc.Request) (rpc.Message, error) {
			return rpc.Message{}, &rpc.Error{Details: strings.Repeat("d", rpc.MaxMetadataSize+1)}
		})
		s.HandleStream("trailer", func(context.Context, *rpc.Request, *rpc.Stream) (rpc.Metadata, error) { return oversize, nil })
		errorOf := func(_ any, err error) error { return err }
		stream := s.open(client, "echo")
		for i, err := range []error{
			errorOf(client.Call(s.ctx, "echo", rpc.Message{Metadata: oversize})),
			errorOf(client.Call(s.ctx, "reply", rpc.Message{})),
			errorOf(client.Call(s.ctx, "error", rpc.Message{})),
			errorOf(client.Call(s.ctx, "details", rpc.Message{})),
			errorOf(client.Open(s.ctx, "echo", oversize)),
			errorOf(s.open(client, "trailer").Recv()),
			stream.Send(rpc.Message{Metadata: oversize}),
		} {
			assert.ErrorIs(t, err, channel.ErrTooLarge, i)
			assert.ErrorContains(t, err, fmt.Sprint("65537 bytes is over the limit of ", rpc.MaxMetadataSize), i)
		}
		s.requireStreamEcho(client, stream, 10)
		assert.EqualValues(t, 1, s.callers.Stats().ConnsOpened)
	})
}

// The raw peers here speak as the first release does.
func TestAFirstReleasePeerGetsNothingNew(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		s.Handle("rich", func(context.Context, *rpc.Request) (rpc.Message, error) {
			return rpc.Message{Metadata: metadataOf(200)}, &rpc.Error{Code: 3, Message: "no", Details: "more"}
		})
		old := s.dialRaw()
		require.NoError(t, old.SendMessage(s.ctx, rawHeader(rawRequest, 0, 0, "rich")))
		reply, err := old.Recv(s.ctx)
		require.NoError(t, err)
		defer reply.Release()
		assert.Equal(t, "R\x01\x03\x01\x00\x00\x00\x00\x03\x00\x00\x00\x00\x00\x00\x00no", string(reply.Header())+string(reply.Bytes()))

		ln, err := s.home.Listen("127.0.0.1:0")
		require.NoError(t, err)
		client := rpc.NewClient(s.callers, ln.Addr().String())
		defer client.Close()
		bulk := goCall(s.ctx, client, "echo", "", 100<<10)
		conn, err := ln.Accept(s.ctx)
		require.NoError(t, err)
		require.NoError(t, conn.SendMessage(s.ctx, rawHeader(rawHello, 4, 1<<20, "")))
		request, err := conn.Recv(s.ctx)
		require.NoError(t, err)
		assert.Equal(t, 100<<10, request.Len(), "no head came first")
		require.NoError(t, conn.SendMessage(s.ctx, rawHeader(rawReply, 0, 0, ""), request))
		require.NoError(t, await(t, bulk))

		_, err = client.Open(s.ctx, "echo", nil)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = client.Call(s.ctx, "echo", rpc.Message{Metadata: metadataOf(200)})
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = client.Call(s.ctx, strings.Repeat("m", rpc.MaxMethodSize+1), rpc.Message{})
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.EqualValues(t, 1, conn.Stats().MessagesReceived)
	})
}
