package buffer

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

const defaultLimit = 64 << 20

// ErrExhausted is the error of [Pool.TryAlloc] and [Ring.TryAlloc] when there is no room, or when
// others are waiting for it.
var ErrExhausted = mem.ErrExhausted

// A Pool hands out buffers of any size, from registered memory outside the Go heap. It starts
// empty and grows on demand, up to its limit. Buffers come back in any order, and one that is held
// for ever stalls nothing. Its methods are safe from many goroutines.
//
// A pool's memory has no remote rights. To open memory to a peer, register a [Region] or bind a
// window.
type Pool struct {
	blocks *mem.Pool
	child  *verbs.Child
}

// PoolConfig describes a Pool. The nil and the zero PoolConfig work.
type PoolConfig struct {
	// Limit bounds the bytes that the pool registers, and so the size of a buffer. The default is
	// 64 MiB, or half the process's limit on locked memory if that is less. It is rounded up to a
	// page, and each size of buffer in use takes at least one, which is 64 KiB on some systems.
	Limit int
	// RelaxedOrdering registers the memory as the use [RelaxedOrdering] does.
	RelaxedOrdering bool
}

// NewPool creates a pool on dev. Its buffers also work on other devices, where their memory is
// registered on first use.
func NewPool(dev *device.Device, config *PoolConfig) (*Pool, error) {
	if config != nil && config.Limit < 0 {
		return nil, fmt.Errorf("create buffer pool: Limit is %d, and cannot be negative", config.Limit)
	}
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	limit := withinMemlock(d, defaultLimit, 2)
	if config != nil && config.Limit > 0 {
		limit = config.Limit
	}
	access := d.LocalAccess() | ordering(config != nil && config.RelaxedOrdering)
	blocks := mem.NewPool(mem.PoolConfig{
		Limit: limit, Access: access, Domain: d.Domain(),
		Arenas: pinsMemory(d), Node: mem.DeviceNode(d.Attr().Name),
	})
	return &Pool{blocks, d.Adopt(verbs.StageMemory, "buffer pool", blocks.Close)}, nil
}

func pinsMemory(d *verbs.Device) bool { return d.Attr().Name != device.Soft }

// withinMemlock caps size at one of so many parts of the limit on locked memory, if d is subject to it.
func withinMemlock(d *verbs.Device, size, parts uint64) int {
	if locked, ok := mem.MemlockLimit(); ok && pinsMemory(d) {
		size = max(1, min(size, locked/parts))
	}
	return int(size)
}

// Alloc returns a buffer of n bytes, which may be 0. One of 4 KiB or more starts on a 4 KiB boundary.
//
// While the pool is at its limit, Alloc waits for releases or for ctx to end. Callers are served
// in the order in which they came. It fails at once if n is above the limit, and with a
// [*device.MemlockError] if the system refuses more memory.
func (p *Pool) Alloc(ctx context.Context, n int) (Buffer, error) {
	return wholeBlock(p.blocks.Get(ctx, n))
}

// TryAlloc is Alloc, but returns [ErrExhausted] in place of waiting.
func (p *Pool) TryAlloc(n int) (Buffer, error) { return wholeBlock(p.blocks.TryGet(n)) }

func wholeBlock(block *mem.Block, err error) (Buffer, error) {
	if err != nil {
		return Buffer{}, err
	}
	return Buffer(block.Buffer(block.Bytes(), nil)), nil
}

// PoolStats is a snapshot of a Pool or a Ring.
type PoolStats struct {
	Registered int    // bytes, which GOMEMLIMIT does not count
	InUse      int    // bytes that handles and requests hold, with each size rounded up
	Buffers    int    // allocations that handles and requests hold
	Waits      uint64 // times that Alloc has waited
}

// Stats takes a snapshot.
func (p *Pool) Stats() PoolStats { return poolStats(p.blocks.Stats()) }

func poolStats(s mem.PoolStats) PoolStats {
	return PoolStats{s.Mapped, s.InUse, s.Blocks, s.Waits}
}

// Close fails every Alloc, also those that wait, with an error that matches net.ErrClosed. Buffers
// that are held stay usable, and their memory goes back to the system when they are released. It
// is safe to call twice.
func (p *Pool) Close() error {
	defer p.child.Forget()
	return p.blocks.Close()
}
