package completion

import "sync/atomic"

// A handoff leaves a queue to the goroutines that have been woken and have yet to run, once they are
// enough to occupy every processor. Polling ahead of them would only pile up messages until they
// fall out of the cache, and arming would cost a wake-up for work that must wait anyway.
type handoff struct {
	enough int32
	woken  atomic.Int32
	passed atomic.Bool
}

// pass reports whether one of the woken goroutines will attend to the queue.
func (h *handoff) pass() bool {
	if h.woken.Load() < h.enough {
		return false
	}
	if !h.passed.Load() {
		h.passed.Store(true)
	}
	// A goroutine that runs counts itself out and then loads passed, so one of us sees the other.
	return h.woken.Load() >= h.enough
}

// run counts a woken goroutine out, and reports whether it now has to attend to the queue.
func (h *handoff) run() (due bool) {
	return h.woken.Add(-1) < h.enough && h.passed.Load() && h.passed.Swap(false)
}
