package hardware

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/reactor"
)

// eventsPerTurn bounds one call of Read, so that a storm of events cannot hold up the reactor.
const eventsPerTurn = 64

// An EventReader hands a device's async events to a function, in order and one at a time.
type EventReader struct {
	device driver.Device
	handle func(driver.Event)
	fail   func(error)

	mu     sync.Mutex // held while events are handled, so whoever finds none knows that all were
	source *reactor.Source
	ended  bool
}

// WatchEvents has r read the device's events. Fail is called once, if they can no longer be read,
// as after the device's removal. Neither function may block, or call the reader.
func WatchEvents(device driver.Device, r *reactor.Reactor, handle func(driver.Event), fail func(error)) (*EventReader, error) {
	reader := &EventReader{device: device, handle: handle, fail: fail}
	reader.mu.Lock() // the first turn needs source
	defer reader.mu.Unlock()
	var err error
	if reader.source, err = r.Watch(device.AsyncFD(), reader.Read); err != nil {
		return nil, err
	}
	return reader, nil
}

// Read handles the events that the reactor has not got to yet, and reports whether more may wait.
// Call it before blaming a flush on nothing, and before a queue pair's number can be reused.
func (r *EventReader) Read() (more bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for n := 0; n < eventsPerTurn && !r.ended; n++ {
		event, ok, err := r.device.NextEvent()
		switch {
		case err != nil:
			r.ended = true
			r.source.Pause() // epoll would report the failed descriptor for ever
			r.fail(fmt.Errorf("read async event: %w", err))
		case !ok:
			return false
		default:
			r.handle(event)
		}
	}
	return !r.ended
}

// Close stops reading, and waits for a call of the handler that is in progress.
func (r *EventReader) Close() error {
	r.mu.Lock()
	r.ended = true
	r.mu.Unlock()
	return r.source.Close()
}
