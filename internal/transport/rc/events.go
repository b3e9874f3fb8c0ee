package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A sourceAddress is the local end of a link's path.
type sourceAddress struct {
	port  uint8
	lid   uint16
	index int
	gid   driver.GID
}

// handleEvent acts on an async event, on the reactor or on a teardown's goroutine.
func (c *deviceContext) handleEvent(event driver.Event) {
	err := &driver.EventError{Device: c.name, Type: event.Type}
	if fabric.ChangesAddresses(event.Type) {
		c.shard.survey.Invalidate()
	}
	switch event.Type {
	case driver.EventQPFatal, driver.EventQPRequestError, driver.EventQPAccessError:
		c.withLink(event.QP, func(l *Link) { l.queuePairFailed(err) })
		return
	case driver.EventLastWQEReached:
		c.withLink(event.QP, func(l *Link) { c.lastWQEs.Reached(l.lastWQE) })
		return
	case driver.EventSRQLimit:
		if c.ready.Load() && c.slots != nil {
			c.slots.ranLow()
		}
		return
	case driver.EventDeviceFatal, driver.EventCQError, driver.EventSRQError:
		c.retire(err)
	case driver.EventPortError:
		c.portChanged(event.Port, err)
	case driver.EventGIDChange, driver.EventLIDChange:
		c.abortMoved(event.Port, err)
	case driver.EventPortActive:
		c.portChanged(event.Port, nil)
	default:
		return
	}
	// The reactor runs no user code, and a log handler is that.
	go c.shard.owner.config.Logger.Info("verbena: device event", "device", c.name, "port", event.Port, "event", event.Type)
}

func (c *deviceContext) withLink(qp uint32, visit func(*Link)) {
	if c.ready.Load() {
		c.router.with(qp, visit)
	}
}

// portChanged leaves the links of a NIC's port to their retries, which outlast a flap.
func (c *deviceContext) portChanged(port uint8, down error) {
	c.eachLink(func(l *Link) {
		switch {
		case l.source.port != port:
			return
		case down == nil:
			l.failure.portDown.Store(nil)
		case c.transport == wire.RDMA:
			l.failure.notePortDown(down)
		default:
			l.failure.Abort(transport.Definite, down)
		}
		if l.path.PortChanged != nil {
			l.path.PortChanged(down)
		}
	})
}

// abortMoved ends the links whose own address is no longer where their queue pair has it.
func (c *deviceContext) abortMoved(port uint8, cause error) {
	attr, portErr := c.device.Port(port)
	table, tableErr := c.device.GIDs(port)
	present := map[sourceAddress]bool{}
	for _, entry := range table {
		present[sourceAddress{port, attr.LID, entry.Index, entry.GID}] = true
	}
	known := portErr == nil && tableErr == nil // if not, heartbeats will find the links that this affects
	c.eachLink(func(l *Link) {
		if known && l.source.port == port && !present[l.source] {
			l.failure.Abort(transport.Definite, cause)
		}
	})
}
