package verbs

import (
	"maps"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
)

// A Kind is a kind of object that can fail.
type Kind uint8

// The kinds.
const (
	KindPair Kind = iota
	KindSRQ
	kindCQ
)

type subject struct {
	kind Kind
	id   uint32
}

// A Monitor keeps the first cause of an object's failure, from completions and async events. The
// nil Monitor stands for an object that is gone.
type Monitor struct {
	device  *Device
	subject subject
	stop    func()
	cq      *CQ // if that is the object
	cause   atomic.Pointer[error]
	lastWQE hardware.LastWQE
}

// Monitor watches an object, in place of any monitor that it had. When the object first fails,
// stop runs on a goroutine of its own, which the device waits for.
func (d *Device) Monitor(kind Kind, id uint32, stop func()) *Monitor {
	return d.watch(&Monitor{subject: subject{kind, id}, stop: stop, lastWQE: hardware.NewLastWQE()})
}

func (d *Device) watch(m *Monitor) *Monitor {
	m.device = d
	d.mu.Lock()
	defer d.mu.Unlock()
	d.monitors[m.subject] = m
	return m
}

func (d *Device) monitor(s subject) *Monitor {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.monitors[s]
}

func (d *Device) allMonitors() []*Monitor {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.monitors))
}

// Close stops watching.
func (m *Monitor) Close() {
	m.device.mu.Lock()
	defer m.device.mu.Unlock()
	if m.device.monitors[m.subject] == m {
		delete(m.device.monitors, m.subject)
	}
}

// Err is the cause of the failure, or nil.
func (m *Monitor) Err() error {
	if m != nil {
		if cause := m.cause.Load(); cause != nil {
			return *cause
		}
	}
	return nil
}

// Blame records a cause, unless there is one. A flush is only the sign of a failure, so it gives
// way to the cause if that turns up later.
func (m *Monitor) Blame(cause error) (first bool) {
	for {
		old := m.cause.Load()
		if old != nil && (!isFlush(*old) || isFlush(cause)) {
			return false
		}
		if m.cause.CompareAndSwap(old, &cause) {
			return old == nil
		}
	}
}

func isFlush(err error) bool {
	failed, ok := err.(*driver.CompletionError) //nolint:errorlint // a flush is recorded bare
	return ok && failed.Status == driver.StatusFlushed
}

// Fail is Blame, and also stops the object. It never blocks.
func (m *Monitor) Fail(cause error) {
	if m == nil {
		return
	}
	first := m.Blame(cause)
	// Events about a queue's pairs may follow this call, and an earlier caller may not have got this far.
	if m.cq != nil {
		for _, pair := range m.cq.pairs() {
			pair.Blame(m.Err())
		}
	}
	if first && m.device.Enter() == nil {
		go func() {
			defer m.device.Leave()
			m.stop()
		}()
	}
}

// flushError is the error of a request that the failure cut short.
func (m *Monitor) flushError(op driver.Op) *driver.CompletionError {
	err := &driver.CompletionError{Op: op, Status: driver.StatusFlushed}
	if cause := m.Err(); !isFlush(cause) {
		err.Cause = cause
	}
	return err
}

func (m *Monitor) reachLastWQE() {
	if m != nil {
		m.device.lastWQEs.Reached(m.lastWQE)
	}
}

// AwaitLastWQE waits, for a bounded time, until a stopped queue pair has let go of its shared
// receive queue.
func (m *Monitor) AwaitLastWQE() { m.device.lastWQEs.Await(m.lastWQE) }
