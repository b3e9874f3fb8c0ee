package proto

import "github.com/verbena-rdma/verbena/internal/transport"

// endingOffers counts a connection's offers from their invalidation until that takes effect. Until then
// each keeps its memory pinned. Its methods need the send lock.
type endingOffers struct {
	begun, ended uint64
	done         func() // end, bound once so that an invalidation allocates nothing
	waiting      []endingWaiter
}

type endingWaiter struct {
	mark uint64
	then func()
}

func (e *endingOffers) init() { e.done = e.end }

func (e *endingOffers) invalidate(remote transport.Remote, offer transport.Exposure) {
	e.begun++
	remote.Invalidate(offer, e.done)
}

// mark stands for the offers that are ending now, and is zero if there are none.
func (e *endingOffers) mark() uint64 {
	if e.ended == e.begun {
		return 0
	}
	return e.begun
}

// after calls then once the offers of mark have ended, which may be at once.
func (e *endingOffers) after(mark uint64, then func()) {
	if e.ended >= mark {
		then()
	} else {
		e.waiting = append(e.waiting, endingWaiter{mark, then})
	}
}

func (e *endingOffers) end() {
	e.ended++
	waiting := e.waiting
	e.waiting = nil
	for _, w := range waiting {
		e.after(w.mark, w.then)
	}
}
