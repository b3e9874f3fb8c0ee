//go:build linux

//verbena:rdma /rdma

package rpc_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// A medium is a transport, by itself or on the soft device.
type medium struct {
	transport channel.Transport
	soft      bool
}

func (m medium) config(config channel.Config) *channel.Config {
	config.Transport, hooks.Of(&config).SoftDevice = m.transport, m.soft
	config.Disable = testenv.Disable(config.Disable)
	return &config
}

func eachTransport(t *testing.T, test func(t *testing.T, m medium)) {
	run := func(name string, m medium) {
		t.Run(name, func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			test(t, m)
		})
	}
	for _, transport := range verbenatest.Transports() {
		run(string(transport), medium{transport: transport})
		if transport != channel.RDMA {
			run("soft "+string(transport), medium{transport: transport, soft: true})
		}
	}
}

// A service is a running server with the methods "echo" and "hold", as calls and as streams, and an endpoint for clients.
type service struct {
	*rpc.Server
	t             testing.TB
	ctx           context.Context // ends only on a hang
	home, callers *channel.Endpoint
	address       string
	served        chan error
	held          chan *held
	logged        logLines
}

// A held is a call of "hold", whose handler waits for free or for its context.
type held struct {
	ctx   context.Context
	name  string
	free  chan struct{}
	ended chan error // the context's error, as the handler returns
}

type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	select {
	case l <- string(p):
	default:
	}
	return len(p), nil
}

func start(t testing.TB, m medium, config *rpc.ServerConfig) *service {
	open := func() *channel.Endpoint { return verbenatest.Open(t, m.config(channel.Config{})) }
	return startOn(t, open(), open(), "127.0.0.1:0", config)
}

func startOn(t testing.TB, home, callers *channel.Endpoint, address string, config *rpc.ServerConfig) *service {
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	t.Cleanup(cancel)
	s := &service{
		t: t, ctx: ctx, home: home, callers: callers,
		served: make(chan error, 1), held: make(chan *held, 1024), logged: make(logLines, 16),
	}
	settings := rpc.ServerConfig{}
	if config != nil {
		settings = *config
	}
	settings.Logger = slog.New(slog.NewTextHandler(s.logged, nil))
	var err error
	s.Server, err = rpc.NewServer(&settings)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, s.Close())
		assert.NoError(t, s.Shutdown(context.Background()))
	})
	s.Handle("echo", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
		return rpc.Message{Header: r.Header, Body: r.Body, Metadata: r.Metadata}, nil
	})
	s.Handle("hold", s.hold)
	s.HandleStream("echo", echoStream)
	s.HandleStream("hold", func(ctx context.Context, r *rpc.Request, _ *rpc.Stream) (rpc.Metadata, error) {
		_, err := s.hold(ctx, r)
		return nil, err
	})
	ln, err := home.Listen(address)
	require.NoError(t, err)
	s.address = ln.Addr().String()
	go func() { s.served <- s.Serve(ln) }()
	return s
}

func (s *service) hold(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
	h := &held{ctx, string(r.Header), make(chan struct{}), make(chan error, 1)}
	s.held <- h
	select {
	case <-h.free:
	case <-ctx.Done():
	}
	err := ctx.Err()
	h.ended <- err
	return rpc.Message{Header: r.Header}, err
}

func (s *service) client() *rpc.Client {
	client := rpc.NewClient(s.callers, s.address)
	s.t.Cleanup(func() { assert.NoError(s.t, client.Close()) })
	return client
}

// call sends a header and size bytes, and returns the reply's header.
func call(ctx context.Context, client *rpc.Client, method, header string, size int) (string, error) {
	request := rpc.Message{Header: []byte(header)}
	if size > 0 {
		var err error
		if request.Body, err = client.Alloc(ctx, size); err != nil {
			return "", err
		}
	}
	reply, err := client.Call(ctx, method, request)
	if err != nil {
		return "", err
	}
	defer reply.Body.Release()
	return string(reply.Header), nil
}

func goCall(ctx context.Context, client *rpc.Client, method, header string, size int) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := call(ctx, client, method, header, size)
		done <- err
	}()
	return done
}

func (s *service) requireEcho(client *rpc.Client) {
	s.t.Helper()
	got, err := call(s.ctx, client, "echo", "still here", 8)
	require.NoError(s.t, err)
	require.Equal(s.t, "still here", got)
}

// requireSent returns once the client has sent n messages on its connection, and the server's
// device has them.
func (s *service) requireSent(client *rpc.Client, n uint64) {
	s.t.Helper()
	conn, err := client.Conn(s.ctx)
	require.NoError(s.t, err)
	eventually(s.t, func() bool { return conn.Stats().MessagesSent >= n })
	require.NoError(s.t, conn.Flush(s.ctx))
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 2*time.Minute, time.Millisecond)
}

func await[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(2 * time.Minute):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

// briefly is a context for a call that is expected to wait.
func briefly(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}
