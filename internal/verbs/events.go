package verbs

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
)

// eventBacklog is how many events wait for the user before the oldest are dropped.
const eventBacklog = 256

func (d *Device) watchEvents() (err error) {
	unreadable := func(error) { d.handle(driver.Event{Type: driver.EventDeviceFatal}) }
	if d.eventReader, err = hardware.WatchEvents(d.context, d.reactor, d.handle, unreadable); err != nil {
		return err
	}
	d.Adopt(stageEvents, "async event reader", d.eventReader.Close)
	return nil
}

// ReadEvents handles a turn's worth of the async events that the reactor has not got to yet.
func (d *Device) ReadEvents() { d.eventReader.Read() }

func (d *Device) handle(event driver.Event) {
	d.apply(event)
	d.publish(event)
}

// Events has the async events, and is closed with the device.
func (d *Device) Events() <-chan driver.Event { return d.events }

func (d *Device) publish(event driver.Event) {
	for {
		select {
		case d.events <- event:
			return
		default:
		}
		select {
		case <-d.events:
		default:
		}
	}
}

// apply tells the objects that an event concerns.
func (d *Device) apply(event driver.Event) {
	err := &driver.EventError{Device: d.attr.Name, Type: event.Type}
	switch event.Type {
	case driver.EventQPFatal, driver.EventQPRequestError, driver.EventQPAccessError:
		d.monitor(subject{KindPair, event.QP}).Fail(err)
	case driver.EventLastWQEReached:
		d.monitor(subject{KindPair, event.QP}).reachLastWQE()
	case driver.EventCQError:
		d.monitor(subject{kindCQ, event.Tag}).Fail(err)
	case driver.EventSRQError:
		d.monitor(subject{KindSRQ, event.Tag}).Fail(err)
	case driver.EventDeviceFatal:
		for _, m := range d.allMonitors() {
			m.Fail(err)
		}
	}
}
