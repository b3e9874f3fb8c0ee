//go:build linux

package shm

import (
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/page"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// minLoan is the shortest message that is quicker to lend than to copy twice. No two loans start within
// the same minLoan bytes, so an offset divided by it numbers a loan.
const minLoan = 2 << 10

// A returnTable is the start of an arena. A borrower sets the bit of each loan that it has finished with,
// and then that word's bit in the summary. Nobody waits for a return, so there is no doorbell.
type returnTable struct {
	summary [arenaSpan / minLoan / 64 / 64]atomic.Uint64
	loans   [arenaSpan / minLoan / 64]atomic.Uint64
}

func splitArena(mapping []byte) (*returnTable, []byte) {
	return (*returnTable)(unsafe.Pointer(&mapping[0])), mapping[partAlign:]
}

func (t *returnTable) giveBack(offset int) {
	loan := offset / minLoan
	t.loans[loan/64].Or(1 << (loan % 64))
	t.summary[loan/64/64].Or(1 << (loan / 64 % 64))
}

// takeBits clears a word, and yields the number of each bit that was set.
func takeBits(word *atomic.Uint64, yield func(bit int)) {
	if word.Load() == 0 {
		return
	}
	for set := word.Swap(0); set != 0; set &= set - 1 {
		yield(bits.TrailingZeros64(set))
	}
}

// An arena is the shared memory that we allocate a peer's messages from. It implements transport.Lender,
// and its methods are safe from many goroutines.
type arena struct {
	space   space
	returns *returnTable
	pool    *mem.Pool
	maxLoan int
	broken  func(error) // is told of a return that breaks the rules

	mu     sync.Mutex
	loans  map[int]*mem.Block // nil once closed
	misses atomic.Uint64
}

func newArena(mapping []byte, shared *budget, broken func(error)) *arena {
	a := &arena{broken: broken, loans: map[int]*mem.Block{}}
	a.returns, a.space.data = splitArena(mapping)
	a.space.mapping, a.space.budget, a.space.free = mapping, shared, []extent{{0, arenaSpan}}
	limit := min(shared.limit, arenaSpan)
	a.pool, a.maxLoan = mem.NewPool(mem.PoolConfig{Limit: limit, Access: driver.AccessLocalWrite, Source: &a.space}), limit/4
	return a
}

// Lends refuses a view that would not start on a 4 KiB boundary, if it is long enough for the reader to expect that.
func (a *arena) Lends(view mem.View) bool {
	n := len(view.Data)
	return n >= minLoan && view.Block.Chunk().From(&a.space) && !view.Block.Shared() &&
		(n < wire.AlignedFrom || mem.Addr(view.Data)%wire.AlignedFrom == 0)
}

// AllocLendable looks for returned loans only when no block is free, since that costs cache misses.
func (a *arena) AllocLendable(n int) *mem.Block {
	if n < minLoan || n > a.maxLoan {
		return nil
	}
	if block := a.pool.TakeIdle(n); block != nil {
		return block
	}
	a.collect()
	block, err := a.pool.TryGet(n)
	if err != nil {
		a.misses.Add(1)
	}
	return block
}

// lend takes the view's reference until the peer returns it, and gives the view's offset.
func (a *arena) lend(view mem.View) int {
	offset := a.space.offsetOf(view.Data)
	a.mu.Lock()
	a.loans[offset/minLoan] = view.Block
	a.mu.Unlock()
	return offset
}

// collect takes back what the peer has returned, and gives the number of loans that are left.
func (a *arena) collect() (lent int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i := 0; i < len(a.returns.summary) && len(a.loans) > 0; i++ {
		takeBits(&a.returns.summary[i], func(bit int) {
			word := i*64 + bit
			takeBits(&a.returns.loans[word], func(bit int) { a.takeBack(word*64 + bit) })
		})
	}
	return len(a.loans)
}

func (a *arena) takeBack(loan int) {
	block := a.loans[loan]
	if block == nil {
		a.broken(wire.Violation(fmt.Sprintf("it returned the offset %d, which was not on loan", loan*minLoan)))
		return
	}
	delete(a.loans, loan)
	block.Unref()
}

func (a *arena) tidy() error {
	a.collect()
	return a.pool.Trim()
}

// stats leaves out the blocks that only the peer holds.
func (a *arena) stats() mem.PoolStats {
	lent := a.collect()
	stats := a.pool.Stats()
	stats.Blocks -= lent
	return stats
}

// close is called once no link is left, and reports whether our user still holds blocks. A peer that keeps
// its loans may still be reading them, so their bytes are neither reused nor freed.
func (a *arena) close(peerKeepsLoans bool) (held bool, err error) {
	lent := a.collect()
	err = a.pool.Close()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.space.abandon(peerKeepsLoans && lent > 0)
	for _, block := range a.loans {
		block.Forfeit()
	}
	a.loans = nil
	return a.pool.Stats().Blocks > 0, err
}

// A peersArena is the mapping that the peer lends from. It implements mem.Lender.
type peersArena []byte

func (a peersArena) GiveBack(offset int) {
	returns, _ := splitArena(a)
	returns.giveBack(offset)
}

// Discard frees the whole pages of part.
func (a peersArena) Discard(part []byte) {
	if pages := page.Within(part); len(pages) > 0 {
		_ = freePages(pages) // they go with the segment otherwise
	}
}

func (a peersArena) Unmap() { unmap(a) }
