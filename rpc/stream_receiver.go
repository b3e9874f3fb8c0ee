package rpc

import (
	"context"
	"sync"
)

// A streamReceiver is the receiving half of a stream. It holds no more than StreamWindow, but for one
// longer message that a reader has waited for.
type streamReceiver struct {
	link *link
	id   uint64
	news wakeup

	mu               sync.Mutex
	queue            []received
	unreturned       int // credit that the sender has spent
	consumed         int // of that
	asked, permitted bool
	err              error // what comes after the queue
	discarding       bool
}

type received struct {
	Message
	credit int
}

func (r *streamReceiver) init(l *link, id uint64) { r.link, r.id, r.news = l, id, make(wakeup, 1) }

func (r *streamReceiver) add(f *frame) (kept bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	cost := charge(f)
	switch {
	case r.discarding:
		return false, nil
	case r.err != nil:
		return false, outOfTurn(f)
	case cost > longestOnCredit && r.permitted:
		r.permitted, cost = false, 0
	case cost > StreamWindow-r.unreturned:
		return false, violation("it sent beyond the credit of stream %d", r.id)
	}
	r.unreturned += cost
	r.queue = append(r.queue, received{f.message(), cost})
	r.news.send()
	return true, nil
}

func (r *streamReceiver) ask() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.asked = true
	r.news.send()
}

// recv relies on discard to wake it when ctx ends.
func (r *streamReceiver) recv(ctx context.Context) (Message, error) {
	for {
		r.mu.Lock()
		switch {
		case len(r.queue) > 0:
			m, credit := r.take()
			r.mu.Unlock()
			if credit > 0 {
				r.link.signal(ctx, header{kind: kindCredit, stream: r.id, value: uint64(credit)})
			}
			return m, nil
		case r.err != nil:
			defer r.mu.Unlock()
			r.news.send() // for any other reader
			return Message{}, r.err
		case r.asked:
			r.asked, r.permitted = false, true
			r.mu.Unlock()
			r.link.signal(ctx, header{kind: kindPermit, stream: r.id})
		default:
			r.mu.Unlock()
			<-r.news
		}
	}
}

// take also gives the credit that is now due to the sender.
func (r *streamReceiver) take() (m Message, credit int) {
	first := r.queue[0]
	r.queue[0] = received{}
	if len(r.queue) == 1 {
		r.queue = r.queue[:0] // which keeps its room
	} else {
		r.queue = r.queue[1:]
	}
	r.consumed += first.credit
	if r.consumed >= creditBatch && r.err == nil {
		credit, r.consumed = r.consumed, 0
		r.unreturned -= credit
	}
	return first.Message, credit
}

// finish sets what comes after the messages that have arrived, unless that is known already.
func (r *streamReceiver) finish(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err == nil {
		r.err = err
	}
	r.news.send()
}

// discard drops those messages, and all later ones. A reader that has missed nothing keeps its error.
func (r *streamReceiver) discard(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err == nil || len(r.queue) > 0 {
		r.err = cause
	}
	for _, m := range r.queue {
		m.Body.Release()
	}
	r.queue, r.discarding = nil, true
	r.news.send()
}

func (r *streamReceiver) empty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.queue) == 0
}
