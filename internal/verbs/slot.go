package verbs

import (
	"encoding/binary"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// MaxEntries bounds a CQ, so that a wr_id has room for the number of any slot.
const MaxEntries = 1 << slotBits

// A wr_id is a slot's number, the kind of its request and its generation, from the low bits up.
const (
	slotBits = 24
	kindBits = 8
)

// A Holder is something besides memory that a request keeps in use.
type Holder interface {
	// RequestEnded is called once for each request, under the lock of a CQ.
	RequestEnded(op driver.Op, succeeded bool)
}

// A Request is what has to be kept until the device has finished with a work request.
type Request struct {
	ID     uint64 // the wr_id, once a slot has taken the request over
	Op     driver.Op
	Length uint32
	Future completion.Future // zero if nobody waits for it
	Blocks []*mem.Block      // a reference to each
	Holder Holder
}

// Release gives back what the request holds. It comes before the future resolves, so that whoever
// waited can close the region at once.
func (r *Request) Release(succeeded bool) {
	for i, block := range r.Blocks {
		block.Unref()
		r.Blocks[i] = nil
	}
	r.Blocks = r.Blocks[:0]
	if r.Holder != nil {
		r.Holder.RequestEnded(r.Op, succeeded)
		r.Holder = nil
	}
}

func (r *Request) resolve(result *completion.Result) {
	if !r.Future.IsZero() {
		r.Future.ResolveFrom(result)
		r.Future = completion.Future{}
	}
}

// Abandon ends a request that never reached the device.
func (r *Request) Abandon(err error) {
	r.Release(false)
	if !r.Future.IsZero() {
		r.Future.Abandon(err)
		r.Future = completion.Future{}
	}
}

// describe makes result that of a request that succeeded.
func (r *Request) describe(result *completion.Result, wc *driver.WC) {
	result.WC = *wc
	if r.Op != driver.OpRecv {
		result.WC.Length = r.Length
	}
	if r.Op == driver.OpCompareSwap || r.Op == driver.OpFetchAdd {
		result.Value = binary.NativeEndian.Uint64(r.Blocks[0].Bytes())
	}
}

// A slot holds a posted request. Its generation changes when it is freed, so that a completion
// which outlives a request, as after a reset, cannot reach the slot's next one.
type slot struct {
	Request
	number     uint32
	generation uint32
	queue      *WorkQueue // nil while the slot is free
	prev, next *slot
}

func (s *slot) id() uint64 {
	return uint64(s.generation)<<(slotBits+kindBits) | uint64(s.Op)<<slotBits | uint64(s.number)
}

func (c *CQ) lookup(id uint64) *slot {
	number := id & (MaxEntries - 1)
	if number >= uint64(len(c.slots)) {
		return nil
	}
	if s := c.slots[number]; s.queue != nil && s.id() == id {
		return s
	}
	return nil
}

// occupy moves a request into a slot, and leaves it the empty room that the slot had for blocks.
func (c *CQ) occupy(r *Request) *slot {
	s := c.free
	if s == nil {
		s = &slot{number: uint32(len(c.slots))}
		c.slots = append(c.slots, s)
	}
	c.free = s.next
	s.Op, s.Length = r.Op, r.Length
	s.Future, r.Future = r.Future, completion.Future{}
	if len(r.Blocks) > 0 {
		s.Blocks, r.Blocks = r.Blocks, s.Blocks
	}
	if r.Holder != nil {
		s.Holder, r.Holder = r.Holder, nil
	}
	return s
}

func (c *CQ) vacate(s *slot) {
	s.generation++
	s.queue, s.prev, s.next = nil, nil, c.free
	c.free = s
}
