//go:build linux

package rpc_test

import (
	"context"
	"io"
	"net"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

type dialFunc func(ctx context.Context, address string) (*channel.Conn, error)

func (f dialFunc) Dial(ctx context.Context, address string) (*channel.Conn, error) {
	return f(ctx, address)
}

func TestShutdownDrains(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1, MaxCalls: 2})
		busy, idle := s.client(), s.client()
		s.requireEcho(idle)
		running := goCall(s.ctx, busy, "hold", "", 0)
		h := await(t, s.held)
		queued := goCall(s.ctx, busy, "echo", "", 1<<20)
		s.requireSent(busy, 2)
		unsent := goCall(s.ctx, busy, "echo", "", 10)

		shutdown := make(chan error, 1)
		go func() { shutdown <- s.Shutdown(s.ctx) }()
		assert.Equal(t, rpc.ErrServerClosed, await(t, s.served))
		assert.ErrorIs(t, await(t, unsent), rpc.ErrUnavailable)
		assert.Empty(t, shutdown)
		close(h.free)
		assert.NoError(t, await(t, running))
		assert.NoError(t, await(t, queued))
		assert.NoError(t, await(t, shutdown))
		assert.Zero(t, s.home.Stats().Conns[m.transport])

		ln, err := s.home.Listen("127.0.0.1:0")
		require.NoError(t, err)
		assert.Equal(t, rpc.ErrServerClosed, s.Serve(ln))
	})
}

func TestShutdownCutsOffWhenItsContextEnds(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		done := goCall(s.ctx, s.client(), "hold", "", 0)
		h := await(t, s.held)
		assert.Equal(t, context.DeadlineExceeded, s.Shutdown(briefly(t)))
		assert.Equal(t, context.Canceled, await(t, h.ended))
		err := await(t, done)
		assert.ErrorIs(t, err, syscall.ECONNRESET)
		assert.NotErrorIs(t, err, io.EOF)
		assert.NotErrorIs(t, err, rpc.ErrUnavailable)
	})
}

func TestAHandlerMayCloseItsServer(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1})
		s.Handle("quit", func(context.Context, *rpc.Request) (rpc.Message, error) { return rpc.Message{}, s.Close() })
		_, err := call(s.ctx, s.client(), "quit", "", 0)
		assert.ErrorIs(t, err, syscall.ECONNRESET)
		assert.NoError(t, s.Shutdown(s.ctx))
	})
}

func TestClosingAClientEndsItsCallsAndTheirHandlers(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{MaxCalls: 1})
		client := s.client()
		running := goCall(s.ctx, client, "hold", "", 10)
		h := await(t, s.held)
		waiting := goCall(s.ctx, client, "echo", "", 10)
		require.NoError(t, client.Close())
		assert.ErrorIs(t, await(t, running), net.ErrClosed)
		assert.ErrorIs(t, await(t, waiting), net.ErrClosed)
		assert.Equal(t, context.Canceled, await(t, h.ended))
		_, err := call(s.ctx, client, "echo", "", 0)
		assert.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestAClientReconnectsAndRepeatsNoCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		var faults verbenatest.Faults
		config := faults.Apply(m.config(channel.Config{}))
		s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0", nil)
		client := s.client()
		lost := goCall(s.ctx, client, "hold", "", 0)
		h := await(t, s.held)
		faults.BreakConns()
		err := await(t, lost)
		require.ErrorContains(t, err, "the connection ended")
		assert.NotErrorIs(t, err, rpc.ErrUnavailable)
		assert.Equal(t, context.Canceled, await(t, h.ended))
		s.requireEcho(client)
		assert.EqualValues(t, 2, s.callers.Stats().ConnsOpened)
		require.NoError(t, s.Shutdown(s.ctx))
		assert.Empty(t, s.held)
	})
}

func TestARollingRestartLosesAndRepeatsNoCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		old := start(t, m, &rpc.ServerConfig{MaxCalls: 4})
		fresh := startOn(t, old.home, old.callers, "127.0.0.1:0", nil)
		var seen sync.Map
		var counts [2]atomic.Int64
		for i, s := range []*service{old, fresh} {
			s.Handle("once", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
				_, repeated := seen.LoadOrStore(string(r.Header), true)
				assert.False(t, repeated)
				counts[i].Add(1)
				return rpc.Message{}, nil
			})
		}
		addresses := []string{old.address, fresh.address}
		client := rpc.NewClient(dialFunc(func(ctx context.Context, _ string) (*channel.Conn, error) {
			address := addresses[0]
			addresses = addresses[1:]
			return old.callers.Dial(ctx, address)
		}), "")
		defer client.Close()
		var calls atomic.Int64
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				for counts[1].Load() < 20 && !t.Failed() {
					_, err := call(old.ctx, client, "once", strconv.FormatInt(calls.Add(1), 10), 16)
					assert.NoError(t, err)
				}
			})
		}
		eventually(t, func() bool { return counts[0].Load() >= 20 })
		assert.NoError(t, old.Shutdown(old.ctx))
		callers.Wait()
		assert.Equal(t, calls.Load(), counts[0].Load()+counts[1].Load())
	})
}

