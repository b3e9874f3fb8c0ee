//go:build linux

package soft

import (
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/track"
)

// A channel's descriptor is an epoll set that holds its own bell and the device's sources. A lone
// channel shares the device's set, which saves a level of nesting on every wake-up.
type channel struct {
	dev      *Device
	set      *epoll.Set
	bell     epoll.Bell
	rung     bool
	draining bool  // Events is running, and will find new events without the bell
	raised   []*cq // one for each event not yet taken
	cqs      int
	item     *track.Item
	closed   bool
}

// CreateCompChannel creates a completion channel.
func (d *Device) CreateCompChannel() (driver.CompChannel, error) {
	if err := d.begin(CallCreateChannel); err != nil {
		return nil, err
	}
	defer d.finish(CallCreateChannel)
	bell, err := epoll.NewBell()
	if err != nil {
		return nil, err
	}
	ch := &channel{dev: d, bell: bell, set: d.set}
	if err := ch.join(); err != nil {
		return nil, errors.Join(err, ch.release())
	}
	d.channels = append(d.channels, ch)
	ch.item = track.Begin("completion channel")
	return ch, nil
}

func (ch *channel) join() error {
	d := ch.dev
	if len(d.channels) > 0 {
		if d.channels[0].set == d.set {
			if err := d.nestSet(); err != nil {
				return err
			}
			ch.set = d.set
		}
		own, err := epoll.New()
		if err != nil {
			return err
		}
		ch.set = own
		if err := own.Add(d.set.FD(), epoll.Readable, noSource); err != nil {
			return err
		}
	}
	return ch.set.Add(int(ch.bell), epoll.Readable, noSource)
}

func (ch *channel) release() error {
	if ch.set != ch.dev.set {
		return errors.Join(ch.set.Close(), ch.bell.Close())
	}
	_ = ch.set.Remove(int(ch.bell)) // fails only if it was never added
	return ch.bell.Close()
}

func (ch *channel) FD() int { return ch.set.FD() }

func (ch *channel) Events(tags []uint32) (int, error) {
	d := ch.dev
	d.mu.Lock()
	defer d.unlock()
	if ch.closed {
		return 0, errClosed
	}
	ch.draining = true
	ch.work()
	ch.draining = false

	n := min(len(tags), len(ch.raised))
	for i, c := range ch.raised[:n] {
		tags[i] = c.tag
		c.unacked++
	}
	ch.raised = slices.Delete(ch.raised, 0, n)
	ch.syncBell()
	if d.faults != nil {
		d.faults.eventsFetched.Add(int64(n))
	}
	return n, nil
}

func (ch *channel) work() {
	d := ch.dev
	more := d.work()
	// An event brings a poll, which does the rest, and perhaps a reply for the acks to ride on.
	pollFollows := len(ch.raised) > 0
	if d.owing && !pollFollows {
		more = d.sendAcks() || more
	}
	if more && (d.sleepers > 0 || !pollFollows && d.budget > 0) {
		d.kick()
	}
}

func (ch *channel) syncBell() {
	switch want := len(ch.raised) > 0; {
	case ch.draining || want == ch.rung:
	case want:
		ch.rung = true
		ch.bell.Ring()
	default:
		ch.rung = false
		ch.bell.Clear()
	}
}

func (ch *channel) Close() error {
	d := ch.dev
	d.mu.Lock()
	defer d.unlock()
	if ch.closed {
		return errClosed
	}
	if ch.cqs > 0 {
		return inUse("completion channel still has %d completion queues", ch.cqs)
	}
	ch.closed = true
	d.channels = slices.DeleteFunc(d.channels, func(other *channel) bool { return other == ch })
	ch.item.End()
	return ch.release()
}
