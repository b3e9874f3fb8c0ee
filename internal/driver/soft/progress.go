//go:build linux

package soft

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

const (
	// The most bytes that one link moves in each direction in a poll, and sends in a post.
	pollBytes = 256 << 10
	postBytes = 1<<20 + pollBytes
	// The most receives that a call other than Poll completes.
	receivesUnpolled = 16

	// A poll looks at the descriptors no more often than this.
	checkInterval = 5 * time.Microsecond
	// A ring that carries nothing between two sweeps goes cold.
	sweepInterval = time.Millisecond
	// One poll in so many takes a receive even if it has no room to return it.
	receiveEvery = 16
)

// progress is the state of the work that the device does on its callers' time.
type progress struct {
	hot    []*link // scanned by every poll; all other links announce themselves through set
	cursor int     // where the scan starts
	cooled bool    // hot holds links that have left it

	// sleepers counts the CQs that are armed and those never polled, or is 1 if there is no CQ. While
	// it is not 0, peers must ring the doorbell.
	sleepers  int
	budget    int  // receives that this call may still complete
	moved     bool // this call moved a packet
	owing     bool // some link has deferred acks
	unsettled bool // unlock has work to do

	polls                int
	lastCheck, lastSweep time.Duration
	epoch                time.Time

	set     *epoll.Set
	sources map[int]source // by descriptor
	bell    epoll.Bell     // in set; rung for work that nothing else would announce
	kicked  bool
}

// A source is a member of the epoll set. Ready must tolerate being called for nothing.
type source struct {
	events epoll.Events
	ready  func(epoll.Events)
}

func (d *Device) now() time.Duration { return time.Since(d.epoch) }

func (d *Device) watch(fd int, events epoll.Events, ready func(epoll.Events)) error {
	if err := d.set.Add(fd, events|epoll.Edge, uint64(fd)); err != nil {
		return err
	}
	if d.sources == nil {
		d.sources = make(map[int]source)
	}
	d.sources[fd] = source{events | epoll.Edge, ready}
	return nil
}

func (d *Device) rewatch(fd int, events epoll.Events) error {
	d.sources[fd] = source{events | epoll.Edge, d.sources[fd].ready}
	return d.set.Modify(fd, events|epoll.Edge, uint64(fd))
}

func (d *Device) unwatch(fd int) {
	if _, ok := d.sources[fd]; ok {
		delete(d.sources, fd)
		_ = d.set.Remove(fd) // fails only for a descriptor that is not in the set
	}
}

// discard stops watching fd and closes it. Linux releases a descriptor even if close fails.
func (d *Device) discard(fd int) {
	d.unwatch(fd)
	_ = unix.Close(fd)
}

// nestSet moves the sources to a new set inside the present one, which is left to the channel that
// has been sharing it.
func (d *Device) nestSet() error {
	inner, err := epoll.New()
	if err != nil {
		return err
	}
	for fd, s := range d.sources {
		if err := inner.Add(fd, s.events, uint64(fd)); err != nil {
			return errors.Join(err, inner.Close())
		}
	}
	if err := d.set.Add(inner.FD(), epoll.Readable, noSource); err != nil {
		return errors.Join(err, inner.Close())
	}
	for fd := range d.sources {
		_ = d.set.Remove(fd) // as in unwatch
	}
	d.set = inner
	return nil
}

// noSource is the token of a member that needs no handling.
const noSource = 1<<31 - 1

// kick makes the channels readable, so that somebody comes to do the work that is left.
func (d *Device) kick() {
	if !d.kicked && !d.closed {
		d.kicked = true
		d.bell.Ring()
	}
}

// check handles the descriptors that are ready.
func (d *Device) check() {
	var ready [epoll.MaxReady]epoll.Ready
	n, _ := d.set.Poll(ready[:]) // fails only for a closed set
	for _, r := range ready[:n] {
		if s, ok := d.sources[int(r.Token)]; ok {
			s.ready(r.Events)
		}
	}
	if n == len(ready) {
		d.kicked = false // a watcher of edges needs a new one for the rest
		d.kick()
	}
}

