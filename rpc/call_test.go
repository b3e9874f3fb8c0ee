//go:build linux

package rpc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// fill repeats noise whose length is no power of two.
func fill(data []byte, seed int) {
	n, _ := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data[:min(len(data), 4099)])
	for n < len(data) {
		n += copy(data[n:], data[:n])
	}
}

// echoChecked fails the test on a wrong reply, and returns only the errors of the call.
func echoChecked(ctx context.Context, t *testing.T, client *rpc.Client, seed, size int) error {
	body, err := client.Alloc(ctx, size)
	if err != nil {
		return err
	}
	fill(body.Bytes(), seed)
	sum, header := crc32.ChecksumIEEE(body.Bytes()), make([]byte, seed%(rpc.MaxHeaderSize+1))
	fill(header, seed+1)
	reply, err := client.Call(ctx, "echo", rpc.Message{Header: header, Body: body})
	if err != nil {
		return err
	}
	defer reply.Body.Release()
	assert.Equal(t, string(header), string(reply.Header))
	assert.Equal(t, size, reply.Body.Len())
	assert.Equal(t, sum, crc32.ChecksumIEEE(reply.Body.Bytes()))
	return nil
}

func TestBodiesOfEverySizeComeBack(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{MaxBytes: 1 << 20})
		client := s.client()
		for _, size := range []int{0, 1, 256, 257, 4096, 64 << 10, 64<<10 + 1, 1 << 20, 5<<20 + 1} {
			require.NoError(t, echoChecked(s.ctx, t, client, rpc.MaxHeaderSize, size))
		}
	})
}

func TestTheLongestBodyComesBack(t *testing.T) {
	if os.Getenv("VERBENA_TEST_LONG") != "1" {
		t.Skip("needs VERBENA_TEST_LONG=1")
	}
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		require.NoError(t, echoChecked(s.ctx, t, s.client(), 7, channel.MaxMessageSize))
	})
}

func TestBodiesAreNotCopied(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		require.NoError(t, echoChecked(s.ctx, t, client, 9, 32<<10))
		require.NoError(t, echoChecked(s.ctx, t, client, 9, 512<<10))
		assert.Zero(t, s.home.Stats().BytesCopied)
		assert.Zero(t, s.callers.Stats().BytesCopied)
	})
}

func TestEachCallerGetsItsOwnReplyAmongCancellations(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 3, MaxCalls: 8, MaxBytes: 100 << 10})
		client := s.client()
		var callers sync.WaitGroup
		for caller := range 16 {
			callers.Go(func() {
				for i := range 24 {
					size := []int{64, 0, 3000, 64, 70 << 10, 64, 300 << 10}[(caller+i)%7]
					if caller%2 == 0 {
						assert.NoError(t, echoChecked(s.ctx, t, client, caller*100+i, size))
						continue
					}
					ctx, cancel := context.WithTimeout(s.ctx, time.Duration(i*i)*20*time.Microsecond)
					if err := echoChecked(ctx, t, client, caller*100+i, size); err != nil {
						assert.ErrorIs(t, err, context.DeadlineExceeded)
					}
					cancel()
				}
			})
		}
		callers.Wait()
		assert.EqualValues(t, 1, s.callers.Stats().ConnsOpened)
	})
}

func TestRepliesOvertakeASlowCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		slow := goCall(s.ctx, client, "hold", "", 0)
		h := await(t, s.held)
		s.requireEcho(client)
		close(h.free)
		require.NoError(t, await(t, slow))
	})
}

func TestCancellationReachesTheHandler(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1, MaxCalls: 1})
		client := s.client()
		ctx, cancel := context.WithCancel(context.Background())
		done := goCall(ctx, client, "hold", "", 100)
		h := await(t, s.held)
		_, hasDeadline := h.ctx.Deadline()
		assert.False(t, hasDeadline)
		cancel()
		assert.Equal(t, context.Canceled, await(t, done))
		assert.Equal(t, context.Canceled, await(t, h.ended))
		s.requireEcho(client)
		assert.EqualValues(t, 1, s.callers.Stats().ConnsOpened)
	})
}

// promising has a deadline that it does not keep, like a client that froze.
type promising struct {
	context.Context
	deadline time.Time
}

func (p promising) Deadline() (time.Time, bool) { return p.deadline, true }

func TestTheServerKeepsADeadlineByItself(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		s.requireEcho(client)

		deadline := time.Now().Add(time.Hour)
		done := goCall(promising{s.ctx, deadline}, client, "hold", "", 0)
		h := await(t, s.held)
		got, _ := h.ctx.Deadline()
		assert.WithinRange(t, got, deadline, time.Now().Add(time.Hour))
		close(h.free)
		require.NoError(t, await(t, done))

		_, err := call(promising{s.ctx, time.Now().Add(20 * time.Millisecond)}, client, "hold", "", 0)
		assert.Equal(t, context.DeadlineExceeded, err)
		s.requireEcho(client)
	})
}

func TestAHandlersErrorReachesTheCaller(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		missing := &rpc.Error{Code: 404, Message: "missing"}
		s.Handle("coded", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			return rpc.Message{Body: r.Body}, fmt.Errorf("key %s: %w", r.Header, missing)
		})
		s.Handle("wordy", func(context.Context, *rpc.Request) (rpc.Message, error) {
			return rpc.Message{}, errors.New(strings.Repeat("x", 5000))
		})
		client := s.client()

		_, err := call(s.ctx, client, "coded", "k", 10)
		assert.Equal(t, &rpc.Error{Code: 404, Message: "key k: missing"}, err)
		assert.ErrorIs(t, err, missing)
		assert.NotErrorIs(t, err, &rpc.Error{Code: 405})

		_, err = call(s.ctx, client, "wordy", "", 0)
		assert.Equal(t, &rpc.Error{Message: strings.Repeat("x", 1024)}, err)
		assert.NotErrorIs(t, err, &rpc.Error{})

		_, err = call(s.ctx, client, "absent", "", 10)
		assert.ErrorIs(t, err, rpc.ErrUnknownMethod)
		assert.ErrorContains(t, err, `"absent"`)
	})
}

