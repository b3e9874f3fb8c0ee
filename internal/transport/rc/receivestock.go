package rc

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A receiveStock is what the links of a device context without a shared receive queue have in common: the memory
// for long receives, and the completion queue's entries. The poll lock guards it.
//
// It never has fewer than minSlots blocks, and links that find none wait their turn while the others give
// theirs back. One whose peer will not is ended. So a long frame arrives in the end, however little memory can be pinned.
type receiveStock struct {
	memory   *memory
	poll     sync.Locker
	depth    int           // of each link's receive queue
	capacity int           // in blocks
	patience time.Duration // with a peer that keeps blocks from others

	links     map[*ownReceives]struct{}
	borrowers map[*ownReceives]struct{} // those that want long receives
	waiting   []*ownReceives            // those that have none, oldest first

	free  []*mem.Block
	owned int // free or posted
	lent  int // blocks that readers hold, or a few more
	short int // blocks that links have for short receives

	entries, freeEntries int
	requests             receiveRequests
}

var errNoEntries = errors.New("its completion queue has no room for the receives of another connection: raise Config.Reactors")

func newReceiveStock(m *memory, s *sizes, peerTimeout time.Duration) *receiveStock {
	return &receiveStock{
		memory: m, depth: s.ownDepth, capacity: s.slotCapacity, entries: s.receiveEntries, freeEntries: s.receiveEntries,
		patience: peerTimeout / 4, // the links that wait must not time out first
		links:    map[*ownReceives]struct{}{}, borrowers: map[*ownReceives]struct{}{},
	}
}

func (s *receiveStock) open(poll sync.Locker) error {
	s.poll = poll
	for range minSlots {
		block, err := s.memory.pinned.TryGetEssential(slotSize)
		if err != nil {
			return fmt.Errorf("receive slots: %w", err)
		}
		s.free, s.owned = append(s.free, block), s.owned+1
	}
	return nil
}

// join gives a new link its first memory and entries. Unless it fails, the link's close must follow. It takes
// the poll lock itself.
func (s *receiveStock) join(o *ownReceives) error {
	o.stock, o.blocks, o.blockSize = s, make([]*mem.Block, 1<<bits.Len(uint(s.depth-1))), slotSize
	if o.credited {
		o.blockSize = wire.ShortReceive
	}
	var err error
	for len(o.spare) < idleReceives && err == nil {
		var block *mem.Block
		if block, err = s.memory.pinned.TryGetEssential(o.blockSize); err == nil {
			o.spare = append(o.spare, block)
		}
	}
	s.poll.Lock()
	defer s.poll.Unlock()
	if err == nil && s.freeEntries < idleReceives {
		err = errNoEntries
	}
	if err != nil {
		o.close(true)
		return fmt.Errorf("receive slots: %w", err)
	}
	o.own(idleReceives)
	o.target, o.entries = idleReceives, idleReceives
	s.links[o] = struct{}{}
	s.freeEntries -= idleReceives
	return nil
}

func (s *receiveStock) leave(o *ownReceives) {
	delete(s.links, o)
	delete(s.borrowers, o)
	s.stopWaiting(o)
	s.freeEntries += o.entries
	s.owned -= o.borrowed // the device has kept them
	s.serve()
}

func (s *receiveStock) stopWaiting(o *ownReceives) {
	if i := slices.Index(s.waiting, o); i >= 0 {
		s.waiting = slices.Delete(s.waiting, i, i+1)
	}
}

// reserveEntries takes a link from held entries towards wanted, and returns how many it has then. Half of all
// are kept for new links.
func (s *receiveStock) reserveEntries(held, wanted int) int {
	more := min(wanted-held, max(s.freeEntries-s.entries/2, 0))
	s.freeEntries -= more
	return held + more
}

