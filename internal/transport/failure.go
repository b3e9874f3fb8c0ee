package transport

import (
	"sync"
	"sync/atomic"
	"time"
)

// Certainty ranks the signs of one failure, which arrive in any order. Among equals the first counts.
type Certainty uint8

// The ranks, from the least certain.
const (
	Symptom  Certainty = iota // a request was flushed
	Silence                   // the path is dead
	Departed                  // the peer's socket is closed
	Refused                   // the device failed a call, which an event may explain
	Definite
)

// explanationWait bounds the wait for a symptom's cause.
const explanationWait = time.Second

// A Failure collects the signs of a link's end, and keeps the most certain. Its methods may be called
// under any lock.
type Failure struct {
	// TearDown is started on a goroutine of its own by the first sign.
	TearDown func()

	stopping atomic.Bool

	mu        sync.Mutex
	cause     error
	certainty Certainty
	explained chan struct{} // closed when a symptom gets its cause; nil unless the teardown waits for that
}

// Abort implements Link.Abort.
func (f *Failure) Abort(sign Certainty, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	first := !f.stopping.Load()
	if !first && sign <= f.certainty {
		return
	}
	f.cause, f.certainty = cause, sign
	if first {
		f.stopping.Store(true)
		go f.TearDown()
	}
	if f.explained != nil {
		close(f.explained)
		f.explained = nil
	}
}

// Stopping reports whether Abort has been called, after which nothing may leave.
func (f *Failure) Stopping() bool { return f.stopping.Load() }

// Cause is the most certain so far, or nil.
func (f *Failure) Cause() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.cause
}

// FinalCause gives the cause of a bare symptom time to show. A port that is going down fails requests
// before its event is raised.
func (f *Failure) FinalCause() error {
	f.mu.Lock()
	if f.certainty == Symptom {
		f.explained = make(chan struct{})
	}
	explained := f.explained
	f.mu.Unlock()
	if explained != nil {
		select {
		case <-explained:
		case <-time.After(explanationWait):
		}
	}
	return f.Cause()
}
