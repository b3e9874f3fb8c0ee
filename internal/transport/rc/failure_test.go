//go:build linux

package rc

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
)

func TestAPortEventExplainsAFlushThatCameBeforeIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f failure
		cause := make(chan error)
		f.TearDown = func() { cause <- f.finalCause() }
		f.Abort(transport.Symptom, &driver.CompletionError{Status: driver.StatusFlushed})
		synctest.Wait()
		event := &driver.EventError{Type: driver.EventPortError}
		f.notePortDown(event)
		require.ErrorIs(t, <-cause, event)
	})
}