// mostReceives is a link's share. No link gets over half of the stock, and links' own blocks grow only to half as
// much memory as it has, which leaves some for new links.
func (s *receiveStock) mostReceives(o *ownReceives) int {
	most := min(s.capacity*slotSize/2/o.blockSize/len(s.links), maxShortReceives)
	if !o.credited {
		most = min(most, maxUncreditedReceives)
	} else if o.wantsLong {
		most = s.capacity / max(len(s.borrowers), 2)
	}
	return min(max(most, idleReceives), s.depth)
}

// take returns a block for a long receive, or nil. It may map and register memory.
func (s *receiveStock) take(o *ownReceives) *mem.Block {
	if len(s.waiting) > 0 && s.waiting[0] != o || len(s.free) == 0 && !s.restock() {
		return nil
	}
	s.stopWaiting(o)
	last := len(s.free) - 1
	block := s.free[last]
	s.free[last], s.free = nil, s.free[:last]
	return block
}

// restock adds the blocks that the pool has idle, or else one that it has to make.
func (s *receiveStock) restock() bool {
	if s.owned >= s.capacity {
		return false
	}
	var blocks [maxRepost]*mem.Block
	taken, inUse := s.memory.pinned.TakeIdleBlocks(slotSize, blocks[:min(len(blocks), s.capacity-s.owned)])
	s.lent = inUse - taken - s.owned
	if taken == 0 {
		var err error
		if blocks[0], err = s.memory.pinned.TryGet(slotSize); err != nil {
			return false
		}
		taken = 1
	}
	s.free, s.owned = append(s.free, blocks[:taken]...), s.owned+taken
	return true
}

func (s *receiveStock) put(block *mem.Block) { s.free = append(s.free, block) }

// lend reports whether a block may go to a reader, with a message of this size.
func (s *receiveStock) lend(size int) bool {
	limit := lendLimit(size, s.capacity)
	if s.lent >= limit { // readers may have let go of some
		_, inUse := s.memory.pinned.TakeIdleBlocks(slotSize, nil)
		s.lent = inUse - s.owned
	}
	if s.lent >= limit || s.contended() || s.owned <= minSlots && !s.restock() {
		return false
	}
	s.owned--
	s.lent++
	return true
}

func (s *receiveStock) contended() bool { return len(s.waiting) > 0 }

// await queues a link that has found no block, and has the others give theirs back.
func (s *receiveStock) await(o *ownReceives) {
	if slices.Contains(s.waiting, o) {
		return
	}
	if s.waiting = append(s.waiting, o); len(s.waiting) > 1 {
		return // nobody has kept a block since the first began to wait
	}
	for other := range s.borrowers {
		if other.borrowed > 0 {
			other.reclaim(0)
		}
	}
}

// serve gives free blocks to those who wait.
func (s *receiveStock) serve() {
	for len(s.waiting) > 0 && len(s.free) > 0 {
		first := s.waiting[0]
		if first.refill(); len(s.waiting) > 0 && s.waiting[0] == first { // it has failed
			s.stopWaiting(first)
		}
	}
}

// The methods below take the poll lock themselves.

// tidy shrinks idle links, and gives the pool the blocks that nobody needs.
func (s *receiveStock) tidy() {
	s.poll.Lock()
	defer s.poll.Unlock()
	for o := range s.links {
		o.tidy()
		o.endIfHoarding(s.contended(), s.patience)
	}
	if s.contended() {
		s.restock()
		s.serve()
	}
	s.release(minSlots)
}

func (s *receiveStock) release(keep int) {
	for last := len(s.free) - 1; last >= 0 && s.owned > keep; last-- {
		s.free[last].Unref()
		s.free[last], s.free = nil, s.free[:last]
		s.owned--
	}
}

// whileSteady calls count with the number of blocks that the stock and its links hold.
func (s *receiveStock) whileSteady(count func(slots int)) {
	s.poll.Lock()
	defer s.poll.Unlock()
	slots := s.owned
	for o := range s.links {
		slots += o.owned
	}
	count(slots)
}

// close is called when no queue pair is left.
func (s *receiveStock) close() error {
	s.poll.Lock()
	defer s.poll.Unlock()
	s.release(0)
	return nil
}
