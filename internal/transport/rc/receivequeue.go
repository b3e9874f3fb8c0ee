package rc

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// A receiveQueue is a device context's shared receive queue. A slot whose memory goes to a reader
// with its message gets other memory: at once if the pool has some idle, and otherwise from a
// goroutine that may map and register it. Half the slots always keep theirs, and the messages in
// those are copied out, so a slow reader cannot make the queue run dry.
type receiveQueue struct {
	memory         *memory
	base, capacity int
	poll           sync.Locker
	fail           func(error) // called under the poll lock
	growing        sync.Mutex  // held while memory is on its way to a slot
	growers        sync.WaitGroup

	// Guarded by the poll lock.
	srq      driver.SRQ   // nil once closed
	slots    []*mem.Block // by wr_id; nil for one that is bare
	bare     []uint32
	unposted []uint32
	consumed int // since the last post
	lent     int // blocks that readers hold, or a few more
	links    int
	boost    int // a larger target, since the queue ran low
	ranLowAt int // the boost at the last tidying
	refill   refillState

	// These are only room for the work of one call.
	blocks   []*mem.Block
	requests receiveRequests
}

type refillState uint8

const (
	refillIdle    refillState = iota
	refillRunning             // on a goroutine
	refillRefused             // by the pool, and not tried again before the next tidying
)

func (r *receiveQueue) open(poll sync.Locker, fail func(error)) error {
	r.poll, r.fail, r.blocks = poll, fail, make([]*mem.Block, 2*maxRepost)
	srq, err := r.memory.domain.PD().CreateSRQ(driver.SRQConfig{Depth: r.capacity, MaxSGE: 1})
	if err != nil {
		return fmt.Errorf("create shared receive queue: %w", err)
	}
	poll.Lock()
	r.srq = srq
	poll.Unlock()
	return r.grow()
}

// target is how many slots should have memory.
func (r *receiveQueue) target() int {
	return min(max(min(r.base+r.links, connSlots), r.base, r.boost), r.capacity)
}

func (r *receiveQueue) owned() int { return len(r.slots) - len(r.bare) }

// data is the memory of a slot that has just completed. The caller then calls lend or recycle.
func (r *receiveQueue) data(slot uint32) []byte { return r.slots[slot].Bytes() }

// lend takes a slot's memory for a message of this size, or else returns nil.
func (r *receiveQueue) lend(slot uint32, size int) *mem.Block {
	if !r.mayLend(size) {
		r.fill()
		r.overtakeRefill(size)
		if !r.mayLend(size) {
			return nil
		}
	}
	block := r.slots[slot]
	r.slots[slot], r.bare = nil, append(r.bare, slot)
	r.lent++
	r.consumed++
	return block
}

func (r *receiveQueue) mayLend(size int) bool {
	return r.owned() > r.target()/2 && r.lent < lendLimit(size, r.capacity)
}

// overtakeRefill finds memory for one slot, if a burst has outrun the refill and a message would be
// copied only for that reason. It may map and register under the poll lock, where the copy would map too.
func (r *receiveQueue) overtakeRefill(size int) {
	if r.owned() > r.target()/2 || r.lent >= lendLimit(size, r.capacity) || r.refill == refillRefused {
		return
	}
	if block, err := r.memory.pinned.TryGet(slotSize); err == nil {
		r.install(block)
	}
}

// recycle has a slot posted again with the memory that it has, but not before the next repost.
func (r *receiveQueue) recycle(slot uint32) {
	r.unposted = append(r.unposted, slot)
	r.consumed++
}

// repost posts the consumed slots, once they are a batch or an eighth of all.
func (r *receiveQueue) repost(batch int) {
	if r.consumed > 0 && r.consumed >= min(r.owned()/8, batch) {
		r.replenish()
	}
}

func (r *receiveQueue) replenish() {
	if r.srq == nil { // a last poll may come after close
		return
	}
	for r.owned() > r.target() && len(r.unposted) > 0 {
		slot := r.unposted[len(r.unposted)-1]
		r.slots[slot].Unref()
		r.slots[slot], r.bare, r.unposted = nil, append(r.bare, slot), r.unposted[:len(r.unposted)-1]
	}
	if r.owned() < r.target() {
		r.fill()
	}
	if r.owned() < r.target() {
		r.startRefill()
	}
	r.post()
}

