//go:build linux

package rpc_test

import (
	"context"
	"io"
	"math"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// A valve is a proxy for one connection. In one direction it passes only as many bytes as it is told to.
type valve struct {
	allow  chan int64
	passed chan struct{} // each time that those have
}

// behindValve returns a client whose requests, or else whose replies, go through a valve.
func behindValve(t *testing.T, onRequests bool) (*service, *rpc.Client, *valve) {
	verbenatest.CheckLeaks(t)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	// A credit window that is left to grow may not have done so, and would then hold messages up before the valve.
	config := medium{transport: channel.TCP}.config(channel.Config{Window: 4 << 20})
	s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0", &rpc.ServerConfig{MaxBytes: 16 << 20})
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	v := &valve{make(chan int64, 4), make(chan struct{}, 4)}
	running.Go(func() {
		defer ln.Close()
		from, err := ln.Accept()
		to, dialErr := net.Dial("tcp", s.address)
		if !assert.NoError(t, err) || !assert.NoError(t, dialErr) {
			return
		}
		if !onRequests {
			from, to = to, from
		}
		running.Go(func() { _, _ = io.Copy(from, to); _ = from.Close() })
		for n := range v.allow {
			_, _ = io.CopyN(to, from, n)
			v.passed <- struct{}{}
		}
		_, _ = io.Copy(to, from)
		_ = to.Close()
	})
	client := rpc.NewClient(s.callers, ln.Addr().String())
	t.Cleanup(func() {
		close(v.allow)
		assert.NoError(t, client.Close())
	})
	return s, client, v
}

func TestADeadlineCountsFromTheCallHoweverLongItsBodyTakes(t *testing.T) {
	s, client, v := behindValve(t, true)
	v.allow <- 64 << 10
	began := time.Now()
	deadline := began.Add(time.Hour)
	done := goCall(promising{s.ctx, deadline}, client, "hold", "", 2<<20)
	await(t, v.passed) // so the server has asked for the body
	underWay := time.Since(began)
	time.Sleep(underWay) // which is the link's slowness
	v.allow <- math.MaxInt64
	h := await(t, s.held)
	got, _ := h.ctx.Deadline()
	assert.WithinRange(t, got, deadline, deadline.Add(underWay))
	close(h.free)
	require.NoError(t, await(t, done))
}

func TestAHandlersContextExpiresWithItsCallers(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		conn := s.dialRaw()
		require.NoError(t, conn.SendMessage(s.ctx, rawHeader(rawRequest, 0, uint64(time.Hour), "hold")))
		h := await(t, s.held)
		child, cancel := context.WithCancel(h.ctx)
		defer cancel()
		expired := rawHeader(rawCancel, 0, 0, "")
		expired[3] = 4
		require.NoError(t, conn.SendMessage(s.ctx, expired))
		assert.Equal(t, context.DeadlineExceeded, await(t, h.ended))
		await(t, child.Done())
		assert.Equal(t, context.DeadlineExceeded, child.Err())
	})
}

func TestASmallCallWaitsForOneSliceOfBulkAtMost(t *testing.T) {
	const total, slice, framing, smallSize = 16 << 20, 1 << 20, 16 << 10, 1
	for name, c := range map[string]struct {
		size       int
		onRequests bool
	}{"a long request": {total, true}, "a long reply": {total, false}, "many requests": {200 << 10, true}, "many replies": {200 << 10, false}} {
		t.Run(name, func(t *testing.T) {
			s, client, v := behindValve(t, c.onRequests)
			s.Handle("bulk", func(ctx context.Context, r *rpc.Request) (reply rpc.Message, err error) {
				if !c.onRequests {
					reply.Body, err = r.Conn.Alloc(ctx, c.size)
				}
				return reply, err
			})
			v.allow <- total / 2
			var bulk []<-chan error
			for range total / c.size {
				size := 0
				if c.onRequests {
					size = c.size
				}
				bulk = append(bulk, goCall(s.ctx, client, "bulk", "", size))
			}
			await(t, v.passed)

			small := goCall(s.ctx, client, "echo", "", smallSize)
			sender := map[bool]*channel.Endpoint{true: s.callers, false: s.home}[c.onRequests]
			eventually(t, func() bool { return sender.Stats().BytesSent%2 == smallSize }) // every other payload is even
			v.allow <- slice + framing
			require.NoError(t, await(t, small))
			v.allow <- math.MaxInt64
			for _, done := range bulk {
				require.NoError(t, await(t, done))
			}
		})
	}
}

func TestTheReplyToACallThatWasGivenUpIsWithdrawn(t *testing.T) {
	s, client, v := behindValve(t, false)
	const size = 32 << 20
	s.Handle("bulk", func(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
		body, err := r.Conn.Alloc(ctx, size)
		return rpc.Message{Body: body}, err
	})
	v.allow <- 1 << 20
	ctx, cancel := context.WithCancel(s.ctx)
	done := goCall(ctx, client, "bulk", "", 0)
	await(t, v.passed)
	cancel()
	require.Equal(t, context.Canceled, await(t, done))
	eventually(t, func() bool { return s.callers.Stats().MessagesSent == 2 })
	behind := goCall(s.ctx, client, "absent", "", 0)
	eventually(t, func() bool { return s.Stats().UnknownMethods == 1 }) // so the cancel has been handled
	v.allow <- math.MaxInt64
	require.ErrorIs(t, await(t, behind), rpc.ErrUnknownMethod)
	s.requireEcho(client)
	assert.Less(t, s.callers.Stats().BytesReceived, uint64(size))
}
