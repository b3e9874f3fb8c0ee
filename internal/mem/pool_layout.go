package mem

import "github.com/verbena-rdma/verbena/internal/page"

const (
	// A plain chunk is this many blocks, but no more bytes than chunkTarget unless one block is.
	chunkBlocks = 128
	chunkTarget = 320 << 10

	// With arenas, a class's next chunk is at most arenaGrowth times what the class has so far, so
	// that a class that is little used stays small and a busy one reaches arenas in a few steps.
	arenaGrowth = 4
	// maxArena bounds an arena of several blocks.
	maxArena = 4 * hugePage
	// At most one part in maxWaste of an arena belongs to no block.
	maxWaste = 8
)

// chunkShare bounds a chunk of several blocks where pages allow, so that one held block cannot tie up
// much of the pool.
func (c *PoolConfig) chunkShare() int { return c.Limit / 16 }

func (c *PoolConfig) blockSize(class int) int { return min(classSize(class), c.Limit) }

// plainChunkSize is the least that a class grows by.
func (c *PoolConfig) plainChunkSize(class int) int {
	block := c.blockSize(class)
	return page.RoundUp(block * max(1, min(chunkBlocks, min(chunkTarget, c.chunkShare())/block)))
}

// snugChunkSize is the plain size, unless much of that is lost to rounding, as with one block of 68 KiB
// in two pages of 64 KiB. Then it is the size that loses least, up to a quarter of the pool.
func (c *PoolConfig) snugChunkSize(class int) int {
	block, best := c.blockSize(class), c.plainChunkSize(class)
	for size := best; best%block > best/maxWaste && size <= min(chunkTarget, c.Limit/4); size += page.Size {
		if size%block*best < best%block*size {
			best = size
		}
	}
	return best
}

// preferredChunkSize is what a class that has mapped bytes grows by if there is room.
func (c *PoolConfig) preferredChunkSize(class, mapped int) int {
	snug := c.snugChunkSize(class)
	if !c.Arenas {
		return snug
	}
	block := c.blockSize(class)
	allowed := min(arenaGrowth*min(mapped, maxArena), maxArena, c.chunkShare())
	smallest := roundUp(block, hugePage)
	for arena := smallest; arena <= allowed || arena == smallest; arena += hugePage {
		// An arena that is one block, rounded up a little, needs no history to justify it.
		if arena%block <= arena/maxWaste && (arena <= allowed || arena/block == 1) {
			return arena
		}
	}
	return max(snug, page.RoundUp(allowed/block*block))
}

// mayServe reports whether an idle block of class larger may serve a request of class own. Large
// blocks come in so many classes that a pool could not keep one of each, and would register again
// and again. A block that is a large part of the pool is kept for requests that need it.
func (c *PoolConfig) mayServe(larger, own int) bool {
	return c.Arenas && classSize(own) > chunkTarget && larger < classCount &&
		classSize(larger) <= min(2*classSize(own), c.Limit/8)
}
