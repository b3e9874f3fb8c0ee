package qp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// A Placement is how far a flush takes earlier writes.
type Placement uint8

// The placements.
const (
	// Visibility makes writes visible to the peer's processors. The memory needs buffer.RemoteFlush
	// or buffer.Persistent.
	Visibility Placement = iota
	// Persistence makes them survive a loss of power. The memory needs buffer.Persistent.
	Persistence
)

// Native says which operations the devices carry out themselves. The others are emulated.
type Native struct {
	Visibility, Persistence, AtomicWrite bool
}

// Native says how q flushes and atomically writes to remote. An operation is native if the
// libraries and devices at both ends have it, and the queue pair is extended.
func (q *QP) Native(remote buffer.Remote) Native {
	has := func(local driver.Capability, peer verbs.Use) bool {
		return q.extended && q.device.Has(local) && verbs.Remote(remote).Use()&peer != 0
	}
	return Native{
		Visibility:  has(driver.CapFlushVisibility, verbs.NativeVisibility),
		Persistence: has(driver.CapFlushPersistence, verbs.NativePersistence),
		AtomicWrite: has(driver.CapAtomicWrite, verbs.NativeAtomicWrite),
	}
}

// Flush resolves once this queue pair's earlier writes to remote have reached the placement. It is
// emulated by a short read, which cannot overtake them.
func (q *QP) Flush(remote buffer.Remote, placement Placement, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.Flush(remote, placement, options...))
}

// AtomicWrite stores value in the first 8 bytes of remote, in this host's byte order, after earlier
// flushes have completed. The peer sees all 8 bytes or none. The address must be a multiple of 8.
//
// It is emulated by an aligned write behind a fence.
func (q *QP) AtomicWrite(remote buffer.Remote, value uint64, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.AtomicWrite(remote, value, options...))
}

// Flush adds a [QP.Flush].
func (b *Batch) Flush(remote buffer.Remote, placement Placement, options ...Option) cq.Future {
	d := b.begin(driver.OpFlush, options, anyRequest)
	d.target(remote, buffer.RemoteFlush|buffer.Persistent)
	switch {
	case placement > Persistence:
		d.check(fmt.Errorf("the placement %d is neither Visibility nor Persistence", placement))
	case placement == Persistence && remote.Use()&buffer.Persistent == 0:
		d.check(fmt.Errorf("the peer has not declared its memory Persistent: %w", errors.ErrUnsupported))
	case remote.Len() == 0 || uint64(remote.Len()) > math.MaxUint32:
		d.check(fmt.Errorf("the range has %d bytes, and must have from 1 to %d", remote.Len(), uint32(math.MaxUint32)))
	}
	if b.err != nil {
		return d.future()
	}
	d.request.Length = uint32(remote.Len())
	switch native := b.qp.Native(remote); {
	case placement == Visibility && native.Visibility:
		d.wr.Access, d.wr.Length = driver.AccessFlushVisibility, uint64(remote.Len())
	case placement == Persistence && native.Persistence:
		d.wr.Access, d.wr.Length = driver.AccessFlushPersistence, uint64(remote.Len())
	default:
		d.wr.Op = driver.OpRead
		d.scratch(min(wordSize, remote.Len()))
		b.qp.flushEmulated.Store(true)
	}
	return d.future()
}

// AtomicWrite adds a [QP.AtomicWrite].
func (b *Batch) AtomicWrite(remote buffer.Remote, value uint64, options ...Option) cq.Future {
	d := b.begin(driver.OpAtomicWrite, options, anyRequest)
	d.targetWord(remote, buffer.RemoteWrite)
	if b.err != nil {
		return d.future()
	}
	native := b.qp.Native(remote).AtomicWrite
	if !native || b.qp.flushEmulated.Load() {
		d.wr.Flags |= driver.Fence
	}
	if native {
		d.wr.Operand = value
		return d.future()
	}
	var word [wordSize]byte
	binary.NativeEndian.PutUint64(word[:], value)
	if d.wr.Op = driver.OpWrite; b.qp.limits.Inline >= wordSize {
		d.copyInline(word[:])
	} else {
		copy(d.scratch(wordSize), word[:])
	}
	return d.future()
}
