package rpc

import (
	"context"
	"time"
)

// A waitQueue holds the calls that wait for a slot. They go in order, but for those that are too near
// their deadline to finish. Otherwise an overloaded connection would spend itself on calls that then
// expire. Those go only when no other waits, the latest first.
type waitQueue struct {
	timely, late queue[*waiter]
	callTime     time.Duration // how long calls have lately held their slots, as a moving average
}

// A waiter gets a slot, or nil if the session is retired.
type waiter struct {
	size     int
	deadline time.Time
	late     bool
	place    node[*waiter]
	turn     chan *slot
}

func (q *waitQueue) empty() bool { return q.timely.head == nil && q.late.head == nil }

func (q *waitQueue) add(ctx context.Context, size int) *waiter {
	w := &waiter{size: size, turn: make(chan *slot, 1)}
	w.deadline, _ = ctx.Deadline()
	w.place.owner = w
	q.timely.push(&w.place)
	return w
}

func (q *waitQueue) remove(w *waiter) {
	if w.late {
		q.late.remove(&w.place)
	} else {
		q.timely.remove(&w.place)
	}
}

func (q *waitQueue) noteCall(took time.Duration) {
	if q.callTime == 0 {
		q.callTime = took
	}
	q.callTime += (took - q.callTime) / 8
}

// next removes the waiter whose turn it is, if its body fits. It passes those that wait only for another
// oversize body. One that waits for room holds up all the rest, but for those that need none.
func (q *waitQueue) next(room *budget) *waiter {
	held := false
	for place := q.timely.head; place != nil; {
		w := place.owner
		place = place.next
		switch {
		case held && w.size > room.exempt:
		case !w.deadline.IsZero() && time.Until(w.deadline) < 2*q.callTime:
			q.remove(w)
			w.late = true
			q.late.push(&w.place)
		case room.fits(w.size):
			q.remove(w)
			return w
		case w.size <= room.limit:
			held = true
		}
	}
	for place := q.late.tail; place != nil; place = place.prev {
		if w := place.owner; room.fits(w.size) && (!held || w.size <= room.exempt) {
			q.remove(w)
			return w
		}
	}
	return nil
}

func (q *waitQueue) dismissAll() {
	for _, waiters := range []*queue[*waiter]{&q.timely, &q.late} {
		for waiters.head != nil {
			waiters.pop().turn <- nil
		}
	}
}
