package hardware

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A queue pair is retired in this order:
//
//  1. Stop it, which flushes its requests.
//  2. If it has a shared receive queue, await its last WQE. Some devices drop the completions of a
//     destroyed queue pair, and the shared queue would lose those receives for good.
//  3. Drain its completion queues, and read the async events, which may explain the flushes.
//  4. Free its memory windows, and destroy it.
//  5. Release the memory of its requests, but only if step 4 succeeded: a queue pair that still
//     exists may still reach it.

// Stop moves a queue pair to the error state. It may block in the kernel.
func Stop(qp driver.QP) error {
	if err := qp.Modify(driver.QPAttr{State: driver.StateError}, driver.AttrState); err != nil {
		return fmt.Errorf("move queue pair to %v: %w", driver.StateError, err)
	}
	return nil
}

// How long to wait for EventLastWQEReached: at first, and on a device that has never raised it.
const (
	lastWQEWait    = 200 * time.Millisecond
	noLastWQEsWait = 2 * time.Millisecond
)

// LastWQEs awaits EventLastWQEReached for the queue pairs of one device, and learns whether the
// device raises it at all, as older Soft-RoCE does not. Its zero value is ready.
type LastWQEs struct{ seen, missed atomic.Bool }

// A LastWQE is the event for one life of one queue pair.
type LastWQE chan struct{}

// NewLastWQE returns an event that has not come yet.
func NewLastWQE() LastWQE { return make(LastWQE, 1) }

// Reached records the event. It never blocks.
func (d *LastWQEs) Reached(event LastWQE) {
	d.seen.Store(true)
	select {
	case event <- struct{}{}:
	default:
	}
}

// Await waits, for a bounded time, until a stopped queue pair has let go of its shared receive queue.
func (d *LastWQEs) Await(event LastWQE) {
	wait := lastWQEWait
	if d.missed.Load() && !d.seen.Load() {
		wait = noLastWQEsWait
	}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-event:
	case <-timer.C:
		d.missed.Store(true)
	}
}
