package rpc

import (
	"context"
	"sync"
	"time"
)

// A slotTable holds a session's calls. It keeps within the server's limits, so the server can always
// receive, and a cancel never waits behind requests that have no worker.
type slotTable struct {
	maxCalls int
	drained  chan struct{} // closed when it is retired and has no call

	mu      sync.Mutex
	slots   []*slot
	free    []*slot
	budget  budget
	waiters waitQueue
	retired bool
}

// A slot is the place of one call, and its index names the call to the server. It is free again
// once the reply has arrived and any cancel has been sent, so neither can reach a later call.
type slot struct {
	index     uint16
	replied   chan struct{} // has room for the one signal that is due
	reply     frame         // it has no body if the connection ended
	repliedAt time.Duration
	history   history // which its holder uses

	// These are guarded by the table's lock.
	size      int
	given     time.Duration // when, if a waiter got it
	held      bool          // by the caller, or the sender of its cancel
	due       bool          // the reply
	abandoned bool          // by the caller
}

func newSlotTable(l limits) *slotTable {
	return &slotTable{maxCalls: l.calls, budget: newBudget(l), drained: make(chan struct{})}
}

// acquire waits for a slot. It fails with errRetired if the call needs another session.
func (t *slotTable) acquire(ctx context.Context, size int) (*slot, error) {
	t.mu.Lock()
	if t.retired {
		t.mu.Unlock()
		return nil, errRetired
	}
	if (t.waiters.empty() || size <= t.budget.exempt) && t.inFlight() < t.maxCalls && t.budget.fits(size) {
		sl := t.take(size)
		t.mu.Unlock()
		return sl, nil
	}
	w := t.waiters.add(ctx, size)
	t.admitWaiters()
	t.mu.Unlock()

	select {
	case sl := <-w.turn:
		if sl == nil {
			return nil, errRetired
		}
		return sl, nil
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(w.turn) == 0 {
		t.waiters.remove(w)
		t.admitWaiters()
	} else if sl := <-w.turn; sl != nil {
		t.withdrawLocked(sl)
	}
	return nil, ctx.Err()
}

func (t *slotTable) inFlight() int { return len(t.slots) - len(t.free) }

func (t *slotTable) take(size int) (sl *slot) {
	if last := len(t.free) - 1; last >= 0 {
		sl, t.free = t.free[last], t.free[:last]
	} else {
		sl = &slot{index: uint16(len(t.slots)), replied: make(chan struct{}, 1)}
		t.slots = append(t.slots, sl)
	}
	sl.size, sl.given, sl.held, sl.due, sl.abandoned = size, 0, true, true, false
	t.budget.take(size)
	return sl
}

func (t *slotTable) admitWaiters() {
	for !t.waiters.empty() && t.inFlight() < t.maxCalls {
		w := t.waiters.next(&t.budget)
		if w == nil {
			return
		}
		sl := t.take(w.size)
		sl.given = clock()
		w.turn <- sl
	}
}

// letGo is for the holder of a slot, once it has taken any reply.
func (t *slotTable) letGo(sl *slot) {
	t.mu.Lock()
	sl.held = false
	t.freeIfDone(sl)
	t.mu.Unlock()
}

// withdraw frees the slot of a request that the server never got.
func (t *slotTable) withdraw(sl *slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.withdrawLocked(sl)
}

func (t *slotTable) withdrawLocked(sl *slot) {
	if !sl.due {
		<-sl.replied
		release(sl.reply.body)
	}
	sl.held, sl.due = false, false
	t.freeIfDone(sl)
}

// abandon has the reply dropped when it comes. It reports false if it is here already.
func (t *slotTable) abandon(sl *slot) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	sl.abandoned = sl.due
	return sl.abandoned
}

func (t *slotTable) freeIfDone(sl *slot) {
	if sl.held || sl.due {
		return
	}
	if sl.given != 0 {
		t.waiters.noteCall(clock() - sl.given)
	}
	t.budget.give(sl.size)
	t.free = append(t.free, sl)
	t.admitWaiters()
	if t.retired && t.inFlight() == 0 {
		close(t.drained)
	}
}

// receive hands a reply to its caller.
func (t *slotTable) receive(f *frame, now time.Duration) (kept bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if int(f.slot) >= len(t.slots) || !t.slots[f.slot].due {
		return false, outOfTurn(f)
	}
	t.slots[f.slot].repliedAt = now
	return t.answer(t.slots[f.slot], f), nil
}

func (t *slotTable) answer(sl *slot, reply *frame) (wanted bool) {
	sl.due = false
	if sl.abandoned {
		t.freeIfDone(sl)
		return false
	}
	sl.reply = *reply
	sl.replied <- struct{}{}
	return true
}

// retire sends the calls that have not started to another session.
func (t *slotTable) retire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.retired {
		return
	}
	t.retired = true
	t.waiters.dismissAll()
	if t.inFlight() == 0 {
		close(t.drained)
	}
}

// fail wakes the callers of a table that is retired.
func (t *slotTable) fail() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, sl := range t.slots {
		if sl.due {
			t.answer(sl, &frame{})
		}
	}
}
