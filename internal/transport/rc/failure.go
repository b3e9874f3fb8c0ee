package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A failure also knows what a failed completion is a sign of.
type failure struct {
	transport.Failure
	transport wire.Transport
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