func TestFailedAttemptsBackOff(t *testing.T) {
	s := start(t, medium{transport: channel.SHM}, nil)
	var attempts []time.Time
	client := rpc.NewClient(dialFunc(func(ctx context.Context, address string) (*channel.Conn, error) {
		if attempts = append(attempts, time.Now()); len(attempts) <= 4 {
			return nil, syscall.ECONNREFUSED
		}
		return s.callers.Dial(ctx, address)
	}), s.address)
	defer client.Close()
	for range 4 {
		_, err := call(s.ctx, client, "echo", "", 0)
		assert.ErrorIs(t, err, rpc.ErrUnavailable)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
	s.requireEcho(client)
	require.Len(t, attempts, 5)
	for i := range 4 {
		assert.GreaterOrEqual(t, attempts[i+1].Sub(attempts[i]), 15*time.Millisecond<<i)
	}
}

func TestAStalledDialHoldsNeitherACallNorClose(t *testing.T) {
	verbenatest.CheckLeaks(t)
	client := rpc.NewClient(dialFunc(func(ctx context.Context, _ string) (*channel.Conn, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}), "")
	patient := goCall(t.Context(), client, "echo", "", 0)
	_, err := call(briefly(t), client, "echo", "", 0)
	assert.Equal(t, context.DeadlineExceeded, err)
	require.NoError(t, client.Close())
	assert.ErrorIs(t, await(t, patient), net.ErrClosed)
}

// requireNoReader waits until no server connection has a goroutine. A client must be connected.
func (s *service) requireNoReader() {
	eventually(s.t, func() bool {
		var stacks strings.Builder
		assert.NoError(s.t, pprof.Lookup("goroutine").WriteTo(&stacks, 1))
		assert.Contains(s.t, stacks.String(), `"verbena":"rpc-client"`)
		return !strings.Contains(stacks.String(), `"verbena":"rpc-server"`)
	})
}

func TestAnIdleConnectionHasNoGoroutineOnTheServer(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		clients := []*rpc.Client{s.client(), s.client(), s.client()}
		for range 2 {
			for _, client := range clients {
				s.requireEcho(client)
			}
			s.requireNoReader()
		}
	})
}

func TestServersLeaveNoGoroutine(t *testing.T) {
	verbenatest.CheckLeaks(t)
	config := &channel.Config{Transport: channel.TCP}
	home, callers := verbenatest.Open(t, config), verbenatest.Open(t, config)
	for i := range 100 {
		s := startOn(t, home, callers, "127.0.0.1:0", nil)
		if i%10 < 2 {
			s.requireEcho(s.client())
		}
		if i%2 == 0 {
			require.NoError(t, s.Shutdown(s.ctx))
		} else {
			require.NoError(t, s.Close())
		}
		assert.Equal(t, rpc.ErrServerClosed, await(t, s.served))
	}
}

func TestServeEndsWithItsEndpoint(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		idle := s.client()
		s.requireEcho(idle)
		done := goCall(s.ctx, s.client(), "hold", "", 0)
		h := await(t, s.held)
		s.requireNoReader()
		require.NoError(t, s.home.Close())
		assert.ErrorIs(t, await(t, s.served), net.ErrClosed)
		assert.Error(t, await(t, done))
		assert.Equal(t, context.Canceled, await(t, h.ended))
		assert.NoError(t, s.Shutdown(s.ctx))
	})
}

func TestAHandlerMayCutItsCallerOff(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		conns := make(chan *channel.Conn, 1)
		s.Handle("conn", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			conns <- r.Conn
			return rpc.Message{}, nil
		})
		client := s.client()
		_, err := call(s.ctx, client, "conn", "", 0)
		require.NoError(t, err)
		done := goCall(s.ctx, client, "hold", "", 0)
		h := await(t, s.held)
		s.requireNoReader()
		require.NoError(t, await(t, conns).Close())
		assert.ErrorIs(t, await(t, done), syscall.ECONNRESET)
		assert.Equal(t, context.Canceled, await(t, h.ended))
		assert.NoError(t, s.Shutdown(s.ctx))
	})
}
