package channel

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

// A request's id holds its operation, since a failed completion does not. For a send-queue
// request the rest is the low bits of the connection's id and the request's place in the queue;
// for a receive it is the slot.
const (
	idOpShift   = 56
	idConnShift = 32
	idConnMask  = 1<<(idOpShift-idConnShift) - 1
)

func requestID(op driver.Op, conn, number uint32) uint64 {
	return uint64(op)<<idOpShift | uint64(conn&idConnMask)<<idConnShift | uint64(number)
}

func requestOp(id uint64) driver.Op { return driver.Op(id >> idOpShift) }

// Complete routes completions to their connections, under the queue's lock.
func (c *card) Complete(completions []driver.WC) (more bool) {
	var locked *Conn
	for i := range completions {
		wc := &completions[i]
		if conn := c.connOf(wc.QP); conn != locked {
			locked.unlockAfterCompletions()
			if locked = conn; conn != nil {
				conn.mu.Lock()
			}
		}
		if wc.Status != driver.StatusSuccess {
			c.statusErrs[wc.Status]++
		}
		if requestOp(wc.ID) == driver.OpRecv {
			c.receivers.complete(locked, wc)
		} else if locked != nil && uint32(wc.ID>>idConnShift)&idConnMask == locked.id&idConnMask {
			locked.completeRequest(wc) // a queue pair's number may have been another connection's
		}
	}
	locked.unlockAfterCompletions()
	c.receivers.repost(len(completions) == 0)
	return c.serveLines()
}

func (c *Conn) unlockAfterCompletions() {
	if c != nil {
		c.sendq.yielding = true
		c.pump()
		c.sendq.yielding = false
		c.card.lanes.note(c.lane)
		c.unlockAsPoller()
	}
}

func (c *Conn) unlockAsPoller() {
	c.attend = false // the poller attends to the queue when it leaves
	c.mu.Unlock()
}

func (c *card) connOf(qp uint32) *Conn {
	if c.recent == nil || c.recent.qpNum != qp {
		c.recent = c.conns[qp]
	}
	return c.recent
}

// Fail ends the card and its connections, under the queue's lock.
func (c *card) Fail(err error) { c.failOn(refused, err) }

func (c *card) failOn(sign certainty, err error) {
	c.failed.CompareAndSwap(nil, &err)
	c.shard.survey.Invalidate() // a device that is opened again may have other addresses
	for _, conn := range c.conns {
		conn.abortOn(sign, err)
	}
}

// add starts routing to a connection.
func (c *card) add(conn *Conn) error {
	c.queue.Lock()
	defer c.queue.Unlock()
	if err := c.failure(); err != nil {
		return err
	}
	c.conns[conn.qpNum], c.recent = conn, nil
	c.connCount.Store(int32(len(c.conns)))
	return nil
}

// remove stops routing to a connection, before its queue pair's number can be reused.
func (c *card) remove(conn *Conn) {
	c.queue.Lock()
	defer c.queue.Unlock()
	delete(c.conns, conn.qpNum)
	c.connCount.Store(int32(len(c.conns)))
	c.recent = nil
}

// handleEvents is a turn, the reactor's or a teardown's, on the device's async events.
func (c *card) handleEvents() (more bool) {
	c.reading.Lock()
	defer c.reading.Unlock()
	for range 64 {
		event, ok, err := c.device.NextEvent()
		if err != nil {
			c.silence()
			c.retire(fmt.Errorf("device %s: read async event: %w", c.name, err))
		}
		if !ok {
			return false
		}
		c.handleEvent(event)
	}
	return true
}

// silence keeps a descriptor that stays readable from spinning the reactor.
func (c *card) silence() {
	c.setup.Lock() // openCard may not have stored the source yet
	defer c.setup.Unlock()
	c.events.Pause()
}

func (c *card) retire(err error) {
	c.failed.CompareAndSwap(nil, &err)
	c.shard.survey.Invalidate() // a device that is opened again may have other addresses
	if c.ready.Load() {
		c.queue.Lock()
		defer c.queue.Unlock()
		c.failOn(definite, err)
	}
}

func (c *card) handleEvent(event driver.Event) {
	err := &driver.EventError{Device: c.name, Type: event.Type}
	if fabric.ChangesAddresses(event.Type) {
		c.shard.survey.Invalidate()
	}
	switch event.Type {
	case driver.EventDeviceFatal, driver.EventCQError, driver.EventSRQError:
		c.retire(err)
	case driver.EventPortError:
		c.abortWhere(err, func(conn *Conn) bool { return conn.source.port == event.Port })
	case driver.EventGIDChange, driver.EventLIDChange:
		c.abortMoved(event.Port, err)
	case driver.EventQPFatal, driver.EventQPRequestError, driver.EventQPAccessError:
		c.withConn(event.QP, func(conn *Conn) { conn.queuePairFailed(err) })
		return
	case driver.EventLastWQEReached:
		c.withConn(event.QP, (*Conn).reachedLastRequest)
		return
	case driver.EventPortActive:
	default:
		return
	}
	// The reactor runs no user code, and a log handler is that.
	go c.shard.ep.settings.Logger.Info("verbena: device event", "device", c.name, "port", event.Port, "event", event.Type)
}

func (c *card) withConn(qp uint32, visit func(*Conn)) {
	if !c.ready.Load() {
		return
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	if conn := c.connOf(qp); conn != nil {
		visit(conn)
	}
}

func (c *card) abortWhere(err error, affected func(*Conn) bool) {
	if !c.ready.Load() {
		return
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	for _, conn := range c.conns {
		if affected(conn) {
			conn.abort(err)
		}
	}
}

// abortMoved ends the connections whose own address is no longer where their queue pair has it.
func (c *card) abortMoved(port uint8, cause error) {
	attr, err := c.device.Port(port)
	if err != nil {
		return
	}
	table, err := c.device.GIDs(port)
	if err != nil {
		return // heartbeats will find the connections that this affects
	}
	present := map[sourceAddress]bool{}
	for _, entry := range table {
		present[sourceAddress{port, attr.LID, entry.Index, entry.GID}] = true
	}
	c.abortWhere(cause, func(conn *Conn) bool { return conn.source.port == port && !present[conn.source] })
}

// A sourceAddress is the local end of a connection's path.
type sourceAddress struct {
	port  uint8
	lid   uint16
	index int
	gid   driver.GID
}
