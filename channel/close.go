package channel

import (
	"context"
	"net"
)

// CloseWrite ends the messages that this side sends: the peer's Recv returns io.EOF after the last
// of them. Receiving goes on. It does not wait, and is safe to call twice.
func (c *Conn) CloseWrite() error { return c.opError("close", c.session.CloseWrite()) }

// Close wakes every blocked call, drops the messages that were not received, and ends grants and
// futures. It waits until the peer's runtime confirms that it has every message that Send accepted, so
// the process may exit as soon as Close returns nil. It gives up after Config.Linger without progress.
// If the peer closed first it returns nil too. Further calls return the same result.
func (c *Conn) Close() error {
	c.session.BeginClose()
	return c.finishClose()
}

// CloseContext is Close for a caller that cannot wait for long. If ctx ends first, it aborts the
// connection and returns the context's error.
func (c *Conn) CloseContext(ctx context.Context) error {
	c.session.BeginClose()
	if err := c.abortAfter(ctx); err != nil {
		return err
	}
	return c.finishClose()
}

// abortAfter waits for the end of a connection that is closing, and returns an error if it had to abort it.
func (c *Conn) abortAfter(ctx context.Context) error {
	select {
	case <-c.session.Done():
	case <-ctx.Done():
		if c.Abort(); c.session.Loss() != nil {
			return ctx.Err()
		}
	}
	return nil
}

// Abort closes the connection without waiting for the peer. Messages that Send accepted may be lost, and
// the peer gets syscall.ECONNRESET after those that arrived. It also ends a Close that is waiting, and is
// safe to call twice.
func (c *Conn) Abort() { c.discard(net.ErrClosed) }

func (c *Conn) finishClose() error {
	<-c.session.Done()
	c.ep.registry.forget(c)
	return c.opError("close", c.session.Loss())
}

// discard closes a connection without a word to the peer. That is not worth reporting as a failure.
func (c *Conn) discard(cause error) {
	c.established.Store(false)
	c.session.Abort(cause)
	_ = c.Close() // it reports the cause
}

// lossOnly drops the error of a Close that lost nothing.
func (c *Conn) lossOnly(err error) error {
	if err == nil || c.session.Sender.Settled() {
		return nil
	}
	return err
}

// Done returns a channel that is closed when the connection has ended and its link, grants
// and socket are gone. Messages that had arrived can still be received, and Close is still needed.
func (c *Conn) Done() <-chan struct{} { return c.session.Done() }

// Err is nil until Done is closed, and then says why the connection ended: io.EOF if the peer
// closed it, an error that matches net.ErrClosed if this side did, and otherwise the first cause.
func (c *Conn) Err() error {
	select {
	case <-c.session.Done():
		return c.opError("connection", c.session.Err())
	default:
		return nil
	}
}
