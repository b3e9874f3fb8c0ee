package mem

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/page"
)

const (
	// ringAlign keeps two blocks off the same cache line.
	ringAlign = cacheLine
	// maxSkips is how many held blocks one Cut steps over.
	maxSkips = 8
	// A ring that has room collects its releases after collectCuts cuts or collectBytes bytes. That
	// spreads the locked instruction over many cuts, and still rewinds while the bytes are cached.
	collectCuts  = 32
	collectBytes = 64 << 10
)

// A Ring cuts blocks from one contiguous arena, each behind the one before. It steps over blocks
// that are still held when it comes round, so none of them stalls it. Blocks may be released in any
// order and from any goroutine, but the caller serialises the Ring's own methods.
type Ring struct {
	chunk     Chunk
	lastQueue lastQueue
	returns   returnStack

	// The blocks in use form a circular list in order of address. It passes through edge, which
	// starts where the arena ends and ends at offset 0, so that every gap follows a block.
	edge         Block
	head         *Block // the next cut goes in the gap after it
	roomiest     *Block // precedes the widest gap that releases have lately left
	spare        *Block // records to reuse, newest first
	untilCollect int    // bytes
	stats        PoolStats

	// Once the ring is closed, releases collect for themselves, and mu guards the fields above.
	mu       sync.Mutex
	closed   bool
	unmapped bool
}

// NewRing maps a ring of size bytes, rounded up to a page. If domain is not nil, it registers the
// ring there, within the domain's budget.
func NewRing(size int, access driver.Access, domain *Domain) (*Ring, error) {
	return NewRingOn(Node{}, size, access, domain)
}

// NewRingOn is NewRing with a NUMA node to prefer.
func NewRingOn(node Node, size int, access driver.Access, domain *Domain) (*Ring, error) {
	if size <= 0 || size > MaxBlock {
		return nil, fmt.Errorf("a ring of %d bytes is outside the range of 1 to %d", size, MaxBlock)
	}
	size = page.RoundUp(size)
	r := &Ring{stats: PoolStats{Mapped: size}}
	r.chunk.access, r.chunk.returns, r.chunk.lastQueue = access, &r.returns, &r.lastQueue
	if err := r.chunk.mapMemory(size, node, domain); err != nil {
		return nil, err
	}
	r.edge.start, r.edge.prev, r.edge.after = size, &r.edge, &r.edge
	r.head, r.roomiest = &r.edge, &r.edge
	r.returns.notify = r.released
	return r, nil
}

// Cut returns a block of n bytes with one reference, aligned to 64 bytes. It makes no system call,
// and steps over only a few held blocks: if it finds no room among those it returns nil, and the
// next call goes on from there. A closed ring has no room.
func (r *Ring) Cut(n int) *Block { return r.cut(n, ringAlign, false) }

// Search is Cut, but goes a whole lap, so nil means that no gap fits.
func (r *Ring) Search(n int) *Block { return r.cut(n, ringAlign, true) }

func (r *Ring) cut(n, align int, wholeLap bool) *Block {
	if r.closed || uint(n) > uint(len(r.chunk.data)) {
		return nil
	}
	size := roundUp(max(n, 1), ringAlign)
	r.untilCollect -= max(size, collectBytes/collectCuts)
	if r.untilCollect < 0 || !r.head.fitsAfter(size, align) {
		if !r.findRoom(size, align, wholeLap) {
			return nil
		}
	}

	b := r.spare
	if b == nil {
		b = &Block{chunk: &r.chunk}
	}
	r.spare = b.next
	head := r.head
	start := roundUp(head.end, align)
	b.start, b.end, b.data = start, start+size, r.chunk.data[start:start+n:start+size]
	b.prev, b.after = head, head.after
	head.after.prev = b
	head.after, r.head = b, b
	r.stats.InUse += size
	r.stats.Blocks++
	return b
}

func (b *Block) fitsAfter(size, align int) bool { return roundUp(b.end, align)+size <= b.after.start }

func (b *Block) gapAfter() int { return b.after.start - b.end }

// findRoom collects releases, and moves the head to a gap that fits if it is not at one.
func (r *Ring) findRoom(size, align int, wholeLap bool) bool {
	r.collect()
	switch {
	case r.head.fitsAfter(size, align):
		return true
	case r.roomiest.fitsAfter(size, align):
		r.head = r.roomiest
		return true
	case size > r.stats.Mapped-r.stats.InUse:
		return false
	}
	skips := r.stats.Blocks // a lap has one gap more, and the head's has been tried
	if !wholeLap {
		skips = min(skips, maxSkips)
	}
	for range skips {
		if r.head = r.head.after; r.head.fitsAfter(size, align) {
			return true
		}
	}
	return false
}

// collect takes released blocks out of the list. The head falls back over them, so an empty ring
// starts again at offset 0.
func (r *Ring) collect() {
	r.untilCollect = collectBytes
	for list := r.returns.takeAll(); list != nil; {
		b, before := list, list.prev
		list = b.next
		before.after, b.after.prev = b.after, before
		if r.head == b {
			r.head = before
		}
		if r.roomiest == b || before.gapAfter() > r.roomiest.gapAfter() {
			r.roomiest = before
		}
		r.stats.InUse -= b.end - b.start
		r.stats.Blocks--
		b.next, r.spare = r.spare, b
	}
}

// Stats takes a snapshot. It also works after Close.
func (r *Ring) Stats() PoolStats {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.collect()
	return r.stats
}

// Close ends cutting. Held blocks stay readable, and the last release unmaps the arena. It is safe
// to call twice.
func (r *Ring) Close() error {
	r.refuseCuts()
	return r.unmapIfDone()
}

func (r *Ring) refuseCuts() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.returns.watch()
}

// released follows each release once the ring is closed, when nobody is left to hear of a failure.
func (r *Ring) released() { _ = r.unmapIfDone() }

// unmapIfDone gives the arena back if the ring is closed and no block is held.
func (r *Ring) unmapIfDone() error {
	r.mu.Lock()
	done := false
	if r.closed && !r.unmapped {
		r.collect()
		done = r.stats.Blocks == 0
		r.unmapped = done
	}
	r.mu.Unlock()
	if !done {
		return nil
	}
	err := r.chunk.destroy()
	r.mu.Lock()
	r.stats.Mapped = 0
	r.mu.Unlock()
	return err
}
