package mem

import (
	"errors"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errPeersMemory = errors.New("memory that a peer has lent is not registered whole")

// A Lender is a peer's memory, as a Borrower needs it.
type Lender interface {
	// GiveBack returns the block at an offset.
	GiveBack(offset int)
	// Discard says that nobody wants the bytes of a range any more.
	Discard(part []byte)
	// Unmap is called once, when the borrower is closed and no block is held.
	Unmap()
}

// A Borrower makes blocks of the memory that a peer lends. Its methods are safe from many goroutines.
type Borrower struct {
	chunk     Chunk
	lastQueue lastQueue
	lender    Lender

	mu          sync.Mutex
	held, spare *Block
	stats       PoolStats
	closed      bool
}

// NewBorrower wraps a peer's memory.
func NewBorrower(memory []byte, lender Lender) *Borrower {
	b := &Borrower{lender: lender}
	b.chunk.data, b.chunk.access, b.chunk.borrower, b.chunk.lastQueue = memory, driver.AccessLocalWrite, b, &b.lastQueue
	return b
}

// Borrow returns a block, with one reference, of the n bytes at offset. They must lie in the memory.
func (b *Borrower) Borrow(offset, n int) *Block {
	b.mu.Lock()
	defer b.mu.Unlock()
	block := b.spare
	if block == nil {
		block = &Block{chunk: &b.chunk}
	}
	b.spare = block.next
	block.data, block.start = b.chunk.data[offset:offset+n:offset+n], offset
	block.joinList(&b.held)
	b.stats.Blocks++
	b.stats.Mapped += n
	return block
}

func (b *Borrower) reclaim(block *Block) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed { // the lender may no longer be there to free it
		b.lender.Discard(block.data)
	}
	b.lender.GiveBack(block.start)
	b.stats.Blocks--
	b.stats.Mapped -= len(block.data)
	block.leaveList(&b.held)
	block.next, b.spare = b.spare, block
	if b.closed && b.held == nil {
		b.lender.Unmap()
	}
}

// Stats counts the blocks that are held, and their bytes as Mapped.
func (b *Borrower) Stats() PoolStats {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.stats
}

// Close is called once, after the last Borrow. Blocks that are held stay usable. If the lender has no more
// use for its memory, Close discards all the rest, so that one held block does not keep it.
func (b *Borrower) Close(lenderIsDone bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed = true; lenderIsDone {
		b.discardGaps()
	}
	if b.held == nil {
		b.lender.Unmap()
	}
}

func (b *Borrower) discardGaps() {
	var held []*Block
	for block := b.held; block != nil; block = block.next {
		held = append(held, block)
	}
	slices.SortFunc(held, func(x, y *Block) int { return x.start - y.start })
	end := 0
	for _, block := range held {
		b.lender.Discard(b.chunk.data[end:max(end, block.start)])
		end = max(end, block.start+len(block.data))
	}
	b.lender.Discard(b.chunk.data[end:])
}

// KeepHeader returns a copy of a message's header that lasts as long as the caller's reference, which
// is the only one. It is for a borrowed block, which has no room behind its bytes.
func (b *Block) KeepHeader(header []byte) []byte {
	b.header = append(b.header[:0], header...)
	return b.header
}
