package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/channel"
)

const (
	firstBackoff   = 20 * time.Millisecond
	longestBackoff = 2 * time.Second
	maxDials       = 3 // in one attempt
	helloTimeout   = 10 * time.Second
)

// A connector makes a client's sessions, one when the last is retired.
type connector struct {
	dialer  Dialer
	address string
	meters  *clientMeters
	open    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	current atomic.Pointer[Session]

	mu      sync.Mutex
	attempt *attempt // in progress
	failure error    // of the last attempt
	backoff time.Duration
	retryAt time.Time
}

// An attempt to connect is shared by all who wait for it, and outlives their contexts.
type attempt struct {
	done    chan struct{}
	session *Session
	err     error
}

func (c *connector) init(dialer Dialer, address string, meters *clientMeters) {
	c.dialer, c.address, c.meters = dialer, address, meters
	c.open, c.stop = context.WithCancel(context.Background())
}

func (c *connector) close() {
	c.mu.Lock()
	c.stop()
	c.current.Store(nil)
	c.mu.Unlock()
	c.running.Wait()
}

func (c *connector) session(ctx context.Context, failFast bool) (*Session, error) {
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
	a, failure := c.attempt, c.failure
	if a == nil {
		a = &attempt{done: make(chan struct{})}
		c.attempt = a
		pause := time.Until(c.retryAt)
		c.running.Go(func() { c.run(a, pause) })
	}
	c.mu.Unlock()
	if failure != nil && failFast {
		return nil, failure
	}
	select {
	case <-a.done:
		return a.session, a.err
	case <-ctx.Done():
	}
	if failure != nil {
		return nil, fmt.Errorf("%w; waiting for the next attempt: %w", failure, ctx.Err())
	}
	return nil, ctx.Err()
}

// run makes a connection, and receives its replies until it ends.
func (c *connector) run(a *attempt, pause time.Duration) {
	pprof.SetGoroutineLabels(labels("rpc-client"))
	s, err := c.connect(pause)

	c.mu.Lock()
	switch {
	case c.open.Err() != nil:
		a.err = errClientClosed
	case err != nil:
		c.meters.connectsFailed.Add(1)
		a.err = fmt.Errorf("%w: %w", ErrUnavailable, err)
		c.backoff = min(max(2*c.backoff, firstBackoff), longestBackoff)
		c.retryAt = time.Now().Add(c.backoff - rand.N(c.backoff/4))
	default:
		c.meters.connects.Add(1)
		// The pause also holds for a server that greets and hangs up.
		a.session, c.backoff, c.retryAt = s, 0, time.Now().Add(firstBackoff)
		c.current.Store(s)
	}
	c.attempt, c.failure = nil, a.err
	c.mu.Unlock()
	close(a.done)

	if s != nil {
		s.run()
	}
}

func (c *connector) connect(pause time.Duration) (*Session, error) {
	select {
	case <-time.After(pause):
	case <-c.open.Done():
		return nil, errClientClosed
	}
	for dials := 1; ; dials++ {
		conn, err := c.dialer.Dial(c.open, c.address)
		if err != nil {
			return nil, err
		}
		l, err := c.awaitHello(conn)
		if err == nil {
			return newSession(c.open, conn, l, c.meters), nil
		}
		_ = conn.CloseContext(c.open) // nothing was sent
		// A server that is stopping hangs up without a hello, and its successor may have the address already.
		if dials == maxDials || !errors.Is(err, syscall.ECONNRESET) {
			return nil, err
		}
	}
}

func (c *connector) awaitHello(conn *channel.Conn) (limits, error) {
	ctx, cancel := context.WithTimeout(c.open, helloTimeout)
	defer cancel()
	m, err := conn.Recv(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return limits{}, fmt.Errorf("no rpc server at %s greeted within %v", c.address, helloTimeout)
	} else if err != nil {
		return limits{}, connectionLost(err)
	}
	defer m.Release()
	return parseHello(m.Header())
}
