package verbs

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	// eventBacklog is how many events wait for the user before the oldest are dropped.
	eventBacklog = 256
	// eventsPerTurn bounds a turn on the reactor.
	eventsPerTurn = 64
)

// An eventReader is the one reader of a context's async events.
type eventReader struct {
	context driver.Device

	mu      sync.Mutex
	devices map[*Device]struct{}
	broken  bool
}

// readers has the reader of each context in use, by its async descriptor.
var readers struct {
	sync.Mutex
	byFD map[int]*eventReader
}

func (d *Device) watchEvents() error {
	fd := d.context.AsyncFD()
	d.joinReader(fd)
	// The handler may run before Watch returns, so it gets the source through a channel.
	pause := make(chan func(), 1)
	source, err := d.reactor.Watch(fd, func() bool {
		more, broken := d.reader.read()
		if broken {
			select {
			case stop := <-pause:
				stop()
			default:
			}
		}
		return more
	})
	if err != nil {
		d.leaveReader(fd)
		return err
	}
	pause <- source.Pause
	d.Adopt(stageEvents, "async event reader", func() error {
		defer d.leaveReader(fd)
		return source.Close()
	})
	return nil
}

func (d *Device) joinReader(fd int) {
	readers.Lock()
	defer readers.Unlock()
	if d.reader = readers.byFD[fd]; d.reader == nil {
		if readers.byFD == nil {
			readers.byFD = map[int]*eventReader{}
		}
		d.reader = &eventReader{context: d.context, devices: map[*Device]struct{}{}}
		readers.byFD[fd] = d.reader
	}
	d.reader.mu.Lock()
	defer d.reader.mu.Unlock()
	d.reader.devices[d] = struct{}{}
}

func (d *Device) leaveReader(fd int) {
	readers.Lock()
	defer readers.Unlock()
	d.reader.mu.Lock()
	defer d.reader.mu.Unlock()
	if delete(d.reader.devices, d); len(d.reader.devices) == 0 {
		delete(readers.byFD, fd)
	}
}

// ReadEvents handles a turn's worth of the async events that the reactor has not got to yet.
func (d *Device) ReadEvents() { d.reader.read() }

func (r *eventReader) read() (more, broken bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for range eventsPerTurn {
		if r.broken || len(r.devices) == 0 {
			return false, r.broken
		}
		event, ok, err := r.context.NextEvent()
		if err != nil {
			r.broken, event = true, driver.Event{Type: driver.EventDeviceFatal}
		} else if !ok {
			return false, false
		}
		for d := range r.devices {
			d.apply(event)
			d.publish(event)
		}
	}
	return true, r.broken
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
		d.monitor(subject{KindPair, event.QP}).reachLast()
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
