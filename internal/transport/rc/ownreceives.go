package rc

import (
	"fmt"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// ownReceives is the receive queue of a link that cannot use a shared one. The poll lock guards it.
//
// An idle link has a few short receives. Their number doubles while frames keep coming, and when the peer has a
// longer frame, the link borrows long ones from its device context's stock. A receive cannot be taken back
// from the device, so to shrink again the link asks the peer to use them up.
//
//	         SignalWantLong
//	short  ------------------>  long
//	       <------------------
//	         a tidying with no long frame since the last, or another link's need
//
// A peer without wire.FeatureFrameCredit hears nothing of this. All its receives are long, and its NIC
// tries again when it finds none.
type ownReceives struct {
	stock    *receiveStock
	queue    *sendQueue
	failure  *failure
	qp       driver.QP
	id       uint32
	credited bool

	// The receives are numbered from 0, and complete in that order.
	blocks                  []*mem.Block // of those that are posted, by number; the length is a power of two
	used, announced, posted uint32
	flushed                 chan struct{} // has a token once the link has failed and none is posted

	blockSize int          // of the link's own blocks
	owned     int          // how many it has; never below idleReceives, so that signals can always arrive
	spare     []*mem.Block // those of them that are not posted
	borrowed  int          // blocks of the stock that are posted

	target    int // how many receives to have posted
	entries   int // of the completion queue, that the link has reserved
	wantsLong bool
	sinceGrow int       // arrivals
	sinceTidy int       // arrivals
	sawLong   bool      // since the last tidying
	askedAt   time.Time // when others were first seen to wait, since the peer last used a long receive
}

func (o *ownReceives) outstanding() int { return int(o.posted - o.used) }

// open posts the first receives, which the link's Attach has announced.
func (o *ownReceives) open() {
	o.postOwn(idleReceives)
	o.submit(0)
	o.announced = o.posted
}

// take returns the memory of the receive that has just completed. The caller then calls lend or recycle.
func (o *ownReceives) take() *mem.Block {
	at := o.used % uint32(len(o.blocks))
	block := o.blocks[at]
	o.blocks[at] = nil
	if o.used++; o.isBorrowed(block) {
		o.borrowed--
		o.askedAt = time.Time{}
	}
	return block
}

func (o *ownReceives) isBorrowed(block *mem.Block) bool { return len(block.Bytes()) > o.blockSize }

// arrived counts a frame or an announcement of this length. A bare frame was judged with its trailer.
func (o *ownReceives) arrived(length int) {
	o.sinceGrow++
	o.sinceTidy++
	o.sawLong = o.sawLong || length > wire.ShortReceive-wire.TrailerSize
}

// lend reports whether a block may go to a reader, with a message of this size.
func (o *ownReceives) lend(block *mem.Block, size int) bool {
	if o.isBorrowed(block) {
		return o.stock.lend(size)
	}
	pool := o.stock.memory.pinned
	if size < o.blockSize/maxLentWaste {
		if _, inUse := pool.TakeIdleBlocks(o.blockSize, nil); !o.credited || inUse-o.stock.short >= lendLimit(size, o.stock.capacity) {
			return false
		}
	}
	replacement, err := pool.TryGet(o.blockSize)
	if err == nil {
		o.spare = append(o.spare, replacement)
	}
	return err == nil
}

// own counts blocks that the link has gained, or lost.
func (o *ownReceives) own(n int) {
	if o.owned += n; o.credited {
		o.stock.short += n
	}
}

// recycle keeps a block, whose bytes stay as they are until the next refill.
func (o *ownReceives) recycle(block *mem.Block) {
	if o.isBorrowed(block) {
		o.stock.put(block)
	} else {
		o.spare = append(o.spare, block)
	}
}

// wantLong takes a SignalWantLong. One that comes before a long receive is out of date.
func (o *ownReceives) wantLong() {
	if !o.wantsLong && o.borrowed == 0 {
		o.wantsLong, o.sawLong, o.target, o.sinceGrow = true, true, idleReceives, 0
		o.stock.borrowers[o] = struct{}{}
	}
}

// refill posts and announces receives, once the peer has used half of its credit. An announcement takes one of
// the peer's receives and gives it at least two, so announcements do not keep each other going.
func (o *ownReceives) refill() {
	if o.failure.Stopping() {
		o.noteFlush()
		return
	}
	if int(int32(o.announced-o.used)) > o.target/2 {
		return
	}
	o.resize()
	first, long := o.posted, 0
	if o.wantsLong {
		long = o.postBorrowed(o.target - o.outstanding())
	} else {
		o.postOwn(o.target - o.outstanding())
	}
	if o.wantsLong && o.borrowed == 0 { // announcing short receives would only have the peer ask again
		o.postOwn(idleReceives/2 - o.outstanding())
		o.submit(first)
		o.stock.await(o)
		return
	}
	o.submit(first)
	o.target = max(min(o.target, o.outstanding()), idleReceives)
	if o.wantsLong && (o.outstanding() < idleReceives || o.stock.contended()) {
		o.reclaim(long)
	} else if o.announced != o.posted {
		o.announce(wire.SignalPosted, long)
	}
}

// resize doubles the target if that many frames have come, and gives up what is beyond it.
func (o *ownReceives) resize() {
	most := o.stock.mostReceives(o)
	if o.sinceGrow >= o.target {
		o.target, o.sinceGrow = 2*o.target, 0
	}
	o.target = min(o.target, most)
	o.entries = o.stock.reserveEntries(o.entries, max(o.target, o.outstanding()))
	o.target = min(o.target, o.entries)
	keep := o.target
	if o.wantsLong {
		keep = idleReceives
	}
	for last := len(o.spare) - 1; last >= 0 && o.owned > keep; last-- {
		o.spare[last].Unref()
		o.spare[last], o.spare = nil, o.spare[:last]
		o.own(-1)
	}
}

// postOwn adds up to n receives of the link's own memory.
func (o *ownReceives) postOwn(n int) {
	for range n {
		if last := len(o.spare) - 1; last >= 0 {
			o.add(o.spare[last])
			o.spare[last], o.spare = nil, o.spare[:last]
		} else if block, err := o.stock.memory.pinned.TryGet(o.blockSize); err == nil {
			o.add(block)
			o.own(1)
		} else {
			return
		}
	}
}

// postBorrowed adds up to n long receives, and returns how many.
func (o *ownReceives) postBorrowed(n int) (added int) {
	for ; added < n; added++ {
		block := o.stock.take(o)
		if block == nil {
			break
		}
		o.add(block)
		o.borrowed++
	}
	return added
}

func (o *ownReceives) add(block *mem.Block) {
	o.blocks[o.posted%uint32(len(o.blocks))] = block
	o.posted++
}

// submit gives the device the receives from the number first on.
func (o *ownReceives) submit(first uint32) {
	if first == o.posted {
		return
	}
	wrs := o.stock.requests.get(int(o.posted - first))
	for i := range wrs {
		block := o.blocks[(first+uint32(i))%uint32(len(o.blocks))]
		describeReceive(&wrs[i], requestID(driver.OpRecv, o.id, 0), block, o.stock.memory.domain)
	}
	taken, err := o.qp.PostRecv(wrs)
	if err == nil {
		return
	}
	o.failure.Abort(transport.Refused, fmt.Errorf("post receives: %w", err))
	for o.posted != first+uint32(taken) { // no completion will come for these
		o.posted--
		block := o.blocks[o.posted%uint32(len(o.blocks))]
		if o.recycle(block); o.isBorrowed(block) {
			o.borrowed--
		}
	}
}

func (o *ownReceives) announce(kind wire.SignalKind, long int) {
	if o.announced = o.posted; o.credited {
		o.queue.announce(wire.Signal{Kind: kind, Posted: o.posted, Long: long})
	}
}

// reclaim goes back to the receives of an idle link. The last long of those that are posted are news to the peer.
func (o *ownReceives) reclaim(long int) {
	o.wantsLong, o.target, o.sinceGrow = false, idleReceives, 0
	delete(o.stock.borrowers, o)
	o.announce(wire.SignalReclaim, long)
}

// tidy reclaims the receives that the traffic since its last call has not needed.
func (o *ownReceives) tidy() {
	if o.target > max(o.sinceTidy, idleReceives) || o.wantsLong && o.borrowed > 0 && !o.sawLong {
		o.reclaim(0)
	}
	o.sinceTidy, o.sinceGrow, o.sawLong = 0, 0, false
}

// endIfHoarding ends the link if its peer has kept long receives from other links for longer than patience.
func (o *ownReceives) endIfHoarding(contended bool, patience time.Duration) {
	switch {
	case !contended || o.borrowed == 0:
		o.askedAt = time.Time{}
	case o.askedAt.IsZero():
		o.askedAt = time.Now()
	case time.Since(o.askedAt) > patience:
		o.failure.Abort(transport.Definite, wire.Timeout(
			"the peer has not given back pinned memory that other connections wait for, within "+patience.String(), syscall.ETIMEDOUT))
	}
}

func (o *ownReceives) noteFlush() {
	if o.outstanding() == 0 && len(o.flushed) == 0 {
		o.flushed <- struct{}{}
	}
}

// awaitFlush waits, for a bounded time, until a stopped queue pair has completed every receive. Frames may be
// among them, and no completion may outlast the link's entries in the completion queue. It takes the poll lock itself.
func (o *ownReceives) awaitFlush() {
	o.stock.poll.Lock()
	o.noteFlush()
	o.stock.poll.Unlock()
	select {
	case <-o.flushed:
	case <-time.After(flushWait):
	}
}

// close frees the link's memory. Unless the queue pair was destroyed, the device may still reach what is
// posted, and that stays held.
func (o *ownReceives) close(destroyed bool) {
	for destroyed && o.outstanding() > 0 {
		o.recycle(o.take())
	}
	for _, block := range o.spare {
		block.Unref()
	}
	o.spare = nil
	o.own(-o.owned)
	o.stock.leave(o)
}
