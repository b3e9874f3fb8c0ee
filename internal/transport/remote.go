package transport

import (
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Remote is a link's access to the peer's memory, and the peer's to ours. What it queues leaves with the
// next Push and, but for bulk operations, keeps its order among the link's frames. Its methods need the send lock, but
// for Pin.
//
// Expose and Post do nothing slow. Where they would have to, they refuse, and the caller unlocks,
// calls Pin, and tries again with the result.
type Remote interface {
	// Abilities says what both devices can do. It is valid once the link is connected.
	Abilities() Abilities
	// Slicing says how to cut a bulk transfer. It may change as rails come and go.
	Slicing() Slicing
	// CanOffer reports whether Expose could open view for reading, at the most after a Pin.
	CanOffer(view mem.View) bool
	// Pin makes the system calls that a use of view needs. The caller passes the result to Expose or
	// Post, or else closes it.
	Pin(view mem.View, use Use) (Pin, error)
	// Expose opens view to the peer, with a reference of its own. It returns nil if it needs a pin.
	Expose(view mem.View, use Use, pin Pin) Exposure
	// Invalidate closes exposed memory again. Done, unless it is nil, is called under the send lock
	// when that has taken effect, unless the link ends first.
	Invalidate(e Exposure, done func())
	// Post queues an operation, and takes the reference of its local view. It returns false, and
	// takes nothing, if it needs a pin. Operations complete in the order posted.
	Post(op Operation, pin Pin) bool
	// Abandon gives err to Handler.Completed for every operation that has a future. The operations
	// go on, and keep their memory.
	Abandon(err error)
}

// Abilities are the optional parts of Remote.
type Abilities struct {
	Reads   bool
	Atomics bool
	Windows error // why our memory cannot be exposed, or nil
	// ReadOnly says that memory which we cannot write can be exposed, and AnySize that more than
	// driver.MaxWindowSize can.
	ReadOnly, AnySize bool
}

// A Use says what memory is pinned or exposed for.
type Use struct {
	// Rights are the peer's. They are zero for the local side of an operation.
	Rights driver.Access
	// Partial accepts a pin of only the start of the view, and a key that the peer has had before.
	// That is enough for a message, which moves an extent at a time and is the peer's to read anyway.
	Partial bool
}

// A Pin is what Remote.Pin prepared.
type Pin interface {
	// Len is how many bytes of the view it covers.
	Len() int
	// Close frees a pin that was not used. It never blocks.
	Close()
}

// An Exposure is memory that is open to the peer.
type Exposure interface {
	// Key and Route are what the peer's operations name it by.
	Key() uint32
	Route() wire.Route
}

// An Operation is a read, a write or an atomic operation on the peer's memory.
type Operation struct {
	Op    driver.Op
	Local mem.View // for an atomic operation, where the old value lands
	Addr  uint64
	Key   uint32
	Route wire.Route
	// Blocks, unless it is nil, limits a read or a write to these parts of Local. They move in no order.
	Blocks []Block
	// Operand is the value to add or to compare with, and Swap replaces it if it compares equal.
	Operand, Swap uint64

	// The link passes these back untouched. An operation has a future, or else fetches a message or is a
	// slice of a transfer.
	Future            completion.Future
	Message, Transfer uint32

	// Value is what an atomic operation found. The link sets it for Handler.Completed.
	Value uint64
}

// Bulk reports whether the operation may overtake, and be overtaken by, anything but a frame with Fence.
func (op *Operation) Bulk() bool { return op.Message != 0 || op.Transfer != 0 }

// Size is how many bytes the operation moves.
func (op *Operation) Size() (n int) {
	if op.Blocks == nil {
		return len(op.Local.Data)
	}
	for i := range op.Blocks {
		n += op.Blocks[i].Len
	}
	return n
}
