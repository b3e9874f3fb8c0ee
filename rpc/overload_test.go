//go:build linux

package rpc_test

import (
	"context"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// requireWaits shows that a call stays with its caller.
func (s *service) requireWaits(client *rpc.Client, size int) {
	s.t.Helper()
	before := s.callers.Stats().MessagesSent
	_, err := call(briefly(s.t), client, "echo", "", size)
	require.Equal(s.t, context.DeadlineExceeded, err)
	require.Equal(s.t, before, s.callers.Stats().MessagesSent)
}

func TestCallersWaitBeyondMaxCalls(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{MaxCalls: 2})
		client := s.client()
		calls := []<-chan error{goCall(s.ctx, client, "hold", "", 0), goCall(s.ctx, client, "hold", "", 0)}
		first, second := await(t, s.held), await(t, s.held)
		waiting := goCall(s.ctx, client, "echo", "", 10)
		s.requireWaits(client, 10)
		s.requireEcho(s.client())
		close(first.free)
		require.NoError(t, await(t, waiting))
		close(second.free)
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}

func TestCallersWaitBeyondMaxBytes(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{MaxBytes: 1000})
		client := s.client()
		calls := []<-chan error{goCall(s.ctx, client, "hold", "", 900), goCall(s.ctx, client, "hold", "", 5000)}
		first, second := await(t, s.held), await(t, s.held)
		calls = append(calls, goCall(s.ctx, client, "echo", "", 1001))
		s.requireWaits(client, 101)
		s.requireWaits(client, 1001)
		_, err := call(s.ctx, client, "echo", "", 100)
		require.NoError(t, err, "it fits, and passes the oversize one that waits")
		close(first.free)
		close(second.free)
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}

func TestACancelPassesTheRequestsThatItRelieves(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		const backlog = 24 // of bodies that fill many windows
		config := m.config(channel.Config{Window: 16 << 10})
		s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0",
			&rpc.ServerConfig{Workers: 1, MaxCalls: backlog})
		client := s.client()
		ctx, cancel := context.WithCancel(s.ctx)
		blocker := goCall(ctx, client, "hold", "", 0)
		await(t, s.held)
		var calls []<-chan error
		for range 2 * backlog {
			calls = append(calls, goCall(s.ctx, client, "echo", "", 8<<10))
		}
		s.requireSent(client, backlog)
		cancel()
		assert.Equal(t, context.Canceled, await(t, blocker))
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}

func TestACallCancelledInTheQueueNeverRuns(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1, MaxCalls: 2})
		client := s.client()
		blocker := goCall(s.ctx, client, "hold", "", 0)
		h := await(t, s.held)
		ctx, cancel := context.WithCancel(s.ctx)
		queued := goCall(ctx, client, "hold", "", 500)
		s.requireSent(client, 2)
		cancel()
		assert.Equal(t, context.Canceled, await(t, queued))
		_, err := call(s.ctx, client, "absent", "", 0)
		require.ErrorIs(t, err, rpc.ErrUnknownMethod, "its slot came back with no worker's help")
		close(h.free)
		require.NoError(t, await(t, blocker))
		s.requireEcho(client)
		assert.Empty(t, s.held)
	})
}

func TestConnectionsTakeTurnsAtTheWorkers(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1})
		greedy, modest := s.client(), s.client()
		var calls []<-chan error
		queue := func(client *rpc.Client, name string, n uint64) {
			for range n {
				calls = append(calls, goCall(s.ctx, client, "hold", name, 0))
			}
			s.requireSent(client, n)
			_, err := call(s.ctx, client, "absent", "", 0) // its answer shows that the rest are queued
			require.ErrorIs(t, err, rpc.ErrUnknownMethod)
		}
		queue(greedy, "g", 4)
		first := await(t, s.held) // the order depends on who is queued when the worker starts
		queue(modest, "m", 2)
		assert.Empty(t, s.held, "one worker runs one handler")
		order := first.name
		close(first.free)
		for range calls[1:] {
			h := await(t, s.held)
			assert.Empty(t, s.held, "one worker runs one handler")
			order += h.name
			close(h.free)
		}
		assert.Equal(t, "ggmgmg", order)
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}

func TestAClientThatDoesNotReadHoldsNoWorker(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		const requests, replySize = 20, 300 << 10
		s := start(t, m, &rpc.ServerConfig{Workers: 1, MaxBytes: 2 * replySize})
		ran := make(chan struct{}, requests)
		s.Handle("bulk", func(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
			ran <- struct{}{}
			body, err := r.Conn.Alloc(ctx, replySize)
			return rpc.Message{Body: body}, err
		})
		deaf := s.dialRaw()
		for slot := range requests {
			require.NoError(t, deaf.SendMessage(s.ctx, rawHeader(rawRequest, slot, 0, "bulk")))
		}
		await(t, ran)
		await(t, ran)
		client := s.client()
		for range requests {
			s.requireEcho(client)
		}
		assert.Empty(t, ran, "its unsent replies are bounded")
		for range requests {
			m, err := deaf.Recv(s.ctx)
			require.NoError(t, err)
			assert.Equal(t, replySize, m.Len())
			m.Release()
		}
	})
}