func TestAPanicFailsThatCallAlone(t *testing.T) {
	mistakes := map[string]func(*rpc.Request) buffer.Buffer{
		"panic":      func(*rpc.Request) buffer.Buffer { panic("a secret") },
		"goexit":     func(*rpc.Request) buffer.Buffer { runtime.Goexit(); return buffer.Buffer{} },
		"stale body": func(r *rpc.Request) buffer.Buffer { r.Body.Release(); return r.Body },
	}
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 2})
		client := s.client()
		bystander := goCall(s.ctx, client, "hold", "", 0)
		h := await(t, s.held)
		for name, mistake := range mistakes {
			s.Handle(name, func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
				return rpc.Message{Body: mistake(r)}, nil
			})
			_, err := call(s.ctx, client, name, "", 1000)
			require.ErrorIs(t, err, rpc.ErrPanic, name)
			assert.NotContains(t, err.Error(), "secret")
			assert.Regexp(t, `method="?`+name+`.* stack="goroutine`, await(t, s.logged))
			s.requireEcho(client)
		}
		close(h.free)
		require.NoError(t, await(t, bystander))
	})
}

func TestWhatIsOverALimitFailsAlone(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		config := m.config(channel.Config{MaxMessageSize: 2000})
		s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0", &rpc.ServerConfig{MaxCalls: 1})
		s.Handle("long body", func(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
			body, err := r.Conn.Alloc(ctx, 2001)
			return rpc.Message{Body: body}, err
		})
		s.Handle("long header", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			return rpc.Message{Header: make([]byte, rpc.MaxHeaderSize+1), Body: r.Body}, nil
		})
		client := s.client()
		for _, c := range []struct {
			method       string
			header, body int
			limit        string
		}{
			{"echo", 0, 2001, "limit of 2000"},
			{"long body", 0, 1, "limit of 2000"},
			{"echo", rpc.MaxHeaderSize + 1, 1, "limit of 192"},
			{"long header", 0, 1, "limit of 192"},
		} {
			_, err := call(s.ctx, client, c.method, strings.Repeat("h", c.header), c.body)
			assert.ErrorIs(t, err, channel.ErrTooLarge)
			assert.ErrorContains(t, err, c.limit)
			s.requireEcho(client)
		}
		_, err := call(s.ctx, client, strings.Repeat("m", rpc.MaxLongMethodSize+1), "", 1)
		assert.ErrorContains(t, err, "from 1 to 1024 bytes")
		assert.ErrorIs(t, err, channel.ErrTooLarge)
		_, err = call(s.ctx, client, "", "", 1)
		assert.ErrorIs(t, err, rpc.ErrUnknownMethod)
		_, err = call(s.ctx, client, strings.Repeat("m", rpc.MaxMethodSize), strings.Repeat("h", rpc.MaxHeaderSize), 1)
		assert.ErrorIs(t, err, rpc.ErrUnknownMethod)
		assert.EqualValues(t, 1, s.callers.Stats().ConnsOpened)
	})
}

func TestAHandlerReachesItsCallersGrant(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		s.Handle("add", func(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
			remote, err := r.Conn.OpenGrant(ctx, r.Header)
			if err != nil {
				return rpc.Message{}, err
			}
			f, err := r.Conn.FetchAdd(ctx, remote, 2)
			if err != nil {
				return rpc.Message{}, err
			}
			_, err = f.Wait(s.ctx)
			label, _ := pprof.Label(ctx, "method")
			return rpc.Message{Header: []byte(label)}, err
		})
		client := s.client()
		conn, err := client.Conn(s.ctx)
		require.NoError(t, err)
		counter, err := conn.Alloc(s.ctx, 8)
		require.NoError(t, err)
		defer counter.Release()
		binary.NativeEndian.PutUint64(counter.Bytes(), 40)
		grant, err := conn.Grant(s.ctx, counter, channel.AllowAtomic)
		require.NoError(t, err)
		label, err := call(s.ctx, client, "add", string(grant.Token()), 0)
		require.NoError(t, err)
		require.NoError(t, grant.Revoke())
		assert.EqualValues(t, 42, binary.NativeEndian.Uint64(counter.Bytes()))
		assert.Equal(t, "add", label)
	})
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	for name, config := range map[string]rpc.ServerConfig{
		"Workers": {Workers: -1}, "MaxCalls": {MaxCalls: 1 << 16}, "MaxBytes": {MaxBytes: 1<<30 + 1}, "MaxStreams": {MaxStreams: -1},
	} {
		_, err := rpc.NewServer(&config)
		assert.ErrorContains(t, err, name)
	}
	s := start(t, medium{transport: channel.SHM}, nil)
	assert.PanicsWithError(t, `rpc: method "echo" has a handler already`, func() { s.Handle("echo", s.hold) })
	assert.PanicsWithError(t, `rpc: the handler of method "new" is nil`, func() { s.Handle("new", nil) })
	assert.Panics(t, func() { s.Handle("", s.hold) })
}
