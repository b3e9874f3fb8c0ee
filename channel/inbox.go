package channel

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An arrival is a message that waits for Recv, and any that are packed behind it.
type arrival struct {
	block           *mem.Block // with a reference for each message
	header, payload []byte
	rest            []byte // further records, and room for more
	part            int    // how many came before
	charge          uint32
	slot            bool     // the block was a receive slot
	large           *inbound // in place of the above, until the message is whole
}

// advance moves on to the next record.
func (a *arrival) advance() {
	a.header, a.payload, a.rest, _ = wire.NextRecord(a.rest)
	a.charge = wire.Charge(len(a.header), len(a.payload))
}

// release drops the references of the messages that are left.
func (a *arrival) release() {
	for ; len(a.rest) > 0; a.advance() {
		a.block.Unref()
	}
	if a.block != nil {
		a.block.Unref()
	}
}

// An inbox is a ring of arrivals, which credit bounds.
type inbox struct {
	ring        []arrival // its length is zero or a power of two
	first, size int
	slots       int // arrivals that hold a receive slot's memory
}

func (in *inbox) at(i int) *arrival { return &in.ring[(in.first+i)&(len(in.ring)-1)] }

// push returns a blank arrival at the end, which is valid until the next push.
func (in *inbox) push() *arrival {
	if in.size == len(in.ring) {
		ring := make([]arrival, max(2, 2*in.size))
		for i := range in.size {
			ring[i] = *in.at(i)
		}
		in.ring, in.first = ring, 0
	}
	in.size++
	return in.at(in.size - 1)
}

// pop forgets the first arrival, whose reference the caller has dealt with.
func (in *inbox) pop() {
	a := in.at(0)
	if a.slot {
		in.slots--
	}
	*a = arrival{}
	in.first++
	in.size--
}

// remove forgets an arrival that holds no memory.
func (in *inbox) remove(i int) {
	for ; i > 0; i-- {
		*in.at(i) = *in.at(i - 1)
	}
	*in.at(0) = arrival{}
	in.pop()
}

// find gives the place of a large message, or -1.
func (in *inbox) find(large *inbound) int {
	for i := range in.size {
		if in.at(i).large == large {
			return i
		}
	}
	return -1
}

// truncate releases the arrivals from the nth on.
func (in *inbox) truncate(n int) {
	for ; in.size > n; in.size-- {
		a := in.at(in.size - 1)
		a.release()
		if a.slot {
			in.slots--
		}
		*a = arrival{}
	}
}

// ready reports whether there is a whole message at the front.
func (in *inbox) ready() bool { return in.size > 0 && in.at(0).large == nil }