// fill gives bare slots the memory that the pool has idle, and learns how much is lent.
func (r *receiveQueue) fill() {
	blocks := r.blocks[:min(max(r.target()-r.owned(), 0), len(r.blocks))]
	taken, inUse := r.memory.pinned.TakeIdleBlocks(slotSize, blocks)
	for _, block := range blocks[:taken] {
		r.install(block)
	}
	r.lent = inUse - r.owned()
}

func (r *receiveQueue) install(block *mem.Block) {
	slot := uint32(len(r.slots))
	if last := len(r.bare) - 1; last >= 0 {
		slot, r.bare = r.bare[last], r.bare[:last]
		r.slots[slot] = block
	} else {
		r.slots = append(r.slots, block)
	}
	r.unposted = append(r.unposted, slot)
}

func (r *receiveQueue) post() {
	r.consumed = 0
	if len(r.unposted) == 0 || r.srq == nil {
		return
	}
	wrs := r.requests.get(len(r.unposted))
	for i, slot := range r.unposted {
		describeReceive(&wrs[i], requestID(driver.OpRecv, 0, slot), r.slots[slot], r.memory.domain)
	}
	if _, err := r.srq.PostRecv(wrs); err != nil {
		r.fail(fmt.Errorf("post receives: %w", err))
	}
	r.unposted = r.unposted[:0]
}

func (r *receiveQueue) startRefill() {
	if r.refill == refillIdle && r.srq != nil {
		r.refill = refillRunning
		r.growers.Go(func() { _ = r.grow() }) // the slots that it has are enough to work with
	}
}

// grow gives memory to as many slots as the target says, and may map and register it. It is an error
// only to end up with too few to work at all.
func (r *receiveQueue) grow() (err error) {
	r.growing.Lock()
	defer r.growing.Unlock()
	r.poll.Lock()
	for err == nil && r.srq != nil && r.owned() < r.target() {
		get := r.memory.pinned.TryGet
		if len(r.slots) < minSlots {
			get = r.memory.pinned.TryGetEssential
		}
		r.poll.Unlock()
		var block *mem.Block
		block, err = get(slotSize)
		r.poll.Lock()
		switch {
		case err != nil:
		case r.owned() < r.target():
			r.install(block)
			r.post()
		default:
			block.Unref()
		}
	}
	r.refill = refillIdle
	if err != nil {
		r.refill = refillRefused
	}
	srq, slots, target := r.srq, len(r.slots), r.target()
	r.poll.Unlock()

	if srq != nil && r.capacity > connSlots && target < r.capacity {
		_ = srq.SetLimit(target / 8) // a device without that event keeps to the usual number
	}
	if slots < minSlots && err != nil {
		return fmt.Errorf("receive slots: %w", err)
	}
	return nil
}

// ranLow doubles the slots, after the device has said that few were left.
func (r *receiveQueue) ranLow() {
	r.poll.Lock()
	defer r.poll.Unlock()
	r.boost = 2 * r.target()
	r.startRefill()
}

// tidy lets a boost fade while the queue does not run low. A receive cannot be taken back from the
// device, so surplus slots go as they are consumed.
func (r *receiveQueue) tidy() {
	r.poll.Lock()
	defer r.poll.Unlock()
	fading := r.boost > 0 && r.boost == r.ranLowAt
	if fading {
		r.boost -= r.boost/4 + 1
	}
	r.ranLowAt = r.boost
	if r.refill == refillRefused {
		r.refill = refillIdle
	}
	if fading || r.owned() < r.target() {
		r.startRefill()
	}
}

// whileSteady calls count, under the poll lock, with the number of blocks that the slots hold.
func (r *receiveQueue) whileSteady(count func(slots int)) {
	r.growing.Lock()
	defer r.growing.Unlock()
	r.poll.Lock()
	defer r.poll.Unlock()
	count(r.owned())
}

// close is called when no queue pair is left.
func (r *receiveQueue) close() error {
	r.poll.Lock()
	srq := r.srq
	r.srq = nil
	r.poll.Unlock()
	r.growers.Wait()
	if srq == nil {
		return nil
	}
	if err := srq.Close(); err != nil {
		return fmt.Errorf("destroy shared receive queue: %w", err)
	}
	r.poll.Lock()
	defer r.poll.Unlock()
	for _, block := range r.slots {
		if block != nil {
			block.Unref()
		}
	}
	r.slots, r.bare, r.unposted = nil, nil, nil
	return nil
}
