package buffer

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

const defaultLimit = 64 << 20

// ErrExhausted is the error of [Pool.TryAlloc] when the pool is at its limit.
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
	// 64 MiB, or half the process's limit on locked memory if that is less.
	Limit int
}

// NewPool creates a pool on dev. Its buffers also work on other devices, where their memory is
// registered on first use.
func NewPool(dev *device.Device, config *PoolConfig) (*Pool, error) {
	limit := defaultLimit
	if config != nil && config.Limit < 0 {
		return nil, fmt.Errorf("create buffer pool: Limit is %d, and cannot be negative", config.Limit)
	} else if config != nil && config.Limit > 0 {
		limit = config.Limit
	} else if locked, ok := mem.MemlockLimit(); ok && dev != nil && dev.Info().Name != device.Soft {
		limit = int(max(1, min(locked/2, defaultLimit)))
	}
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	blocks := mem.NewPool(mem.PoolConfig{Limit: limit, Access: d.LocalAccess(), Domain: d.Domain()})
	return &Pool{blocks, d.Adopt(verbs.StageMemory, "buffer pool", blocks.Close)}, nil
}

// Alloc returns a buffer of n bytes, which may be 0. One of 4 KiB or more starts on a page.
//
// While the pool is at its limit, Alloc waits for releases or for ctx to end. It fails at once if
// n is above the limit, and with a [*device.MemlockError] if the system refuses more memory.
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

// PoolStats is a snapshot of a Pool.
type PoolStats struct {
	Registered int    // bytes, which GOMEMLIMIT does not count
	InUse      int    // bytes that handles and requests hold, with each size rounded up
	Buffers    int    // allocations that handles and requests hold
	Waits      uint64 // times that Alloc has waited
}

// Stats takes a snapshot.
func (p *Pool) Stats() PoolStats {
	s := p.blocks.Stats()
	return PoolStats{s.Mapped, s.InUse, s.Blocks, s.Waits}
}

// Close fails every Alloc, also those that wait, with an error that matches net.ErrClosed. Buffers
// that are held stay usable, and their memory goes back to the system when they are released. It
// is safe to call twice.
func (p *Pool) Close() error {
	defer p.child.Forget()
	return p.blocks.Close()
}
