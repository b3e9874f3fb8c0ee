package mem

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/page"
)

var errPoolClosed = fmt.Errorf("buffer pool: %w", net.ErrClosed)

// PoolConfig describes a Pool.
type PoolConfig struct {
	// Limit bounds the bytes mapped, and is rounded up to a page. Zero is no bound.
	Limit int
	// Access is the rights that chunks are registered with.
	Access driver.Access
	// Domain, if set, is where each chunk is registered as it is mapped.
	Domain *Domain
	// Headroom is how many bytes of the domain's budget only TryGetEssential may map.
	Headroom int
	// Arenas spends memory to save registrations, which are slow on a NIC. A busy class grows by
	// arenas of whole huge pages, a large request may get an idle block of up to twice its size, and
	// idle memory stays until Trim or a limit needs it. It changes nothing if Limit is under 32 MiB.
	Arenas bool
	// Node is the NUMA node to prefer.
	Node Node
	// Source, if set, provides the chunks in place of the kernel. It excludes Domain and Node.
	Source Source
}

// A Source provides a pool's memory in whole pages. Its methods are safe from many goroutines.
type Source interface {
	// Take fails with any error but ErrExhausted.
	Take(size int) ([]byte, error)
	// Give undoes Take.
	Give([]byte) error
}

// PoolStats is a snapshot of a Pool or a Ring.
type PoolStats struct {
	Mapped int // bytes
	InUse  int // bytes, with each block's size rounded up
	Blocks int // in use
	Waits  uint64
}

// A Pool hands out blocks of any size, and takes them back in any order. It maps a chunk when a
// class runs out, and unmaps idle chunks of other classes to stay within its limit, so a block
// that is never released keeps only its own chunk. Its methods are safe from many goroutines.
type Pool struct {
	config    PoolConfig
	lastQueue lastQueue
	returns   returnStack

	mu      sync.Mutex // never held across a system call
	closed  bool
	waiters completion.WaitQueue
	stats   PoolStats
	idle    int // chunks with no block in use, so that a full pool refuses without a search
	chunks  map[*Chunk]struct{}
	classes [classCount]sizeClass
}

// A sizeClass is a pool's blocks of one size.
type sizeClass struct {
	free   *Block // the last released comes first: its bytes are the likeliest cached
	inUse  int    // blocks
	mapped int    // bytes
}

// NewPool returns an empty pool.
func NewPool(config PoolConfig) *Pool {
	config.Limit = page.RoundUp(config.Limit)
	if config.Limit == 0 {
		config.Limit = math.MaxInt
	}
	config.Arenas = config.Arenas && config.chunkShare() >= hugePage
	p := &Pool{config: config, chunks: map[*Chunk]struct{}{}}
	p.returns.notify = p.released
	return p
}

// Stats takes a snapshot.
func (p *Pool) Stats() PoolStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.collect()
	return p.stats
}

func (p *Pool) inRange(n int) bool { return uint(n) <= uint(min(p.config.Limit, MaxBlock)) }

// TakeIdle is TryGet for pollers: it makes no system call, and returns nil if no block is free.
func (p *Pool) TakeIdle(n int) (block *Block) {
	if !p.inRange(n) {
		return nil
	}
	p.mu.Lock()
	if p.waiters.Empty() {
		block = p.takeFree(n)
	}
	p.mu.Unlock()
	return block
}

// TakeIdleBlocks is TakeIdle for up to len(into) blocks of n's own size class. It also returns how
// many blocks of that class are in use afterwards.
func (p *Pool) TakeIdleBlocks(n int, into []*Block) (taken, inUse int) {
	if !p.inRange(n) {
		return 0, 0
	}
	class := &p.classes[classOf(n)]
	p.mu.Lock()
	p.collect()
	for ; taken < len(into) && class.free != nil && p.waiters.Empty(); taken++ {
		into[taken] = p.pop(class, n)
	}
	inUse = class.inUse
	p.mu.Unlock()
	return taken, inUse
}

