package mem

import "sync/atomic"

// A Block is a counted range of a chunk. Handles and posted requests each hold one reference, and
// the range is reused only when the last is gone.
type Block struct {
	chunk *Chunk
	data  []byte
	// shares is the number of references less one, so that a sole owner needs no atomic write.
	shares atomic.Int32
	cache  *Cache // that has adopted the block
	next   *Block // in a return stack, a free list, or a region's list of blocks in use
	prev   *Block // in a region's or a ring's list of blocks in use

	// A ring's block takes up the offsets from start to end, and after is the next block by address.
	after      *Block
	start, end int

	own   handle   // saves the first handle an allocation
	parts []handle // likewise for Part

	header []byte // see KeepHeader
}

// Bytes is the range as long as it was asked for.
func (b *Block) Bytes() []byte { return b.data }

// Chunk is the memory that the block is part of.
func (b *Block) Chunk() *Chunk { return b.chunk }

// Ref adds n references. The caller holds one already.
func (b *Block) Ref(n int) { b.shares.Add(int32(n)) }

// Shared reports whether there is another reference than the caller's.
func (b *Block) Shared() bool { return b.shares.Load() != 0 }

// Forfeit is Unref for the only reference to a closed pool's block that a peer may still be reading.
// It leaves the bytes as they are.
func (b *Block) Forfeit() { b.chunk.returns.push(b, b) }

// Unref drops one reference.
func (b *Block) Unref() {
	if b.wasLast() && !b.returnDirectly() {
		b.chunk.returns.push(b, b)
	}
}

func (b *Block) wasLast() bool {
	if b.shares.Load() != 0 {
		if b.shares.Add(-1) >= 0 {
			return false
		}
		b.shares.Store(0)
	}
	return true
}

// returnDirectly gives an unreferenced block back to its region, borrower or cache. If it reports false, the
// caller pushes the block on its chunk's return stack.
func (b *Block) returnDirectly() bool {
	if region := b.chunk.region; region != nil {
		region.reclaim(b)
		return true
	}
	poison(b)
	if borrower := b.chunk.borrower; borrower != nil {
		borrower.reclaim(b)
		return true
	}
	return b.cache != nil && b.cache.keep(b)
}

// joinList puts the block first in a region's or a borrower's list of blocks in use.
func (b *Block) joinList(first **Block) {
	if b.prev, b.next = nil, *first; b.next != nil {
		b.next.prev = b
	}
	*first = b
}

func (b *Block) leaveList(first **Block) {
	if b.prev != nil {
		b.prev.next = b.next
	} else {
		*first = b.next
	}
	if b.next != nil {
		b.next.prev = b.prev
	}
}

// UnrefAll drops the reference of each view that has one. A run of blocks from one pool or ring goes
// back with one locked instruction.
func UnrefAll(views []View) {
	var newest, oldest *Block
	for i := range views {
		b := views[i].Block
		if b == nil || !b.wasLast() || b.returnDirectly() {
			continue
		}
		if newest != nil && newest.chunk.returns != b.chunk.returns {
			newest.chunk.returns.push(newest, oldest)
			newest = nil
		}
		if newest == nil {
			oldest = b
		}
		b.next, newest = newest, b
	}
	if newest != nil {
		newest.chunk.returns.push(newest, oldest)
	}
}
