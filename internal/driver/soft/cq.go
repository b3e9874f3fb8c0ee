//go:build linux

package soft

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

var errOverrun = fmt.Errorf("completion queue overran: %w", syscall.EOVERFLOW)

type arming uint8

const (
	unarmed arming = iota
	armedSolicited
	armedAll
)

// slots counts the places taken in a work queue. Only polling a completion gives them back.
type slots struct{ used int }

// An entry is a completion, with the slots that polling it frees.
type entry struct {
	wc        driver.WC
	slots     *slots
	frees     int32
	solicited bool
}

type cq struct {
	dev        *Device
	ring       []entry // grows on demand; its length is a power of two
	head, tail uint32
	entries    int
	armed      arming
	polled     bool
	overrun    bool
	failing    bool // it has overrun, and its queue pairs have yet to be told
	closed     bool

	channel *channel
	tag     uint32
	unacked int
	users   int
	locked  uint64
	item    *track.Item
}

// CreateCQ creates a completion queue of exactly the size asked for.
func (d *Device) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	if err := d.begin(CallCreateCQ); err != nil {
		return nil, err
	}
	defer d.finish(CallCreateCQ)
	err := checkLimits(
		limit{"the number of CQ entries", config.Entries, 1, d.model.Attr.MaxCQEntries},
		limit{"the completion vector", config.Vector, 0, d.model.Attr.CompVectors - 1})
	if err != nil {
		return nil, err
	}
	ch, _ := config.Channel.(*channel)
	if config.Channel != nil && (ch == nil || ch.dev != d || ch.closed) {
		return nil, invalid("the completion channel is not an open one of this context")
	}
	start := uint32(d.model.CounterStart)
	c := &cq{dev: d, head: start, tail: start, entries: config.Entries, channel: ch, tag: config.Tag}
	c.locked = wholePages(config.Entries * 64)
	if err := d.faults.lock(c.locked); err != nil {
		return nil, err
	}
	if ch != nil {
		ch.cqs++
	}
	if d.cqs[c] = struct{}{}; len(d.cqs) > 1 { // the first stands in for having none
		d.addSleeper()
	}
	c.item = track.Begin("completion queue")
	return c, nil
}

func (c *cq) Entries() int { return c.entries }

func (c *cq) count() int { return int(c.tail - c.head) }

func (c *cq) at(index uint32) *entry { return &c.ring[index&uint32(len(c.ring)-1)] }

func (c *cq) Poll(wc []driver.WC) (n int, busy bool, err error) {
	d := c.dev
	if err := d.faults.enter(CallPoll); err != nil {
		return 0, false, err
	}
	d.mu.Lock()
	if c.closed {
		d.finish(CallPoll)
		return 0, false, errClosed
	}
	if !c.polled {
		c.polled = true
		d.sleepers--
	}
	busy = d.poll(c, len(wc))
	if c.overrun {
		if busy {
			d.kick() // the caller will not come back for the rest
		}
		d.finish(CallPoll)
		return 0, false, errOverrun
	}
	n = min(len(wc), c.count())
	for i := range wc[:n] {
		e := c.at(c.head)
		c.head++
		wc[i] = e.wc
		e.slots.used -= int(e.frees)
	}
	d.finish(CallPoll)
	return n, busy, nil
}

// complete adds the completion of a request. What a failure leaves undefined is filled with junk.
func (c *cq) complete(e *entry, kind Completions) {
	if wc := &e.wc; wc.Status != driver.StatusSuccess {
		const junk = 0xdeadbeef
		*wc = driver.WC{
			ID: wc.ID, Status: wc.Status, QP: wc.QP, Vendor: wc.Vendor,
			Op: wc.Op ^ driver.WCRecv, Flags: 0xff, Length: junk, Imm: junk, SourceQP: junk,
		}
		e.solicited = true
	}
	if c.dev.faults == nil || !c.dev.hold(c, e, kind) {
		c.push(e)
	}
}

func (c *cq) push(e *entry) {
	if c.overrun || c.count() == c.entries {
		c.overflow()
		return
	}
	if c.count() == len(c.ring) {
		c.grow()
	}
	*c.at(c.tail) = *e
	c.tail++
	if c.armed == armedAll || c.armed == armedSolicited && e.solicited {
		c.fire()
	}
}

func (c *cq) grow() {
	ring := make([]entry, max(2*len(c.ring), 16))
	for i := c.head; i != c.tail; i++ {
		ring[i&uint32(len(ring)-1)] = *c.at(i)
	}
	c.ring = ring
}

func (c *cq) fire() {
	c.armed = unarmed
	c.dev.sleepers--
	if ch := c.channel; ch != nil {
		ch.raised = append(ch.raised, c)
		ch.syncBell()
	}
}

func (c *cq) overflow() {
	if c.overrun {
		return
	}
	c.overrun, c.failing, c.dev.unsettled = true, true, true
	c.dev.raise(driver.Event{Type: driver.EventCQError, Tag: c.tag})
	if c.armed != unarmed {
		c.fire()
	}
}

// failUsers ends the queue pairs of a CQ that has just overrun.
func (c *cq) failUsers() {
	if !c.failing {
		return
	}
	c.failing = false
	for _, q := range c.dev.qps {
		if q.sendCQ == c || q.recvCQ == c {
			q.fatal()
		}
	}
}

// purge removes the completions of a queue pair.
func (c *cq) purge(num uint32) {
	drop := func(e *entry) bool {
		if e.wc.QP == num {
			e.slots.used -= int(e.frees)
		}
		return e.wc.QP == num
	}
	kept := c.head
	for i := c.head; i != c.tail; i++ {
		if e := c.at(i); !drop(e) {
			*c.at(kept) = *e
			kept++
		}
	}
	c.tail = kept
	c.dev.dropHeld(func(h *heldCompletion) bool { return h.cq == c && drop(&h.entry) })
}

func (c *cq) Arm(solicitedOnly bool) error {
	d := c.dev
	if err := d.faults.enter(CallArm); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.finish(CallArm)
	if c.closed {
		return errClosed
	}
	was, want := c.armed, armedAll
	if solicitedOnly {
		want = armedSolicited
	}
	if c.armed = max(was, want); was != unarmed {
		d.sleepers--
	}
	d.addSleeper()
	return nil
}

func (c *cq) Ack(events int) {
	d := c.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	c.unacked -= events
	if d.faults != nil {
		d.faults.eventsAcked.Add(int64(events))
	}
}

func (c *cq) Close() error {
	d := c.dev
	d.mu.Lock()
	defer d.unlock()
	switch {
	case c.closed:
		return errClosed
	case c.users > 0:
		return inUse("completion queue is still used by a queue pair")
	case c.unacked > 0:
		return inUse("completion queue has %d unacknowledged events", c.unacked)
	case c.unacked < 0:
		return inUse("completion queue had %d more events acknowledged than taken", -c.unacked)
	}
	c.closed = true
	if !c.polled {
		d.sleepers--
	}
	if c.armed != unarmed {
		d.sleepers--
	}
	if ch := c.channel; ch != nil {
		ch.cqs--
		ch.raised = slices.DeleteFunc(ch.raised, func(other *cq) bool { return other == c })
		ch.syncBell()
	}
	d.dropHeld(func(h *heldCompletion) bool { return h.cq == c })
	if c.overrun {
		d.dropEvents(func(e driver.Event) bool { return e.Type == driver.EventCQError && e.Tag == c.tag })
	}
	if delete(d.cqs, c); len(d.cqs) == 0 {
		d.addSleeper()
	}
	d.faults.unlock(c.locked)
	c.item.End()
	return nil
}
