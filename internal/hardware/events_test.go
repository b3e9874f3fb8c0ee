//go:build linux

package hardware

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/reactor"
)

// An eventDevice has async events, which the reactor learns of only from announce.
type eventDevice struct {
	driver.Device
	t       *testing.T
	fd      int
	reader  *EventReader
	handled chan driver.Event
	failed  chan error

	mu      sync.Mutex
	waiting []driver.Event
	err     error // follows the events
}

func watchedDevice(t *testing.T) *eventDevice {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	require.NoError(t, err)
	r, err := reactor.New()
	require.NoError(t, err)
	d := &eventDevice{t: t, fd: fd, handled: make(chan driver.Event, 4*eventsPerTurn), failed: make(chan error, 4)}
	d.reader, err = WatchEvents(d, r, func(e driver.Event) { d.handled <- e }, func(err error) { d.failed <- err })
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, d.reader.Close())
		assert.NoError(t, r.Close())
		assert.NoError(t, unix.Close(fd))
	})
	return d
}

func (d *eventDevice) AsyncFD() int { return d.fd }

func (d *eventDevice) NextEvent() (driver.Event, bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.waiting) > 0 {
		event := d.waiting[0]
		d.waiting = d.waiting[1:]
		return event, true, nil
	}
	if d.err == nil {
		_, _ = unix.Read(d.fd, make([]byte, 8)) // fails if nothing was announced
	}
	return driver.Event{}, false, d.err
}

// raise queues events whose tags count from 0, and then err.
func (d *eventDevice) raise(events uint32, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for tag := range events {
		d.waiting = append(d.waiting, driver.Event{Tag: tag})
	}
	d.err = err
}

func (d *eventDevice) announce() {
	_, err := unix.Write(d.fd, []byte{1, 0, 0, 0, 0, 0, 0, 1})
	require.NoError(d.t, err)
}

func receive[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(30 * time.Second):
		require.FailNow(t, "nothing came")
	}
	return value
}

func TestEventsAreHandledInOrderWhoeverReadsThem(t *testing.T) {
	const events = 3*eventsPerTurn + 1
	d := watchedDevice(t)
	d.raise(events, nil)
	d.announce()
	d.reader.Read()
	for tag := range uint32(events) {
		require.Equal(t, tag, receive(t, d.handled).Tag)
	}
}

func TestReadHandlesOneTurnsWorth(t *testing.T) {
	d := watchedDevice(t)
	d.raise(eventsPerTurn+1, nil)
	require.True(t, d.reader.Read())
	require.Len(t, d.handled, eventsPerTurn)
	require.False(t, d.reader.Read())
	require.Len(t, d.handled, eventsPerTurn+1)
}

func TestAFailureToReadIsReportedOnceAfterTheEventsBeforeIt(t *testing.T) {
	d := watchedDevice(t)
	d.raise(2, syscall.EIO)
	d.announce()
	require.ErrorIs(t, receive(t, d.failed), syscall.EIO)
	require.Len(t, d.handled, 2)
	require.False(t, d.reader.Read())
	require.Empty(t, d.failed)
}

func TestAClosedReaderHandlesNothing(t *testing.T) {
	d := watchedDevice(t)
	require.NoError(t, d.reader.Close())
	d.raise(1, nil)
	require.False(t, d.reader.Read())
	require.Empty(t, d.handled)
}
