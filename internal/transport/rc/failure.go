package rc

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A failure also knows what a failed completion is a sign of.
type failure struct {
	transport.Failure
	transport wire.Transport
	portDown  atomic.Pointer[error] // the event, while the local port is down
}

// notePortDown stops nothing. But a flush can come before the event, and its teardown is then waiting for a cause.
func (f *failure) notePortDown(event error) {
	if f.portDown.Store(&event); f.Stopping() {
		f.Abort(transport.Silence, event)
	}
}

// finalCause blames a port that is down for whatever less certain sign has followed.
func (f *failure) finalCause() error {
	if event := f.portDown.Load(); event != nil && !errors.Is(f.Cause(), *event) {
		f.Abort(transport.Refused, fmt.Errorf("%w, and then %w", *event, f.Cause()))
	}
	return f.FinalCause()
}

// requestFailed stops the link, and returns the error for the request itself.
func (f *failure) requestFailed(wc *driver.WC) error {
	err := &driver.CompletionError{Op: requestOp(wc.ID), Status: wc.Status, Vendor: wc.Vendor}
	switch wc.Status {
	case driver.StatusFlushed:
		err.Cause = f.Cause()
		f.Abort(transport.Symptom, err)
	case driver.StatusRetriesExceeded:
		// A dying process may close its shared memory some time before its socket.
		if f.transport == wire.SHM && wc.Vendor == soft.VendorLinkEnded {
			f.Abort(transport.Departed, transport.ErrPeerLost)
		}
		f.Abort(transport.Silence, err)
	default:
		f.Abort(transport.Definite, err)
	}
	return err
}
