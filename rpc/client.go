package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

const (
	firstBackoff   = 20 * time.Millisecond
	longestBackoff = 2 * time.Second
	helloTimeout   = 10 * time.Second
)

var errClientClosed = fmt.Errorf("rpc: the client is closed: %w", net.ErrClosed)

// A Dialer makes a client's connections. A *channel.Endpoint is one, and so is a channel.Dialer.
type Dialer interface {
	Dial(ctx context.Context, address string) (*channel.Conn, error)
}

// A Client calls one server. Its methods are safe from many goroutines.
//
// It connects when a method first needs it to, and again after the connection has ended. A method
// that finds no connection waits for the next attempt, and fails with ErrUnavailable if that does.
// The pause after a failed attempt doubles from 20 ms to 2 s.
type Client struct {
	dialer  Dialer
	address string
	open    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	current atomic.Pointer[session]

	mu      sync.Mutex
	attempt *attempt // in progress
	backoff time.Duration
	retryAt time.Time
}

// An attempt to connect is shared by all who wait for it, and outlives their contexts.
type attempt struct {
	done    chan struct{}
	session *session
	err     error
}

// NewClient returns a client of the server at a host:port address. It does not connect yet.
func NewClient(dialer Dialer, address string) *Client {
	c := &Client{dialer: dialer, address: address}
	c.open, c.stop = context.WithCancel(context.Background())
	return c
}

// Call sends a request and waits for the reply, whose Body the caller releases or sends. It takes
// request.Body, whatever it returns. While the connection has as many calls or bytes in flight as
// the server allows, Call waits its turn.
//
// If ctx ends first, Call returns its error, the handler's context ends too, and the connection
// stays usable. A handler's error comes back as an *Error. If the connection ends, the error says
// why, and the handler may or may not have run: the call is never sent again.
func (c *Client) Call(ctx context.Context, method string, request Message) (Message, error) {
	err := checkMethod(method)
	if err == nil {
		err = request.checkHeader()
	}
	for size := sizeOf(request.Body); err == nil; {
		var s *session
		if s, err = c.session(ctx); err != nil {
			break
		}
		var sl *slot
		if sl, err = s.acquire(ctx, size); sl != nil {
			return s.call(ctx, sl, method, request)
		}
	}
	release(request.Body)
	return Message{}, err
}

// Alloc returns a buffer for a request's body, as channel.Conn.Alloc does. The buffer outlives the
// connection.
func (c *Client) Alloc(ctx context.Context, n int) (buffer.Buffer, error) {
	for {
		s, err := c.session(ctx)
		if err != nil {
			return buffer.Buffer{}, err
		}
		if b, err := s.conn.Alloc(ctx, n); err == nil || !s.retired.Load() {
			return b, err
		}
	}
}

// Conn returns the connection that calls now use, for grants and for what it says about the
// server. Do not send messages on it or receive them. Grants end with their connection, which the
// client closes once a server that shuts down has answered its calls.
func (c *Client) Conn(ctx context.Context) (*channel.Conn, error) {
	s, err := c.session(ctx)
	if err != nil {
		return nil, err
	}
	return s.conn, nil
}

// Close fails the calls in flight with an error that matches net.ErrClosed, which cancels their
// handlers, and waits until the connection is closed. It returns nil, and is safe to call twice.
func (c *Client) Close() error {
	c.mu.Lock()
	c.stop()
	c.current.Store(nil)
	c.mu.Unlock()
	c.running.Wait()
	return nil
}

func (c *Client) session(ctx context.Context) (*session, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if s := c.current.Load(); s != nil && !s.retired.Load() {
		return s, nil
	}
	c.mu.Lock()
	if s := c.current.Load(); s != nil && !s.retired.Load() {
		c.mu.Unlock()
		return s, nil
	}
	if c.open.Err() != nil {
		c.mu.Unlock()
		return nil, errClientClosed
	}
	a := c.attempt
	if a == nil {
		a = &attempt{done: make(chan struct{})}
		c.attempt = a
		pause := time.Until(c.retryAt)
		c.running.Go(func() { c.run(a, pause) })
	}
	c.mu.Unlock()
	select {
	case <-a.done:
		return a.session, a.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// run makes a connection, and receives its replies until it ends.
func (c *Client) run(a *attempt, pause time.Duration) {
	pprof.SetGoroutineLabels(labels("rpc-client"))
	s, err := c.connect(pause)

	c.mu.Lock()
	c.attempt = nil
	switch {
	case c.open.Err() != nil:
		a.err = errClientClosed
	case err != nil:
		a.err = fmt.Errorf("%w: %w", ErrUnavailable, err)
		c.backoff = min(max(2*c.backoff, firstBackoff), longestBackoff)
		c.retryAt = time.Now().Add(c.backoff - rand.N(c.backoff/4))
	default:
		// The pause also holds for a server that greets and hangs up.
		a.session, c.backoff, c.retryAt = s, 0, time.Now().Add(firstBackoff)
		c.current.Store(s)
	}
	c.mu.Unlock()
	close(a.done)

	if s != nil {
		s.run(c.open)
	}
}

func (c *Client) connect(pause time.Duration) (*session, error) {
	select {
	case <-time.After(pause):
	case <-c.open.Done():
		return nil, errClientClosed
	}
	conn, err := c.dialer.Dial(c.open, c.address)
	if err != nil {
		return nil, err
	}
	hello, err := c.awaitHello(conn)
	if err != nil {
		_ = conn.Close() // nothing was sent
		return nil, err
	}
	return newSession(conn, int(hello.slot), int(hello.value)), nil
}

func (c *Client) awaitHello(conn *channel.Conn) (h header, err error) {
	ctx, cancel := context.WithTimeout(c.open, helloTimeout)
	defer cancel()
	m, err := conn.Recv(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return h, fmt.Errorf("no rpc server at %s greeted within %v", c.address, helloTimeout)
	} else if err != nil {
		return h, connectionLost(err)
	}
	defer m.Release()
	if err := h.parse(m.Header()); err != nil {
		return h, err
	}
	if h.kind != kindHello || h.slot == 0 || h.value == 0 || h.value > channel.MaxMessageSize {
		return h, violation("it greeted with kind %d, %d calls and %d bytes", h.kind, h.slot, h.value)
	}
	return h, nil
}

func labels(role string, more ...string) context.Context {
	return pprof.WithLabels(context.Background(), pprof.Labels(append(more, "verbena", role)...))
}