// poll is the work of CQ.Poll, which has room for so many completions.
func (d *Device) poll(c *cq, room int) (busy bool) {
	d.moved = false
	d.polls++
	if d.budget = room - c.count(); d.budget <= 0 && (room == 0 || d.polls%receiveEvery == 0) {
		d.budget = 1 // a CQ that local completions keep full must not shut out the links
	}
	d.tick(false)
	more := d.pump()
	busy = more || d.moved
	idle := !d.moved && c.count() == 0
	if d.owing && (idle || c.armed != unarmed) {
		busy = d.sendAcks() || busy
	}
	return busy
}

// tick does whatever depends on the time.
func (d *Device) tick(mustCheck bool) {
	now := d.now()
	if d.timers.deadline != 0 && now >= d.timers.deadline {
		d.expire()
	}
	if mustCheck || now-d.lastCheck >= checkInterval {
		d.lastCheck = now
		d.check()
	}
	if now-d.lastSweep >= sweepInterval {
		d.lastSweep = now
		d.sweep()
	}
}

// pump gives each hot link a turn until the budget is spent, and reports whether any could go on.
func (d *Device) pump() (more bool) {
	for left, i := len(d.hot), d.cursor; left > 0; left, i = left-1, i+1 {
		if i >= len(d.hot) {
			i = 0
		}
		had, listed := d.budget, len(d.hot)
		if l := d.hot[i]; l.hot && l.pump() || len(d.hot) != listed {
			more = true
		}
		if d.budget <= 0 {
			if had > 0 {
				d.cursor = i + 1 // the links that went without come first next time
			}
			more = more || left > 1
			break
		}
	}
	if d.cooled {
		d.dropCold()
	}
	// What arrived on one link can give output to another whose turn has passed, such as its twin.
	return more || len(d.hot) > 1 && slices.ContainsFunc(d.hot, func(l *link) bool { return l.hasOutput() && !l.full })
}

func (d *Device) dropCold() {
	kept, cursor := d.hot[:0], 0
	for i, l := range d.hot {
		if l.listed = l.hot; l.hot {
			kept = append(kept, l)
		}
		if i < d.cursor {
			cursor = len(kept)
		}
	}
	clear(d.hot[len(kept):])
	d.hot, d.cursor, d.cooled = kept, cursor, false
}

func (d *Device) sweep() {
	for _, l := range d.hot {
		if l.hot && !l.used && len(l.debtors) == 0 && !l.hasOutput() && !l.wire.doze() {
			l.cool()
		}
		l.used = false
	}
}

// sendAcks sends every deferred ack, and reports whether some link could go on sending.
func (d *Device) sendAcks() (more bool) {
	d.owing = false
	for _, l := range d.hot {
		if l.hot && len(l.debtors) > 0 {
			l.releaseAcks()
			more = l.hasOutput() && l.transmit(pollBytes) || more
		}
	}
	return more
}

// addSleeper notes a CQ that nobody may poll until its channel is readable.
func (d *Device) addSleeper() {
	d.sleepers++
	d.askForDoorbells()
}

// askForDoorbells leaves no hot link with work that would not make a channel readable.
func (d *Device) askForDoorbells() {
	pending := d.owing && d.sendAcks()
	for _, l := range d.hot {
		if l.hot && (l.wire.doze() && !d.deaf || l.hasOutput() && !l.full) {
			pending = true
		}
	}
	if pending {
		d.kick()
	}
}

// work makes progress outside a poll, and reports whether there is more to do.
func (d *Device) work() (more bool) {
	d.budget = receivesUnpolled
	d.tick(true)
	return d.pump()
}

// catchUp handles what has already arrived, as a NIC would have done by now. Calls that change
// how packets are received start with it.
func (d *Device) catchUp() {
	more := d.work()
	if d.owing && d.sendAcks() || more {
		d.kick()
	}
}

// unlock ends a call, after the work that could not be done in the middle of a packet.
func (d *Device) unlock() {
	if d.unsettled {
		d.settle()
	}
	d.mu.Unlock()
}

func (d *Device) settle() {
	for d.unsettled {
		d.unsettled = false
		for c := range d.cqs {
			c.failUsers()
		}
		for _, l := range d.hot {
			if l.hot && l.hasOutput() && l.transmit(pollBytes) {
				d.kick()
			}
		}
	}
}

func (d *Device) allLinks() []*link {
	var links []*link
	for _, rings := range d.neighbours.byGID {
		for _, w := range rings {
			links = append(links, &w.link)
		}
	}
	for _, s := range d.streams.byAlias {
		links = append(links, &s.wire.link)
	}
	return links
}
