package completion

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/reactor"
)

// A Device makes completion channels and queues. Any driver.Device is one.
type Device interface {
	CreateCompChannel() (driver.CompChannel, error)
	CreateCQ(driver.CQConfig) (driver.CQ, error)
}

// A Channel is a completion channel that a reactor watches.
type Channel struct {
	device   Device
	events   driver.CompChannel
	source   *reactor.Source
	fdWaiter fdWaiter
	watchdog watchdog
	backlog  atomic.Bool // some queue is owed a turn that no event will announce

	// mu spans fetching an event and counting it on its queue, so that a queue which is being
	// closed knows how many to acknowledge.
	mu     sync.Mutex
	queues map[uint32]*Queue
	tags   [16]uint32
	turns  []*Queue
	closed bool
	broken bool
}

// NewChannel creates a completion channel on device and registers it with r.
func NewChannel(device Device, r *reactor.Reactor) (*Channel, error) {
	events, err := device.CreateCompChannel()
	if err != nil {
		return nil, fmt.Errorf("create completion channel: %w", err)
	}
	ch := &Channel{device: device, events: events, queues: map[uint32]*Queue{}}
	if err := ch.fdWaiter.init(ch); err != nil {
		return nil, errors.Join(err, events.Close())
	}
	if err := ch.watchdog.init(r); err != nil {
		return nil, errors.Join(err, ch.fdWaiter.close(), events.Close())
	}
	ch.mu.Lock() // the first turn needs source
	ch.source, err = r.Watch(events.FD(), ch.serve)
	ch.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, ch.watchdog.close(), ch.fdWaiter.close(), events.Close())
	}
	return ch, nil
}

// serve fetches events, and gives a turn to each queue that raised one or is owed one. Unless it
// reports more, the descriptor has been emptied.
func (ch *Channel) serve() (more bool) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.closed || ch.broken {
		return false
	}
	// A queue is armed again only after its event, so asking for more would cost a read in vain.
	n, err := ch.events.Events(ch.tags[:min(max(len(ch.queues), 1), len(ch.tags))])
	turns := ch.turns[:0]
	for _, tag := range ch.tags[:n] {
		if q := ch.queues[tag]; q != nil {
			q.countEvent()
			turns = append(turns, q)
		}
	}
	if err != nil {
		ch.fail(fmt.Errorf("read completion event: %w", err))
		return false
	}
	if ch.backlog.Load() {
		ch.backlog.Store(false)
		for _, q := range ch.queues {
			if q.owed.Swap(false) {
				turns = append(turns, q)
			}
		}
	}
	for _, q := range turns {
		if q.turn() {
			q.markOwed()
			more = true
		}
	}
	clear(turns)
	ch.turns = turns
	return more || n == len(ch.tags)
}

// resume gives the descriptor back to the reactor, unless it has failed and would be ready for ever.
func (ch *Channel) resume() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if !ch.broken {
		ch.source.Resume()
	}
}

// fail gives up on a descriptor that can no longer be read, as after the device's removal.
func (ch *Channel) fail(err error) {
	ch.broken = true
	ch.source.Pause()
	for _, q := range ch.queues {
		q.mu.Lock()
		q.fail(err)
		q.mu.Unlock()
	}
}

// Close destroys the channel. It fails with EBUSY while the channel has queues, and is safe to
// call twice.
func (ch *Channel) Close() error {
	ch.mu.Lock()
	open, closed := len(ch.queues), ch.closed
	ch.closed = open == 0
	ch.mu.Unlock()
	switch {
	case open > 0:
		return fmt.Errorf("close completion channel: %d completion queues still use it: %w", open, syscall.EBUSY)
	case closed:
		return nil
	}
	return errors.Join(ch.watchdog.close(), ch.source.Close(), ch.fdWaiter.close(), ch.events.Close())
}

var errChannelClosed = fmt.Errorf("completion channel: %w", net.ErrClosed)
