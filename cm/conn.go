package cm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/qp"
)

// A stage is how far a connection has come. Its text completes "the connection ...".
type stage string

const (
	resolved   stage = "is outgoing and waits for Connect"
	requested  stage = "is incoming and waits for Accept or Reject"
	connecting stage = "is being made"
	connected  stage = "is already made"
)

// A Conn is one end of a connection, or of one that is still to be made. Its methods are safe from
// many goroutines. Close it also after the peer has disconnected.
//
// An idle connection does not notice a host that vanishes. A request on its queue pair does.
type Conn struct {
	manager *Manager
	id      ibverbs.CMID
	steps   chan ibverbs.CMEvent // the events that let set-up go on
	ended   context.Context
	cancel  context.CancelCauseFunc
	close   func() error

	// Set before the user gets the Conn.
	route  ibverbs.CMRoute
	device *device.Device

	mu       sync.Mutex // held to use id, and never while waiting for the peer
	stage    stage
	released bool
	peer     ibverbs.CMParams
	pair     *qp.QP
	config   qp.Config
}

func (m *Manager) newConn(id ibverbs.CMID, start stage) *Conn {
	c := &Conn{manager: m, id: id, stage: start, steps: make(chan ibverbs.CMEvent, 1)}
	c.ended, c.cancel = context.WithCancelCause(context.Background())
	c.close = sync.OnceValue(c.shutDown)
	return c
}

// Device is the device that leads to the peer. The manager owns it.
func (c *Conn) Device() *device.Device { return c.device }

// LocalAddr is this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.route.Local }

// RemoteAddr is the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.route.Remote }

// PrivateData is a copy of what the peer gave to Connect or Accept, padded with zeros. A client has
// it once Connect has succeeded.
func (c *Conn) PrivateData() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes.Clone(c.peer.PrivateData)
}

// Done is closed when the connection ends, from either side. Requests in flight are then flushed.
func (c *Conn) Done() <-chan struct{} { return c.ended.Done() }

// Err is nil until Done is closed, and then says why: for a connection that was made, it matches
// [ErrDisconnected] or net.ErrClosed, or is a [*device.EventError]. It is set before a disconnect
// by the peer flushes any request.
func (c *Conn) Err() error { return context.Cause(c.ended) }

func (c *Conn) handle(event ibverbs.CMEvent) {
	switch event.Type {
	case ibverbs.CMAddrResolved, ibverbs.CMRouteResolved, ibverbs.CMConnectResponse, ibverbs.CMEstablished:
		c.offerStep(event)
	case ibverbs.CMDisconnected:
		// Only a client that is connected can disconnect. If that overtakes its word that it is ready, the
		// kernel reports nothing else, though the client's messages may have arrived.
		c.offerStep(ibverbs.CMEvent{Type: ibverbs.CMEstablished})
	default:
	}
	if err := endOf(event); err != nil {
		c.end(err)
	}
}

func (c *Conn) offerStep(event ibverbs.CMEvent) {
	select {
	case c.steps <- event:
	default: // nobody waits for it
	}
}

// end runs on the reactor, so it leaves to a goroutine what has to wait for the lock.
func (c *Conn) end(cause error) {
	if c.Err() != nil {
		return
	}
	c.cancel(cause)
	c.manager.stoppers.Go(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.released && (c.stage == connecting || c.stage == connected) {
			_ = c.disconnectLocked() // the connection has ended either way, and Err says why
		}
	})
}

// disconnectLocked tells or answers the peer, and flushes the queue pair, which the kernel leaves
// to us.
func (c *Conn) disconnectLocked() error {
	// Modify fails only for a queue pair that its user has closed or reset, with nothing in flight.
	_ = c.pair.Modify(qp.Attr{State: qp.StateError}, qp.AttrState)
	return c.id.Disconnect()
}

// locked runs do, unless the connection has ended.
func (c *Conn) locked(do func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Err(); err != nil {
		return err
	}
	return do()
}

// step runs start and waits for the event that follows from it.
func (c *Conn) step(ctx context.Context, want ibverbs.CMEventType, start func() error) (event ibverbs.CMEvent, err error) {
	if err := c.locked(start); err != nil {
		return event, err
	}
	select {
	case event = <-c.steps:
	case <-ctx.Done():
		return event, ctx.Err()
	case <-c.Done():
		select {
		case event = <-c.steps: // the step succeeded, and the end came after it
		default:
			return event, c.Err()
		}
	}
	if event.Type != want {
		return event, fmt.Errorf("got the event %q in place of %q", event.Type, want)
	}
	return event, nil
}

func (c *Conn) requireLocked(want stage) error {
	if c.stage != want {
		return fmt.Errorf("the connection %s", c.stage)
	}
	return nil
}

// Disconnect ends the connection and waits for the peer's host to confirm that. Requests in flight
// are flushed, so first wait for those that matter. If ctx ends, the disconnect goes on. It
// returns nil if the peer has disconnected already, and matches syscall.ETIMEDOUT if no answer comes.
func (c *Conn) Disconnect(ctx context.Context) error {
	err := c.locked(func() error {
		if err := c.requireLocked(connected); err != nil {
			return err
		}
		return c.disconnectLocked()
	})
	if err == nil {
		select {
		case <-c.Done():
			err = c.Err()
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if errors.Is(err, ErrDisconnected) && !errors.Is(err, syscall.ETIMEDOUT) {
		return nil
	}
	return fmt.Errorf("disconnect from %v: %w", c.route.Remote, err)
}

// Close closes the queue pair, and disconnects, refuses or withdraws, as the case may be, without
// waiting for the peer. It is safe to call twice.
func (c *Conn) Close() error { return c.close() }

func (c *Conn) shutDown() (err error) {
	c.cancel(errConnClosed)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pair != nil {
		err = c.pair.Close()
	}
	c.released = true
	return errors.Join(err, c.manager.release(c.id))
}
