// Package transport is the seam between the channel's protocol and the ways to carry it. A
// transport gives each connection a [Link], which carries frames in order and without loss, and
// calls that connection's [Handler].
//
// # Locks
//
// Two locks cross the seam. The poll lock is that of the link's completion queue, and is held by
// whoever polls. The send lock belongs to the link, guards all that leaves on it, and is taken after
// the poll lock. Each method below says which it needs. No method that runs under either lock
// blocks.
package transport

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Parts is all that a transport gives a connection.
type Parts struct {
	Link     Link
	SendLock *sync.Mutex
	// Queue is what a goroutine polls or sleeps on while it waits for the link.
	Queue  *completion.Queue
	Memory Memory
	// Remote is nil if the transport cannot reach the peer's memory.
	Remote Remote
	// Lender is nil if the transport shares no memory with the peer.
	Lender Lender
	Limits Limits
}

// A Link is the sending side of a connection. Every method but Abort needs the send lock.
type Link interface {
	// Next appends a blank frame to the queue, which the caller fills in before it calls the link
	// again. Size is the length of its payload. Next always succeeds, so that a control frame never
	// waits; a caller that can wait checks Room first.
	Next(kind wire.Kind, size int) *Frame
	// Last returns the last frame in the queue, if it has not left and may still be added to.
	Last() *Frame
	// Room reports whether a frame that was appended now would find a send slot. It is false for
	// good once the link has failed.
	Room() bool
	// Push sends what is queued, as far as resources allow; the rest follows without another call.
	// If it returns true, a caller that is not a poller calls Queue.Poll after it has unlocked.
	Push(Urgency) (poll bool)
	// Reached reports whether the peer's device has the frame with this ticket, and all before it.
	// The frame must have asked for that with Confirm.
	Reached(Ticket) bool
	// Stats takes a snapshot of the link's counters.
	Stats() Stats
	// Delivered grows as bytes of messages reach the peer's kernel, memory or NIC, and not with
	// heartbeats. It may make a system call.
	Delivered() uint64
	// Shrink frees the memory that a busy spell left behind.
	Shrink()
	// Abort stops the link, and starts its teardown unless that has begun. It may be called under
	// any lock or none, and often: the most certain cause is the one that Handler.Ended is given.
	Abort(Certainty, error)
}

// Urgency says whether Push may hold messages back.
type Urgency bool

// The urgencies.
const (
	// Now sends everything.
	Now Urgency = true
	// Soon lets messages wait for more to share their doorbell, but only behind a completion that is due.
	Soon Urgency = false
)

// A Handler is the protocol's side of a link.
type Handler interface {
	// Receive handles frames that have arrived, in order. It runs under the poll lock alone.
	Receive(frames []Arrival)
	// Stamp is called before anything leaves. It gives the count of credit for a trailer, and the
	// window for a credit frame. It runs under the send lock.
	Stamp() (consumed uint32, window int)
	// Progress says that the peer's device has answered, so that there may be Room, and tickets may
	// have been Reached. It runs under the send lock.
	Progress()
	// Completed gives the outcome of an operation, whose memory has been released. It runs under the
	// send lock.
	Completed(op *Operation, err error)
	// Moved says that a link with several rails now completes on another queue. It runs under the send lock.
	Moved(*completion.Queue)
	// Ended says why the link has ended, after its last frame was received. It returns the error
	// for the operations that are left, and must have ended every call of Remote.Pin. It runs on the
	// teardown's goroutine, with no lock.
	Ended(cause error) (abandonErr error)
	// Freed follows Ended, once the peer can reach no memory and the link has released all that it held.
	Freed()
}

// Memory is where a link's buffers come from. Its methods need no lock.
type Memory interface {
	// Alloc returns n bytes that the link can send in place, or else bytes that it will copy. It may
	// map and register memory.
	Alloc(n int) (*mem.Block, error)
	// TakeIdle is Alloc for a poller. It returns nil where Alloc would make a system call.
	TakeIdle(n int) *mem.Block
	// AllocPlain returns n bytes without registering them, which makes it quick enough for a poller.
	AllocPlain(n int) (*mem.Block, error)
	// Register lets the link use a block from elsewhere in place, if that leaves room for others. It
	// may take long the first time.
	Register(*mem.Block)
}

// A Lender passes a message to the peer by its place in shared memory. Its methods need no lock.
type Lender interface {
	// Lends reports whether a frame may lend view. The caller's reference must be the only one.
	Lends(view mem.View) bool
	// AllocLendable returns n bytes that Lends accepts, or else nil.
	AllocLendable(n int) *mem.Block
}

// Limits say what one frame can carry, and how far a receiver should grow its credit window to fill
// the link.
type Limits struct {
	// LongFrames says that a data frame may be longer than wire.MaxPayload, if it fits the credit window.
	LongFrames bool
	// Window is the largest credit window that is of use.
	Window int
	// Frames is how many frames the receiver can take without being polled. Zero means that the link
	// has no latency to cover, so that only a large message gains from a larger window.
	Frames int
	// Growth bounds the growth of all the endpoint's windows together.
	Growth int
}

// Stats counts the work of a link.
type Stats struct {
	Doorbells    uint64
	BytesCopied  uint64 // of payload that could not be sent in place
	BytesRead    uint64 // from the peer's memory
	BytesWritten uint64 // to it, on a queue pair
	// Trickled counts the bytes that arrived without completing their frame or operation.
	Trickled  uint64
	Failovers uint64 // rails that the link has outlived
	InFlight  int    // requests
	Unsent    int    // requests that are still in this process
	Reported  uint32 // the credit that the last trailer returned
}
