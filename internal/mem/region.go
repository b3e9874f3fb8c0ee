package mem

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
)

var errRegionClosed = fmt.Errorf("memory region: %w", net.ErrClosed)

// A Region is the user's own memory, from which buffers are cut. It is never unmapped or written
// to here. Its methods are safe from many goroutines.
type Region struct {
	chunk     Chunk
	home      Home
	lastQueue lastQueue

	mu       sync.Mutex
	inUse    *Block
	spare    *Block
	released completion.Cond
	closed   bool
}

// NewRegion wraps data, which will be registered with the given rights wherever it is used.
func NewRegion(data []byte, access driver.Access) (*Region, error) {
	if len(data) == 0 {
		return nil, errors.New("cannot register an empty range of memory")
	}
	r := &Region{chunk: Chunk{data: data, access: access}}
	r.chunk.region, r.chunk.lastQueue = r, &r.lastQueue
	return r, nil
}

// A Home is the domain that a region was registered in for peers, and what for.
type Home struct {
	Domain *Domain
	Use    uint16
	Closed func() // called after a Close that succeeds
}

// SetHome is called before the region is shared.
func (r *Region) SetHome(home Home) { r.home = home }

// Home is zero unless it was set.
func (r *Region) Home() Home { return r.home }

// Chunk is the whole region.
func (r *Region) Chunk() *Chunk { return &r.chunk }

// Bytes is the memory.
func (r *Region) Bytes() []byte { return r.chunk.data }

func (r *Region) check(offset, n int) error {
	if size := len(r.chunk.data); offset < 0 || n < 0 || offset > size || n > size-offset {
		return fmt.Errorf("%d bytes at offset %d are outside the region of %d bytes", n, offset, size)
	}
	return nil
}

// Cut returns a handle to n bytes at offset. Buffers may overlap.
func (r *Region) Cut(offset, n int) (Buffer, error) {
	if err := r.check(offset, n); err != nil {
		return Buffer{}, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return Buffer{}, errRegionClosed
	}
	block := r.spare
	if block == nil {
		block = &Block{chunk: &r.chunk}
	}
	r.spare = block.next
	block.data = r.chunk.data[offset:][:n]
	block.joinList(&r.inUse)
	return block.Buffer(block.data, nil), nil
}

func (r *Region) reclaim(block *Block) {
	r.mu.Lock()
	defer r.mu.Unlock()
	block.leaveList(&r.inUse)
	block.next, r.spare = r.spare, block
	r.released.Broadcast()
}

// Busy reports whether a buffer or a request still holds any of the n bytes at offset.
func (r *Region) Busy(offset, n int) (bool, error) {
	if err := r.check(offset, n); err != nil {
		return false, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.overlaps(offset, n), nil
}

func (r *Region) overlaps(offset, n int) bool {
	for block := r.inUse; block != nil; block = block.next {
		start := cap(r.chunk.data) - cap(block.data)
		if max(start, offset) < min(start+len(block.data), offset+n) {
			return true
		}
	}
	return false
}

// Wait returns once Busy would report false. Meanwhile it drives the queue that the region was
// last posted to.
func (r *Region) Wait(ctx context.Context, offset, n int) error {
	if err := r.check(offset, n); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.overlaps(offset, n) {
		if err := r.released.Wait(ctx, r.lastQueue.Load(), &r.mu); err != nil {
			return err
		}
	}
	return nil
}

// Close deregisters the memory everywhere, after which the user may unmap it. It fails with EBUSY
// while a buffer or a request holds part of it, and is safe to call twice.
func (r *Region) Close() error {
	r.mu.Lock()
	held := 0
	for block := r.inUse; block != nil; block = block.next {
		held++
	}
	r.closed = held == 0
	r.mu.Unlock()
	if held > 0 {
		return fmt.Errorf("close memory region: %d buffers are still held or in flight: %w", held, syscall.EBUSY)
	}
	err := r.chunk.deregister(nil)
	if err == nil && r.home.Closed != nil {
		r.home.Closed()
	}
	return err
}
