//go:build linux

package soft

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

const (
	socketEvents = epoll.Readable | epoll.PeerClosed | epoll.Edge
	// pollerAbsence is how long the sockets go unpolled before the channel's watcher may take them back.
	// A timer brings it within twice that.
	pollerAbsence = 5 * time.Millisecond
)

// A socketSet watches the sockets of a context's streams. A socket cannot ring only for a reader
// that sleeps, as a ring does, and would wake the channel's watcher for every packet that a poll is
// about to find. So the sockets are one member of the device's set, which can be muted.
type socketSet struct {
	set        *epoll.Set    // nil until the first stream starts
	wires      []*socketWire // by descriptor
	lastPoll   time.Duration
	mutedUntil time.Duration // or 0
	timer      int           // is set for that
}

func (d *Device) openSocketSet() error {
	set, err := epoll.New()
	if err != nil {
		return err
	}
	timer, err := d.openTimer(d.unmuteSockets)
	if err != nil {
		return errors.Join(err, set.Close())
	}
	if err := d.watch(set.FD(), epoll.Readable, func(epoll.Events) { d.checkSockets() }); err != nil {
		d.discard(timer)
		return errors.Join(err, set.Close())
	}
	d.streams.sockets = socketSet{set: set, timer: timer}
	return nil
}

func (s *socketSet) close() error {
	if s.set == nil {
		return nil
	}
	return errors.Join(s.set.Close(), unix.Close(s.timer))
}

func (d *Device) watchSocket(fd int, w *socketWire) error {
	s := &d.streams.sockets
	if s.set == nil {
		if err := d.openSocketSet(); err != nil {
			return err
		}
	}
	if err := s.set.Add(fd, socketEvents, uint64(fd)); err != nil {
		return err
	}
	s.wires = append(s.wires, make([]*socketWire, max(0, fd+1-len(s.wires)))...)
	s.wires[fd] = w
	return nil
}

func (s *socketSet) rewatch(fd int, events epoll.Events) error {
	return s.set.Modify(fd, events, uint64(fd))
}

// discard stops watching fd and closes it.
func (s *socketSet) discard(fd int) {
	s.wires[fd] = nil
	_ = s.set.Remove(fd) // fails only for a descriptor that is not in the set
	_ = unix.Close(fd)   // Linux releases it even if this fails
}

// checkSockets handles the sockets that are ready.
func (d *Device) checkSockets() {
	s := &d.streams.sockets
	var ready [epoll.MaxReady]epoll.Ready
	n, _ := s.set.Poll(ready[:]) // fails only for a closed set
	for _, r := range ready[:n] {
		s.wires[r.Token].ready(r.Events)
	}
	if n == len(ready) && !d.socketsMuted() {
		d.announceSockets(epoll.Readable) // a watcher of edges needs a new one for the rest
	}
}

// pollSockets is a poll's look at the sockets, which keeps them muted.
func (d *Device) pollSockets(now time.Duration) {
	s := &d.streams.sockets
	if s.lastPoll = now; d.socketsMuted() && s.mutedUntil-now < pollerAbsence {
		d.muteUntil(now + 2*pollerAbsence)
	}
	d.checkSockets()
}

func (d *Device) socketsMuted() bool { return d.streams.sockets.mutedUntil != 0 }

func (d *Device) muteUntil(deadline time.Duration) {
	s := &d.streams.sockets
	s.mutedUntil = deadline
	d.setTimer(s.timer, deadline)
}

func (d *Device) unmuteSockets() {
	if d.socketsMuted() {
		d.muteUntil(0)
		d.announceSockets(epoll.Readable)
	}
}

// announceSockets sets what the device's set reports of them. That includes what is ready already.
func (d *Device) announceSockets(events epoll.Events) {
	_ = d.rewatch(d.streams.sockets.set.FD(), events) // cannot fail for a member of the set
}

// leaveToPolls is the turn of a channel's watcher if the sockets are being polled and nobody sleeps,
// and reports whether that is so. It reads nothing, which would use up the receives ahead of the
// poller, and send acks that replies could carry.
func (d *Device) leaveToPolls() bool {
	lastPoll := d.streams.sockets.lastPoll
	if d.sleepers > 0 || d.streams.running == 0 || d.now()-lastPoll >= pollerAbsence {
		d.unmuteSockets()
		return false
	}
	if !d.socketsMuted() {
		d.muteUntil(lastPoll + 2*pollerAbsence)
		d.announceSockets(0)
	}
	d.check()
	d.transmitHot()
	return true
}