// The only worker sends, awaits a future, and then asks for another handler, which cannot start.
func TestAHandlerThatWaitsForItsOwnFullPoolLocksNothingElse(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1})
		near, far := verbenatest.Connect(t, s.home, s.callers)
		counter, err := far.Alloc(s.ctx, 8)
		require.NoError(t, err)
		defer counter.Release()
		grant, err := far.Grant(s.ctx, counter, channel.AllowAtomic)
		require.NoError(t, err)
		add := func() error {
			remote, err := near.OpenGrant(s.ctx, grant.Token())
			if err != nil {
				return err
			}
			f, err := near.FetchAdd(s.ctx, remote, 1)
			if err == nil {
				_, err = f.Wait(s.ctx)
			}
			return err
		}

		inner, outer := s.client(), s.client()
		nested := make(chan error, 1)
		s.Handle("nest", func(ctx context.Context, _ *rpc.Request) (rpc.Message, error) {
			assert.NoError(t, near.SendBytes(ctx, []byte("sent")))
			assert.NoError(t, add())
			_, err := call(ctx, inner, "echo", "", 0)
			nested <- err
			return rpc.Message{}, err
		})
		s.Handle("panic", func(context.Context, *rpc.Request) (rpc.Message, error) { panic("oh") })
		_, err = call(s.ctx, outer, "panic", "", 0)
		require.ErrorIs(t, err, rpc.ErrPanic)

		stuck := goCall(s.ctx, outer, "nest", "", 0)
		s.requireSent(inner, 1)
		behind := goCall(s.ctx, outer, "hold", "", 0)
		s.requireSent(outer, 3)
		require.NoError(t, add(), "futures still resolve")

		require.NoError(t, s.Close())
		assert.Error(t, await(t, nested))
		for _, done := range []<-chan error{stuck, behind} {
			err := await(t, done)
			assert.Error(t, err)
			assert.NotErrorIs(t, err, net.ErrClosed, "the client is still open")
		}
		assert.Empty(t, s.held)
	})
}

func TestLongPollsFromTwoClientsLeaveWorkersForAThird(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		const workers, polls = 256, 128
		var calls []<-chan error
		for _, client := range []*rpc.Client{s.client(), s.client()} {
			for range polls {
				calls = append(calls, goCall(s.ctx, client, "hold", "", 0))
			}
		}
		eventually(t, func() bool { stats := s.Stats(); return stats.BusyWorkers == workers*7/8 && stats.Queued == workers/8 })
		s.requireEcho(s.client())
		for range calls { // the polls that waited get their turn too
			close(await(t, s.held).free)
		}
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}

func TestACallerLearnsThatItsServerIsDown(t *testing.T) {
	s := start(t, medium{transport: channel.SHM}, nil)
	outcomes := make(chan error, 1)
	client := rpc.NewClient(dialFunc(func(ctx context.Context, address string) (*channel.Conn, error) {
		select {
		case err := <-outcomes:
			if err != nil {
				return nil, err
			}
			return s.callers.Dial(ctx, address)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}), s.address)
	defer client.Close()
	outcomes <- syscall.ECONNREFUSED
	_, err := call(s.ctx, client, "echo", "", 0)
	require.ErrorIs(t, err, rpc.ErrUnavailable)

	_, err = call(briefly(t), client, "echo", "", 0)
	for _, want := range []error{rpc.ErrUnavailable, syscall.ECONNREFUSED, context.DeadlineExceeded} {
		assert.ErrorIs(t, err, want)
	}

	client.SetFailFast(true)
	_, err = call(s.ctx, client, "echo", "", 0) // while the second attempt hangs
	assert.ErrorIs(t, err, rpc.ErrUnavailable)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	outcomes <- nil
	eventually(t, func() bool { return client.Stats().Connects == 1 })
	s.requireEcho(client)
	assert.EqualValues(t, 1, client.Stats().ConnectsFailed)
}

func TestASmallCallPassesBulkThatFillsMaxBytes(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		const maxBytes = 100 << 10
		s := start(t, m, &rpc.ServerConfig{MaxBytes: maxBytes, MaxCalls: 4})
		client := s.client()
		calls := []<-chan error{goCall(s.ctx, client, "hold", "", maxBytes)}
		h := await(t, s.held)
		calls = append(calls, goCall(s.ctx, client, "echo", "", maxBytes))
		s.requireWaits(client, maxBytes/8/4+1)
		_, err := call(s.ctx, client, "echo", "", maxBytes/8/4)
		require.NoError(t, err)
		close(h.free)
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}
