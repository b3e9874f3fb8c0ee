package buffer

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/mem"
)

// A Region is memory of your own that is registered with a device. Verbena never unmaps it. Its
// methods are safe from many goroutines.
type Region mem.Region

// Bytes is the whole memory.
func (r *Region) Bytes() []byte { return (*mem.Region)(r).Bytes() }

// Buffer returns a handle to n bytes at offset. Buffers may overlap.
func (r *Region) Buffer(offset, n int) (Buffer, error) {
	b, err := (*mem.Region)(r).Cut(offset, n)
	return Buffer(b), err
}

// Busy reports whether a buffer or a request still holds any of the n bytes at offset.
func (r *Region) Busy(offset, n int) (bool, error) { return (*mem.Region)(r).Busy(offset, n) }

// Wait returns once Busy would report false, or with the context's error.
func (r *Region) Wait(ctx context.Context, offset, n int) error {
	return (*mem.Region)(r).Wait(ctx, offset, n)
}

// Close deregisters the memory, which may then be unmapped. While a buffer or a request holds part
// of it, Close fails with an error that matches syscall.EBUSY. It is safe to call twice.
func (r *Region) Close() error { return (*mem.Region)(r).Close() }