// TryGet returns a block of n bytes with one reference, or ErrExhausted if the pool is at its limit
// or others are waiting. The bytes are whatever the last owner left.
func (p *Pool) TryGet(n int) (*Block, error) {
	p.mu.Lock()
	block, err := p.tryGet(n)
	p.mu.Unlock()
	return block, err
}

// TryGetEssential is TryGet for a caller that has no way to do without. If need be it maps from the headroom,
// and then no more than the block's own pages.
func (p *Pool) TryGetEssential(n int) (*Block, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	block, err := p.tryGet(n)
	if !errors.Is(err, ErrExhausted) && !isMemlock(err) {
		return block, err
	}
	class := classOf(n)
	size := page.RoundUp(p.config.blockSize(class))
	if err = p.checkRoom(size, 0); err == nil {
		err = p.addChunk(class, size)
	}
	if err != nil {
		return nil, err
	}
	return p.takeFree(n), nil
}

// Get is TryGet, but waits its turn in place of returning ErrExhausted. Meanwhile it drives the queue
// that the pool's memory was last posted to.
func (p *Pool) Get(ctx context.Context, n int) (*Block, error) {
	p.mu.Lock()
	block, err := p.tryGet(n)
	if err != nil && errors.Is(err, ErrExhausted) {
		p.stats.Waits++
		block, err = awaitBlock(ctx, &p.waiters, &p.mu, &p.returns, p.lastQueue.Load(),
			func() (*Block, error) { return p.takeOrGrow(n) })
	}
	p.mu.Unlock()
	return block, err
}

func (p *Pool) tryGet(n int) (*Block, error) {
	if !p.inRange(n) {
		return nil, fmt.Errorf("a buffer of %d bytes is outside the pool's range of 0 to %d", n, min(p.config.Limit, MaxBlock))
	}
	if !p.waiters.Empty() && !p.closed {
		return nil, ErrExhausted
	}
	return p.takeOrGrow(n)
}

func (p *Pool) takeOrGrow(n int) (*Block, error) {
	for {
		if block := p.takeFree(n); block != nil {
			return block, nil
		}
		if err := p.grow(classOf(n)); err != nil {
			return nil, err
		}
	}
}

// takeFree returns a free block for n bytes, or nil.
func (p *Pool) takeFree(n int) *Block {
	p.collect()
	own := classOf(n)
	if class := &p.classes[own]; class.free != nil {
		return p.pop(class, n)
	}
	for larger := own + 1; p.config.mayServe(larger, own); larger++ {
		if class := &p.classes[larger]; class.free != nil {
			return p.pop(class, n)
		}
	}
	return nil
}

func (p *Pool) pop(class *sizeClass, n int) *Block {
	block := class.free
	class.free, block.data = block.next, block.data[:n]
	class.inUse++
	if block.chunk.inUse++; block.chunk.inUse == 1 {
		p.idle--
		block.chunk.touched = true
	}
	p.stats.InUse += cap(block.data)
	p.stats.Blocks++
	return block
}

// collect moves released blocks to the free lists.
func (p *Pool) collect() {
	for list := p.returns.takeAll(); list != nil; {
		block, chunk := list, list.chunk
		list = block.next
		class := &p.classes[chunk.class]
		class.inUse--
		if chunk.inUse--; chunk.inUse == 0 {
			p.idle++
		}
		p.stats.InUse -= cap(block.data)
		p.stats.Blocks--
		if !p.closed {
			block.next, class.free = class.free, block
		}
	}
}

// released follows each release while the pool has waiters or is closed.
func (p *Pool) released() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.collect()
	p.waiters.Wake()
	if p.closed {
		_, _ = p.evictIdle(math.MaxInt) // Close has reported a device that will not let go
	}
}

// Close wakes waiters and unmaps idle chunks. The others stay mapped until their last block is
// released, and registered until then or until their domain closes. It is safe to call twice.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.returns.watch()
	p.collect()
	for i := range p.classes {
		p.classes[i].free = nil
	}
	p.waiters.Wake()
	_, err := p.evictIdle(math.MaxInt)
	return err
}
