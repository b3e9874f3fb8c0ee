package selftest

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

// eventTag names the completion queue or the SRQ in events.
const eventTag = 7

// watch returns a test of whether a descriptor is readable, as the reactor would find it.
func (e *end) watch(fd int) (readable func() bool) {
	set, err := epoll.New()
	e.own(set, err)
	e.must(set.Add(fd, epoll.Readable, 0))
	return func() bool {
		n, err := set.Poll(make([]epoll.Ready, 1))
		e.must(err)
		return n > 0
	}
}

func checkEvents(e *end) {
	e.note("creating a completion channel")
	events, err := e.dev.CreateCompChannel()
	e.own(events, err)
	cq := e.newCQ(events)
	readable := e.watch(events.FD())
	out, in := e.connect(func(c *driver.QPConfig) { c.RecvCQ = cq })
	for round := range 3 {
		e.note("waiting for completion event %d", round+1)
		e.receive(in, round, e.sink.at(0, 64))
		e.must(cq.Arm(false))
		e.meet()
		e.do(out, e.message(round, 64), driver.WCSend)
		var tags [1]uint32
		e.until(func() bool {
			if !readable() {
				return false
			}
			n, err := events.Events(tags[:])
			e.must(err)
			return n > 0
		})
		cq.Ack(1)
		var wc [2]driver.WC
		n, _, err := cq.Poll(wc[:])
		e.must(err)
		if tags[0] != eventTag || n != 1 || wc[0].ID != uint64(round) || wc[0].Status != driver.StatusSuccess {
			e.failf("after an event for queue %d, the queue has %+v", tags[0], wc[:n])
		}
		e.lands(round, 0, 64)
		e.verify()
	}
}

// checkSRQ has two queue pairs draw on one queue, until it reports that it runs low.
func checkSRQ(e *end) {
	const slots, slot, limit = 8, 64, 4
	e.note("creating a shared receive queue")
	srq, err := e.pd.CreateSRQ(driver.SRQConfig{Depth: queueDepth, MaxSGE: 1, Tag: eventTag})
	e.own(srq, err)
	var outs, ins [2]driver.QP
	for i := range outs {
		outs[i], ins[i] = e.connect(func(c *driver.QPConfig) { c.SRQ, c.Caps.RecvDepth, c.Caps.RecvSGE = srq, 0, 0 })
	}
	e.note("filling a shared receive queue")
	for id := range slots {
		e.receive(srq, id, e.sink.at(id*slot, slot))
	}
	e.must(srq.SetLimit(limit))
	e.meet()

	e.note("receiving from a shared queue")
	var used [slots]bool
	for i := range slots {
		e.do(outs[i%2], e.message(i, slot), driver.WCSend)
		wc := e.claim(ins[i%2], driver.StatusSuccess)
		if wc.ID >= slots || used[wc.ID] {
			e.failf("receive %d completed, which is not in the queue", wc.ID)
		}
		used[wc.ID] = true
		e.lands(i, int(wc.ID)*slot, slot)
	}
	e.verify()

	e.note("waiting for the shared queue's limit event")
	readable := e.watch(e.dev.AsyncFD())
	e.until(func() bool {
		if !readable() {
			return false
		}
		event, ok, err := e.dev.NextEvent()
		e.must(err)
		return ok && event == driver.Event{Type: driver.EventSRQLimit, Tag: eventTag}
	})
}
