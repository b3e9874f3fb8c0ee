package mem

import (
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errPeersMemory = errors.New("memory that a peer has lent is not registered whole")

// A Borrower makes blocks of the memory that a peer lends. Its methods are safe from many goroutines.
type Borrower struct {
	chunk     Chunk
	lastQueue lastQueue
	giveBack  func(offset int)
	unmap     func()

	mu     sync.Mutex
	spare  *Block
	stats  PoolStats
	closed bool
}

// NewBorrower wraps a peer's memory. GiveBack is told the offset of each block that is released. Unmap
// is called once, when the borrower is closed and no block is held.
func NewBorrower(memory []byte, giveBack func(offset int), unmap func()) *Borrower {
	b := &Borrower{giveBack: giveBack, unmap: unmap}
	b.chunk.data, b.chunk.access, b.chunk.borrower, b.chunk.lastQueue = memory, driver.AccessLocalWrite, b, &b.lastQueue
	return b
}

// Borrow returns a block, with one reference, of the n bytes at offset. They must lie in the memory.
func (b *Borrower) Borrow(offset, n int) *Block {
	b.mu.Lock()
	block := b.spare
	if block == nil {
		block = &Block{chunk: &b.chunk}
	}
	b.spare = block.next
	b.stats.Blocks++
	b.stats.Mapped += n
	b.mu.Unlock()
	block.data, block.start = b.chunk.data[offset:offset+n:offset+n], offset
	return block
}

func (b *Borrower) reclaim(block *Block) {
	b.giveBack(block.start)
	b.mu.Lock()
	b.stats.Blocks--
	b.stats.Mapped -= len(block.data)
	block.next, b.spare = b.spare, block
	last := b.closed && b.stats.Blocks == 0
	b.mu.Unlock()
	if last {
		b.unmap()
	}
}

// Stats counts the blocks that are held, and their bytes as Mapped.
func (b *Borrower) Stats() PoolStats {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.stats
}

// Close is called once, after the last Borrow. Blocks that are held stay usable.
func (b *Borrower) Close() {
	b.mu.Lock()
	b.closed = true
	unused := b.stats.Blocks == 0
	b.mu.Unlock()
	if unused {
		b.unmap()
	}
}

// KeepHeader returns a copy of a message's header that lasts as long as the caller's reference, which
// is the only one. It is for a borrowed block, which has no room behind its bytes.
func (b *Block) KeepHeader(header []byte) []byte {
	b.header = append(b.header[:0], header...)
	return b.header
}
