//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"io"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

type countKey struct{}

func TestASessionKeepsItsCallsWithItsConnectionsState(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		freed := make(chan int64, 2)
		s.OnConnect(func(ctx context.Context, _ *channel.Conn) context.Context {
			count := new(atomic.Int64)
			context.AfterFunc(ctx, func() { freed <- count.Load() })
			return context.WithValue(ctx, countKey{}, count)
		})
		s.Handle("count", func(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
			if string(r.Header) == "and hang up" {
				assert.NoError(t, r.Conn.Close())
				<-ctx.Done()
			}
			return rpc.Message{Header: strconv.AppendInt(nil, ctx.Value(countKey{}).(*atomic.Int64).Add(1), 10)}, nil
		})
		client := s.client()
		session, err := client.Session(s.ctx)
		require.NoError(t, err)
		for _, want := range []string{"1", "2"} {
			reply, err := session.Call(s.ctx, "count", rpc.Message{})
			require.NoError(t, err)
			assert.Equal(t, want, string(reply.Header))
			reply.Body.Release()
		}
		_, err = session.Call(s.ctx, "count", rpc.Message{Header: []byte("and hang up")})
		require.Error(t, err)
		assert.EqualValues(t, 3, await(t, freed), "the state outlives the last handler")

		got, err := call(s.ctx, client, "count", "", 0)
		require.NoError(t, err)
		assert.Equal(t, "1", got)
		_, err = session.Call(s.ctx, "count", s.noise(client, 1, 10))
		assert.ErrorIs(t, err, rpc.ErrUnavailable, "it does not move to the new connection")
	})
}

func TestStatsCountEveryOutcomeAtBothEnds(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1})
		s.Handle("fail", func(context.Context, *rpc.Request) (rpc.Message, error) { return rpc.Message{}, errors.New("no") })
		client, began := s.client(), time.Now()
		s.requireEcho(client)
		_, _ = call(s.ctx, client, "fail", "", 0)
		_, _ = call(s.ctx, client, "absent", "", 0)
		const wait = 20 * time.Millisecond
		_, _ = call(promising{s.ctx, time.Now().Add(wait)}, client, "hold", "", 0)
		stream := s.open(client, "echo")
		stream.CloseSend()
		_, err := stream.Recv()
		require.Equal(t, io.EOF, err)

		ctx, cancel := context.WithCancel(s.ctx)
		calls := []<-chan error{goCall(ctx, client, "hold", "", 0), goCall(ctx, client, "hold", "", 0)}
		eventually(t, func() bool { return s.Stats().Queued == 1 && s.Stats().BusyWorkers == 1 })
		assert.Equal(t, 2, client.Stats().Calls.InFlight)
		cancel()
		for _, done := range calls {
			require.Equal(t, context.Canceled, await(t, done))
		}
		s.requireEcho(client)

		served, made := s.Stats(), client.Stats()
		counts := func(c rpc.CallStats) [5]uint64 {
			var counted uint64
			var most time.Duration
			for i, n := range c.Latency.Counts {
				counted, most = counted+n, most+time.Duration(n)*c.Latency.Bound(i)
			}
			assert.Equal(t, c.Succeeded+c.Failed+c.Cancelled+c.Expired, counted)
			assert.True(t, c.Latency.Sum < most && c.Latency.Sum+time.Duration(counted)*time.Microsecond >= most/2)
			return [...]uint64{uint64(c.InFlight), c.Succeeded, c.Failed, c.Cancelled, c.Expired}
		}
		assert.Equal(t, [...]uint64{0, 2, 0, 0, 0}, counts(served.Calls["echo"]))
		assert.Equal(t, [...]uint64{0, 0, 1, 0, 0}, counts(served.Calls["fail"]))
		assert.Equal(t, [...]uint64{0, 0, 0, 2, 1}, counts(served.Calls["hold"]))
		assert.Equal(t, [...]uint64{0, 1, 0, 0, 0}, counts(served.Streams["echo"]))
		assert.Equal(t, [...]uint64{0, 2, 2, 2, 1}, counts(made.Calls))
		assert.Equal(t, [...]uint64{0, 1, 0, 0, 0}, counts(made.Streams))
		assert.Equal(t, []int{1, 1, 1, 1}, []int{served.Conns, int(served.UnknownMethods), len(served.Streams), int(made.Connects)})
		assert.WithinRange(t, began.Add(made.Calls.Latency.Sum), began.Add(wait/2), time.Now().Add(time.Since(began)))
	})
}
