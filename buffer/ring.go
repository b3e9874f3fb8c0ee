package buffer

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

const defaultRingSize = 4 << 20

// A Ring hands out buffers of any size from one contiguous piece of registered memory, each behind
// the one before. It suits memory that is released in about the order in which it was allocated,
// such as that of sends. Unlike a [Pool], it registers all its memory at the start, and rounds sizes
// up only to 64 bytes. Its methods are safe from many goroutines.
//
// Buffers may come back in any order. The ring steps over one that is held, which stalls nothing but
// divides the memory: a new buffer must fit in a gap between those that are held.
//
// A ring's memory has no remote rights.
type Ring struct {
	blocks *mem.SharedRing
	child  *verbs.Child
}

// RingConfig describes a Ring. The nil and the zero RingConfig work.
type RingConfig struct {
	// Size is the bytes that the ring registers, and so bounds the size of a buffer. It is rounded up
	// to a page, and can be up to 1984 MiB. The default is 4 MiB, or a quarter of the process's limit
	// on locked memory if that is less.
	Size int
	// RelaxedOrdering registers the memory as the use [RelaxedOrdering] does.
	RelaxedOrdering bool
}

// NewRing creates a ring on dev. It fails with a [*device.MemlockError] if the system refuses the
// memory. Its buffers also work on other devices, where the whole ring is registered on first use.
func NewRing(dev *device.Device, config *RingConfig) (*Ring, error) {
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	size := withinMemlock(d, defaultRingSize, 4)
	if config != nil && config.Size != 0 {
		size = config.Size
	}
	access := d.LocalAccess() | ordering(config != nil && config.RelaxedOrdering)
	ring, err := mem.NewRingOn(mem.DeviceNode(d.Attr().Name), size, access, d.Domain())
	if err != nil {
		return nil, fmt.Errorf("create buffer ring: %w", err)
	}
	blocks := mem.NewSharedRing(ring)
	return &Ring{blocks, d.Adopt(verbs.StageMemory, "buffer ring", blocks.Close)}, nil
}

// Alloc returns a buffer of n bytes, which may be 0. One of 4 KiB or more starts on a 4 KiB boundary.
//
// While no gap fits, Alloc waits for releases or for ctx to end. Callers are served in the order in
// which they came. It fails at once if n is above the ring's size.
func (r *Ring) Alloc(ctx context.Context, n int) (Buffer, error) {
	return wholeBlock(r.blocks.Get(ctx, n))
}

// TryAlloc is Alloc, but returns [ErrExhausted] in place of waiting.
func (r *Ring) TryAlloc(n int) (Buffer, error) { return wholeBlock(r.blocks.TryGet(n)) }

// Stats takes a snapshot.
func (r *Ring) Stats() PoolStats { return poolStats(r.blocks.Stats()) }

// Close fails every Alloc, also those that wait, with an error that matches net.ErrClosed. Buffers
// that are held stay usable, and the memory goes back to the system when the last is released. It is
// safe to call twice.
func (r *Ring) Close() error {
	defer r.child.Forget()
	return r.blocks.Close()
}
