package channel

// CloseWrite ends the messages that this side sends: the peer's Recv returns io.EOF after the last
// of them. Receiving goes on. It does not wait, and is safe to call twice.
func (c *Conn) CloseWrite() error { return c.opError("close", c.session.CloseWrite()) }

// Close wakes every blocked call, drops the messages that were not received, and ends grants and
// futures. It waits, for at most Config.Linger, until the peer's runtime confirms that it has every
// message that Send accepted, so the process may exit as soon as Close returns nil. If the peer
// closed first it returns nil too. Further calls return the same result.
func (c *Conn) Close() error {
	c.session.BeginClose()
	return c.finishClose()
}

func (c *Conn) finishClose() error {
	<-c.session.Done()
	c.ep.forget(c)
	return c.opError("close", c.session.Loss())
}

// discard closes a connection that no user has seen, without a word to the peer.
func (c *Conn) discard(cause error) {
	c.session.Abort(cause)
	_ = c.Close() // it reports the cause
}

// lossOnly drops the error of a Close that lost nothing.
func (c *Conn) lossOnly(err error) error {
	if c.session.Sender.Settled() {
		return nil
	}
	return err
}

// Done returns a channel that is closed when the connection has ended and its queue pair, grants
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
