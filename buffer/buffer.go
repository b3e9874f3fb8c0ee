package buffer

import "github.com/verbena-rdma/verbena/internal/mem"

// A Buffer is a handle to registered memory. Whoever holds one ends it once, by Release or by
// sending it on a channel. A request posted to a queue pair holds the memory by itself, and leaves
// the handle with the caller.
//
// It is a small value, and a copy is the same handle. Using a handle that has ended panics, and
// never reaches the memory's next owner. The bytes stay readable after their pool, device or
// endpoint is closed, until the last handle ends.
type Buffer mem.Buffer

// Bytes is the memory. The slice must not be used after the handle ends; under the race detector,
// a pool overwrites what is released. A new buffer may hold what an earlier one did.
func (b Buffer) Bytes() []byte { return mem.Buffer(b).Bytes() }

// Len is len(b.Bytes()).
func (b Buffer) Len() int { return len(mem.Buffer(b).Bytes()) }

// Header is the header that a message received on a channel came with. It is empty for any other
// buffer, and valid as long as Bytes is.
func (b Buffer) Header() []byte { return mem.Buffer(b).Header() }

// Release ends the handle. The memory is reused once no other handle and no request holds it.
func (b Buffer) Release() { mem.Buffer(b).Release() }

// Retain returns a second handle to the same bytes and header.
func (b Buffer) Retain() Buffer { return Buffer(mem.Buffer(b).Retain()) }

// Slice returns a second handle, to Bytes()[from:to]. It panics if that is out of range.
func (b Buffer) Slice(from, to int) Buffer { return Buffer(mem.Buffer(b).Slice(from, to)) }

// Truncate shortens the buffer to n bytes. It panics if n is out of range.
func (b Buffer) Truncate(n int) { mem.Buffer(b).Truncate(n) }

// IsZero reports whether b is the zero Buffer, which comes with an error. Its other methods panic.
func (b Buffer) IsZero() bool { return mem.Buffer(b).IsZero() }
