package rpc

import (
	"context"
	"sync"
	"time"
)

// A callContext is a handler's context. It makes a standard one, with its channel and timer, only
// for a handler that asks for Done.
type callContext struct {
	values   context.Context
	deadline time.Time

	mu       sync.Mutex
	err      error // until there is a standard context
	standard context.Context
	cancel   context.CancelFunc
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *callContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.standard == nil {
		if c.deadline.IsZero() || c.err == context.Canceled { //nolint:errorlint // it is never wrapped
			c.standard, c.cancel = context.WithCancel(c.values)
		} else {
			c.standard, c.cancel = context.WithDeadline(c.values, c.deadline)
		}
		if c.err != nil {
			c.cancel()
		}
	}
	return c.standard.Done()
}

func (c *callContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.standard != nil {
		return c.standard.Err()
	}
	if c.err == nil && !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.err = context.DeadlineExceeded
	}
	return c.err
}

// Value lets package context find the standard context, so that a child needs no goroutine.
func (c *callContext) Value(key any) any {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.standard != nil {
		return c.standard.Value(key)
	}
	return c.values.Value(key)
}

func (c *callContext) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.standard != nil {
		c.cancel()
	} else if c.err == nil {
		c.err = context.Canceled
	}
}
