package hardware

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

type modifiedQP struct {
	driver.QP
	attr driver.QPAttr
	mask driver.QPMask
	err  error
}

func (q *modifiedQP) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	q.attr, q.mask = attr, mask
	return q.err
}

func TestStopMovesAQueuePairToTheErrorState(t *testing.T) {
	qp := new(modifiedQP)
	require.NoError(t, Stop(qp))
	require.Equal(t, driver.StateError, qp.attr.State)
	require.NoError(t, driver.CheckTransition(driver.RC, driver.StateRTS, qp.attr.State, qp.mask))

	qp.err = syscall.EIO
	require.ErrorIs(t, Stop(qp), syscall.EIO)
}

func timeAwait(device *LastWQEs, event LastWQE) time.Duration {
	start := time.Now()
	device.Await(event)
	return time.Since(start)
}

func TestTheWaitForTheLastWQEEndsWithTheEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var device LastWQEs
		early, late := NewLastWQE(), NewLastWQE()
		device.Reached(early)
		device.Reached(early) // a repeat must not block
		require.Zero(t, timeAwait(&device, early))

		time.AfterFunc(lastWQEWait/2, func() { device.Reached(late) })
		require.Equal(t, lastWQEWait/2, timeAwait(&device, late))
	})
}

func TestTheWaitForTheLastWQEIsShortOnlyWhileADeviceHasNeverRaisedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var device LastWQEs
		require.Equal(t, lastWQEWait, timeAwait(&device, NewLastWQE()))
		require.Equal(t, noLastWQEsWait, timeAwait(&device, NewLastWQE()))
		device.Reached(NewLastWQE())
		require.Equal(t, lastWQEWait, timeAwait(&device, NewLastWQE()))
	})
}
