package drivertest

import (
	"slices"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A watched is a connection whose receives complete on a CQ with a channel.
type watched struct {
	from, to *end
	channel  driver.CompChannel
	cq       driver.CQ
}

func (p *pair) watch(channel driver.CompChannel, tag uint32) watched {
	vector := int(tag&0xff) % p.b.dev.Attr().CompVectors
	cq := p.b.newCQ(driver.CQConfig{Entries: 64, Channel: channel, Tag: tag, Vector: vector})
	a, b := p.connect(driver.RC, func(_, b *end) { b.config.RecvCQ = cq })
	return watched{a, b, channel, cq}
}

// complete adds a completion to the CQ and takes it, so any event that it raises has been raised.
func (w watched) complete(flags driver.SendFlags) {
	w.to.postRecv(1, w.to.at(0, 8))
	wr := w.from.message(1, w.from.at(0, 8))
	wr.Flags |= flags
	w.from.do(wr, driver.WCSend)
	w.to.take(w.cq, 1)
}

func (w watched) events(room int) []uint32 {
	tags := make([]uint32, room)
	n, err := w.channel.Events(tags)
	w.to.NoError(err)
	return tags[:n]
}

// awaitEvents waits on the descriptor for n events, and leaves them unacknowledged.
func (w watched) awaitEvents(n int) (tags []uint32) {
	w.to.t.Helper()
	w.to.until("completion events", func() bool {
		if w.to.readable(w.channel.FD()) {
			tags = append(tags, w.events(n-len(tags))...)
		}
		return len(tags) == n
	})
	return tags
}

var eventCases = []testCase{
	{"arming gives one event for the next completion", func(p *pair) {
		w := p.watch(p.b.newChannel(), 7)
		w.complete(0)
		p.Empty(w.events(4), "not armed")
		for range 3 {
			p.NoError(w.cq.Arm(false))
			p.NoError(w.cq.Arm(false))
			p.Empty(w.events(4), "nothing has completed")
			w.complete(0)
			p.Equal([]uint32{7}, w.awaitEvents(1))
			w.complete(0)
			p.Empty(w.events(4), "not armed again")
		}
		w.cq.Ack(3)
	}},
	{"an armed queue wakes its channel without being polled", func(p *pair) {
		w := p.watch(p.b.newChannel(), 7)
		w.to.postRecv(1, w.to.at(0, 8))
		p.NoError(w.cq.Arm(false))
		p.empty(w.cq)
		w.from.post(w.from.message(1, w.from.at(0, 8)))
		deadline := time.Now().Add(patience)
		for !p.readable(w.channel.FD()) || len(w.events(1)) == 0 {
			p.True(time.Now().Before(deadline), "no event")
			p.a.poll()
			time.Sleep(100 * time.Microsecond)
		}
		w.cq.Ack(1)
		n, _, err := w.cq.Poll(make([]driver.WC, 2))
		p.NoError(err)
		p.Equal(1, n)
	}},
	{"solicited-only arming ignores other messages", func(p *pair) {
		w := p.watch(p.b.newChannel(), 7)
		p.NoError(w.cq.Arm(true))
		w.complete(0)
		p.Empty(w.events(4))
		w.complete(driver.Solicited)
		p.Equal([]uint32{7}, w.awaitEvents(1))
		w.cq.Ack(1)
	}},
	{"a flush raises an event", func(p *pair) {
		w := p.watch(p.b.newChannel(), 7)
		w.to.postRecv(1, w.to.at(0, 8))
		p.NoError(w.cq.Arm(false))
		w.to.moveTo(driver.StateError)
		p.Equal([]uint32{7}, w.awaitEvents(1))
		w.cq.Ack(1)
		p.Equal(driver.StatusFlushed, p.take(w.cq, 1)[0].Status)
	}},
	{"queues that share a channel are told apart by tag", func(p *pair) {
		channel, tags := p.b.newChannel(), []uint32{0, 1, 1 << 31}
		var all []watched
		for _, tag := range tags {
			w := p.watch(channel, tag)
			p.NoError(w.cq.Arm(false))
			w.complete(0)
			all = append(all, w)
		}
		p.ElementsMatch(tags, append(all[0].awaitEvents(2), all[0].awaitEvents(1)...))
		p.Empty(all[0].events(4))
		for _, w := range all {
			w.cq.Ack(1)
		}
	}},
	{"a queue with unacknowledged events refuses to close", func(p *pair) {
		w := p.watch(p.b.newChannel(), 7)
		for range 2 {
			p.NoError(w.cq.Arm(false))
			w.complete(0)
			w.awaitEvents(1)
		}
		p.b.close(w.to.qp)
		for range 2 {
			p.ErrorIs(w.cq.Close(), syscall.EBUSY)
			w.cq.Ack(1)
		}
		p.b.close(w.cq)
	}},
	{"closing a queue discards the events that were not taken", func(p *pair) {
		w := p.watch(p.b.newChannel(), 7)
		p.NoError(w.cq.Arm(false))
		w.complete(0)
		p.b.close(w.to.qp)
		p.b.close(w.cq)
		p.Empty(w.events(4))
	}},
	{"an overrun raises an async event", func(p *pair) {
		cq := p.a.newCQ(driver.CQConfig{Entries: 2, Tag: 9})
		a, b := p.connect(driver.RC, func(a, _ *end) { a.config.SendCQ, a.config.Caps.SendDepth = cq, cq.Entries()+2 })
		p.Empty(a.asyncEvents())
		p.False(p.readable(a.dev.AsyncFD()))
		a.post(slices.Repeat([]driver.SendWR{b.remote(driver.OpWrite, 0, a.at(0, 8))}, cq.Entries()+2)...)
		a.awaitEvent(driver.Event{Type: driver.EventCQError, Tag: 9})
	}},
	{"a shared queue reports its limit once", withSRQ(func(p *pair) {
		srq := p.b.newSRQ(8, 5)
		a, b := p.connect(driver.RC, func(_, b *end) { b.config.SRQ = srq })
		limit := driver.Event{Type: driver.EventSRQLimit, Tag: 5}
		consume := func() {
			a.do(a.message(1, a.at(0, 8)), driver.WCSend)
			b.succeeds(1, driver.WCRecv)
		}
		for range 5 {
			b.postRecv(1, b.at(0, 8))
		}
		p.ErrorIs(srq.SetLimit(srq.Depth()+1), syscall.EINVAL)
		p.NoError(srq.SetLimit(3))
		consume()
		consume()
		p.NotContains(b.asyncEvents(), limit, "three remain")
		consume()
		b.awaitEvent(limit)
		consume()
		p.NotContains(b.asyncEvents(), limit, "not set again")
	})},
	{"a failed queue pair lets go of its shared queue", withSRQ(func(p *pair) {
		srq := p.b.newSRQ(8, 0)
		_, failed := p.connect(driver.RC, func(_, b *end) { b.config.SRQ = srq })
		a, b := p.connect(driver.RC, func(_, b *end) { b.config.SRQ = srq })
		b.postRecv(1, b.at(0, 8))
		failed.moveTo(driver.StateError)
		last := driver.Event{Type: driver.EventLastWQEReached, QP: failed.qp.Num()}
		if !p.is(NoLastWQEEvent) {
			b.awaitEvent(last)
		}
		a.do(a.message(2, a.at(0, 8)), driver.WCSend)
		b.succeeds(1, driver.WCRecv)
		b.quiet()
		if p.is(NoLastWQEEvent) {
			p.NotContains(b.asyncEvents(), last)
		}
	})},
}
