package channel

import "time"

// These make a Conn a member of its endpoint's registry.

func (c *Conn) describe() *identity { return &c.id }

func (c *Conn) idleBuffers() int { return c.session.Buffers.Idle() }

func (c *Conn) tick(limit int, timeout time.Duration) { c.session.Tick(limit, timeout) }

func (c *Conn) cutOff(cause error) { c.session.Abort(cause) }

func (c *Conn) beginClose() (finish func() error) {
	c.session.BeginClose()
	return func() error { return c.lossOnly(c.finishClose()) }
}

// closeInBackground leaves it to the end of the link to take a closing connection off the registry.
func (c *Conn) closeInBackground() {
	c.unattended.Store(true)
	select {
	case <-c.session.Done():
		c.ep.registry.forget(c)
	default:
	}
}

// owner is a connection as its session sees it.
type owner struct{ conn *Conn }

func (o owner) OpError(op string, err error) error { return o.conn.opError(op, err) }

func (o owner) Lost(cause error) {
	if o.conn.established.Load() {
		o.conn.ep.connFailed(&o.conn.id, cause)
	}
}

func (o owner) Freed() {
	if o.conn.unattended.Load() {
		o.conn.ep.registry.forget(o.conn)
	}
}
