package rc

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// explanationWait bounds the wait for a flush's cause.
const explanationWait = time.Second

// A failure collects the signs of a link's end, and keeps the most certain. Its methods may be called
// under any lock.
type failure struct {
	// stopping is set by the first sign, and forbids posting.
	stopping  atomic.Bool
	transport wire.Transport
	tearDown  func()

	mu        sync.Mutex
	cause     error
	certainty transport.Certainty
	explained chan struct{} // closed when a flush gets its cause; nil unless the teardown waits for that
}

func (f *failure) abort(sign transport.Certainty, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	first := !f.stopping.Load()
	if !first && sign <= f.certainty {
		return
	}
	f.cause, f.certainty = cause, sign
	if first {
		f.stopping.Store(true)
		go f.tearDown()
	}
	if f.explained != nil {
		close(f.explained)
		f.explained = nil
	}
}

func (f *failure) current() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.cause
}

// requestFailed stops the link, and returns the error for the request itself.
func (f *failure) requestFailed(wc *driver.WC) error {
	err := &driver.CompletionError{Op: requestOp(wc.ID), Status: wc.Status, Vendor: wc.Vendor}
	switch wc.Status {
	case driver.StatusFlushed:
		err.Cause = f.current()
		f.abort(transport.Symptom, err)
	case driver.StatusRetriesExceeded:
		// A dying process may close its shared memory some time before its socket.
		if f.transport == wire.SHM && wc.Vendor == soft.VendorLinkEnded {
			f.abort(transport.Departed, transport.ErrPeerLost)
		}
		f.abort(transport.Silence, err)
	default:
		f.abort(transport.Definite, err)
	}
	return err
}

// finalCause gives the cause of a bare flush time to show. A port that is going down fails requests
// before its event is raised.
func (f *failure) finalCause() error {
	f.mu.Lock()
	if f.certainty == transport.Symptom {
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
	return f.current()
}
