// Package verbstest sets up devices and connections for the tests of the verbs toolkit.
package verbstest

import (
	"context"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/track"
	"github.com/verbena-rdma/verbena/internal/verbs"
	"github.com/verbena-rdma/verbena/qp"
)

// Patience is the limit on any wait in a test.
const Patience = 30 * time.Second

// Real reports whether the tests run on a real device too.
func Real() bool { return os.Getenv("VERBENA_TEST_RDMA") == "1" }

// A Host is an open device with a pool. When its test ends it is closed, and nothing may be left.
type Host struct {
	T      *testing.T
	Ctx    context.Context
	Device *device.Device
	Pool   *buffer.Pool
	Faults *soft.Faults // nil unless it is from Faulty
}

// Each runs test on the soft device and, if asked to, on a real one.
func Each(t *testing.T, test func(*testing.T, *Host)) {
	t.Run("soft", func(t *testing.T) { test(t, Open(t, &device.Config{Name: device.Soft})) })
	if Real() {
		t.Run("real", func(t *testing.T) { test(t, Open(t, &device.Config{NoFallback: true})) })
	}
}

// EachFamily runs test on the soft device as it plays each family of NICs.
func EachFamily(t *testing.T, test func(*testing.T, *Host)) {
	for _, family := range soft.Families {
		t.Run(family.Name, func(t *testing.T) { test(t, Faulty(t, family.Play)) })
	}
}

// Everywhere is Each and EachFamily.
func Everywhere(t *testing.T, test func(*testing.T, *Host)) {
	Each(t, test)
	EachFamily(t, test)
}

// Quirks are those of the device.
func (h *Host) Quirks() driver.Quirk { return (*verbs.Device)(h.Device).Attr().Quirks }

// Open opens a device.
func Open(t *testing.T, config *device.Config) *Host {
	return newHost(t, nil, func() (*device.Device, error) { return device.Open(config) })
}

// Faulty opens a soft device that has a switchboard, and plays the model that edits make.
func Faulty(t *testing.T, edits ...func(*soft.Model)) *Host {
	faults := new(soft.Faults)
	for _, edit := range edits {
		faults.Describe(edit)
	}
	return newHost(t, faults, func() (*device.Device, error) { return OpenFaulty(faults) })
}

// OpenFaulty opens a soft device on a switchboard.
func OpenFaulty(faults *soft.Faults) (*device.Device, error) {
	context, err := soft.Driver{Options: soft.Options{Faults: faults}}.Open(soft.Name)
	if err != nil {
		return nil, err
	}
	d, err := verbs.Own(context, nil)
	return (*device.Device)(d), err
}

var checking atomic.Bool

// CheckLeaks fails the test if a buffer, future or verbs object that is made from now on outlives
// it. A check that is running already covers that, so tests cannot run in parallel.
func CheckLeaks(t *testing.T) {
	if checking.Swap(true) {
		return
	}
	stop := track.Watch()
	t.Cleanup(func() {
		checking.Store(false)
		for _, item := range stop() {
			t.Errorf("leaked: %v", item)
		}
	})
}

func newHost(t *testing.T, faults *soft.Faults, open func() (*device.Device, error)) *Host {
	CheckLeaks(t)
	dev, err := open()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(func() {
		cancel()
		assert.NoError(t, dev.Close())
	})
	pool, err := buffer.NewPool(dev, nil)
	require.NoError(t, err)
	return &Host{t, ctx, dev, pool, faults}
}

// QP creates a queue pair.
func (h *Host) QP(config *qp.Config) *qp.QP {
	h.T.Helper()
	q, err := qp.New(h.Device, config)
	require.NoError(h.T, err)
	return q
}

// CQ creates a completion queue.
func (h *Host) CQ(config *cq.Config) *cq.Queue {
	h.T.Helper()
	queue, err := cq.New(h.Device, config)
	require.NoError(h.T, err)
	return queue
}

// Connect connects a and b to each other, and returns them.
func (h *Host) Connect(a, b *qp.QP) (_, _ *qp.QP) {
	h.T.Helper()
	require.NoError(h.T, a.Connect(b.Address()))
	require.NoError(h.T, b.Connect(a.Address()))
	return a, b
}

// Pair connects two new queue pairs.
func (h *Host) Pair(config *qp.Config) (a, b *qp.QP) {
	h.T.Helper()
	return h.Connect(h.QP(config), h.QP(config))
}

// Buffer returns a copy of data from the pool, which is released when the test ends.
func (h *Host) Buffer(data []byte) buffer.Buffer {
	h.T.Helper()
	b, err := h.Pool.Alloc(h.Ctx, len(data))
	require.NoError(h.T, err)
	copy(b.Bytes(), data)
	h.T.Cleanup(b.Release)
	return b
}

// Empty is Buffer for n zero bytes.
func (h *Host) Empty(n int) buffer.Buffer { return h.Buffer(make([]byte, n)) }

// Region registers n zero bytes, and returns them with their descriptor. They are outside the Go
// heap, since the race detector cannot see that one device's answer orders another's accesses.
func (h *Host) Region(n int, use buffer.Use) ([]byte, buffer.Remote) {
	h.T.Helper()
	mapping := mem.NewPool(mem.PoolConfig{})
	block, err := mapping.TryGet(n)
	require.NoError(h.T, err)
	region, err := buffer.Register(h.Device, block.Bytes(), use)
	require.NoError(h.T, err)
	h.T.Cleanup(func() {
		require.NoError(h.T, region.Close())
		block.Unref()
		assert.NoError(h.T, mapping.Close())
	})
	return region.Bytes(), region.Remote()
}

// Posted requires that a post succeeded.
func (h *Host) Posted(f cq.Future, err error) cq.Future {
	h.T.Helper()
	require.NoError(h.T, err)
	return f
}

// Wait requires that a future succeeds.
func (h *Host) Wait(f cq.Future) cq.Completion {
	h.T.Helper()
	c, err := f.Wait(h.Ctx)
	require.NoError(h.T, err)
	return c
}

// Do is Posted and Wait.
func (h *Host) Do(f cq.Future, err error) cq.Completion {
	h.T.Helper()
	return h.Wait(h.Posted(f, err))
}

// Failure requires that the device fails a request.
func (h *Host) Failure(f cq.Future) *cq.Error {
	h.T.Helper()
	_, err := f.Wait(h.Ctx)
	var failure *cq.Error
	require.ErrorAs(h.T, err, &failure)
	return failure
}

// Event waits for an async event of a type.
func (h *Host) Event(want device.EventType) device.Event {
	h.T.Helper()
	for {
		if event := Receive(h.T, h.Device.Events()); event.Type == want {
			return event
		}
	}
}

// Receive requires that something comes from c, or that it is closed.
func Receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case value := <-c:
		return value
	case <-time.After(Patience):
		require.FailNow(t, "nothing came")
		panic("unreachable")
	}
}

// Pattern returns n bytes that differ with seed.
func Pattern(n, seed int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte(1 + (i+seed*31)%251)
	}
	return data
}
