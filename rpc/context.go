package rpc

import (
	"context"
	"sync"
	"time"
)

// A callContext is a handler's context. It makes a channel and a timer only for a handler that asks for
// Done. Unlike a standard context it can be told that its deadline has passed, by the caller's clock.
type callContext struct {
	values     context.Context
	connValues context.Context // from Server.OnConnect, or nil
	deadline   time.Time

	mu     sync.Mutex
	err    error
	signal *endSignal
}

type endSignal struct {
	context.Context
	cancel context.CancelFunc
	timer  *time.Timer
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *callContext) Done() <-chan struct{} { return c.watch().Done() }

// AfterFunc lets package context make a child that needs no goroutine.
func (c *callContext) AfterFunc(f func()) (stop func() bool) {
	return context.AfterFunc(c.watch().Context, f)
}

func (c *callContext) watch() *endSignal {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.signal == nil {
		c.signal = &endSignal{}
		c.signal.Context, c.signal.cancel = context.WithCancel(context.Background())
		if c.errLocked() != nil {
			c.signal.cancel()
		} else if !c.deadline.IsZero() {
			c.signal.timer = time.AfterFunc(time.Until(c.deadline), c.expire)
		}
	}
	return c.signal
}

func (c *callContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.errLocked()
}

func (c *callContext) errLocked() error {
	if c.err == nil && !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.endLocked(context.DeadlineExceeded)
	}
	return c.err
}

func (c *callContext) Value(key any) any {
	if value := c.values.Value(key); value != nil || c.connValues == nil {
		return value
	}
	return c.connValues.Value(key)
}

func (c *callContext) end()    { c.endWith(context.Canceled) }
func (c *callContext) expire() { c.endWith(context.DeadlineExceeded) }

func (c *callContext) endWith(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.endLocked(err)
	}
}

func (c *callContext) endLocked(err error) {
	c.err = err
	if c.signal != nil {
		c.signal.cancel()
		if c.signal.timer != nil {
			c.signal.timer.Stop()
		}
	}
}
