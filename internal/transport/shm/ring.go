//go:build linux

package shm

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/race"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A record starts on a cache line, with a stamp of 8 bytes that holds its position, its type and its
// length. The stamp is stored last, atomically, and is all that a reader watches. No record wraps: a
// filler takes up the end of the ring.
const (
	recordAlign = 64
	stampSize   = 8
	// maxRecord lets the reader copy one part of a long payload while the writer copies the next.
	maxRecord = 32 << 10
	// closeRoom is kept for Fins, so that a stream can close although others have filled the ring.
	closeRoom = 64 << 10
	// The reader publishes its position after every publishEvery bytes.
	publishEvery = ringSize / 8
)

// A recordType says what follows the stamp.
type recordType uint8

const (
	bytesRecord  recordType = iota + 1 // a connection's id, and its next bytes
	loanRecord                         // a connection's id, a loan's offset and length, and a packet's head
	fillerRecord                       // nothing
)

// A ring is one direction of a segment. Positions count bytes modulo 2^32.
type ring struct {
	control *ringControl
	data    *[ringSize]byte
}

func (r ring) stampAt(position uint32) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&r.data[position%ringSize&^(recordAlign-1)]))
}

// A stamp's upper half is its position plus one, so that zeroed memory holds no record.
func stampOf(position uint32, kind recordType, length int) uint64 {
	return uint64(position+1)<<32 | uint64(kind)<<24 | uint64(length)
}

func stampedFor(stamp uint64, position uint32) bool { return uint32(stamp>>32) == position+1 }

func recordSpan(length int) uint32 {
	return uint32(stampSize+length+recordAlign-1) &^ (recordAlign - 1)
}

// A ringWriter is guarded by the send lock. It trusts nothing in the ring: a false tail harms only the reader.
type ringWriter struct {
	ring
	head uint32
	tail uint32 // as last loaded
	// These are head at the last tidying, and when the ring's pages were last freed.
	tidiedAt, freedAt uint32
}

// reserve returns room for a record of length bytes, which is at most maxRecord, or nil if that would
// leave less than spare bytes.
func (w *ringWriter) reserve(length int, spare uint32) []byte {
	span, toEnd := recordSpan(length), ringSize-w.head%ringSize
	needed := span + spare + recordAlign // the line after a record is the writer's too; see publish
	if span > toEnd {
		needed += toEnd
	}
	if !w.fits(needed) {
		if w.tail = w.control.tail.Load(); !w.fits(needed) {
			return nil
		}
	}
	if span > toEnd {
		w.publish(fillerRecord, int(toEnd)-stampSize)
	}
	start := w.head%ringSize + stampSize
	return w.data[start:][:length:length]
}

func (w *ringWriter) fits(n uint32) bool { return w.head-w.tail <= ringSize-n }

// publish hands the reserved record to the reader.
func (w *ringWriter) publish(kind recordType, length int) {
	position := w.head
	w.head += recordSpan(length)
	// A payload of an earlier lap could pass for the next stamp.
	if next := w.stampAt(w.head); stampedFor(next.Load(), w.head) {
		next.Store(0)
	}
	race.Sending()
	w.stampAt(position).Store(stampOf(position, kind, length))
}

// tidy frees the pages of a ring that has been busy, and is now empty and nearly idle.
func (w *ringWriter) tidy() error {
	const little = 16 << 10
	quiet := w.head-w.tidiedAt < little
	if w.tidiedAt = w.head; !quiet || w.head-w.freedAt < 2*little || w.control.tail.Load() != w.head {
		return nil
	}
	w.freedAt = w.head
	return freePages(w.data[:])
}

// A ringReader is guarded by the poll lock.
type ringReader struct {
	ring
	position, published uint32
}

// empty reports whether no record waits.
func (r *ringReader) empty() bool { return !stampedFor(r.stampAt(r.position).Load(), r.position) }

// next returns the next record, or a type of zero if there is none. Its bytes are valid until release.
func (r *ringReader) next() (recordType, []byte, error) {
	stamp := r.stampAt(r.position).Load()
	if !stampedFor(stamp, r.position) {
		return 0, nil, nil
	}
	race.Received()
	kind, length, start := recordType(stamp>>24), int(stamp&(1<<24-1)), int(r.position%ringSize)+stampSize
	if kind < bytesRecord || kind > fillerRecord || length > min(ringSize-start, maxRecord+recordAlign) {
		return 0, nil, wire.Violation(fmt.Sprintf("record of type %d and %d bytes in shared memory", kind, length))
	}
	r.position += recordSpan(length)
	return kind, r.data[start:][:length], nil
}

// release lets the writer reuse the records that have been read: at once if exactly, and otherwise when
// they are worth a store to its cache line.
func (r *ringReader) release(exactly bool) {
	if unpublished := r.position - r.published; unpublished >= publishEvery || exactly && unpublished > 0 {
		r.published = r.position
		r.control.tail.Store(r.position)
	}
}
