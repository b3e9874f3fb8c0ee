package session

import (
	"context"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxPack bounds a pack so that its frame fits 8 KiB.
const maxPack = 8<<10 - wire.TrailerSize

// admission decides when a goroutine may queue something on the link. A message needs the peer's
// credit and a send slot, and any other request only a slot. So there are two wait queues, each first
// come, first served, and a peer that stops reading holds up only messages.
type admission struct {
	mu      *sync.Mutex // the send lock
	link    transport.Link
	queue   *atomic.Pointer[completion.Queue]
	closing *proto.Closing

	awaitsCredit atomic.Bool // tells the poller, which returns credit without the send lock

	credit                   proto.SendCredit
	outbounds                proto.Outbounds
	forMessages, forRequests turnstile
	starved                  bool // the next message asks for a larger window
	stalls                   stallCount
	deadline                 deadline
	stuck                    stuckWatch
	flushes                  completion.WaitQueue // of those who wait for what is queued to leave, or to arrive
}

// A turnstile is a wait queue for send slots.
type turnstile struct {
	waiters completion.WaitQueue
	// promised lets the first waiter use the room that it was woken for, although the other wait queue
	// may have taken it since. The link then keeps its request until the next slot is free.
	promised bool
}

func (t *turnstile) promise() {
	t.promised = true
	t.waiters.Wake()
}

// A stallCount counts the sends that were waiting while there was no credit.
type stallCount struct {
	count     uint64
	uncounted uint64 // waiters that came since credit last ran out
}

// openPack returns the last frame, if it is a pack that has room for a record of this size.
func (a *admission) openPack(record int) *transport.Frame {
	if f := a.link.Last(); f != nil && f.Kind == wire.KindPack && len(f.Body)+record <= maxPack {
		return f
	}
	return nil
}

// admits reports whether a message that finds room may go ahead, without joining the wait queue.
func (a *admission) admits() bool {
	return a.forMessages.waiters.Empty() && a.closing.SendErr == nil && !a.deadline.passed && a.credit.Open()
}

// hasRoom reports whether a message may start a new frame.
func (a *admission) hasRoom() bool { return a.link.Room() && !a.outbounds.Holds(a.credit.Window()) }

// awaitTurn waits for credit, and for a send slot or else room for a record in the last pack.
func (a *admission) awaitTurn(ctx context.Context, record int) error {
	t, counted := &a.forMessages, a.stalls.count
	if err := a.refusal(); err != nil {
		return err
	}
	a.stalls.uncounted++
	a.hasCredit()
	a.link.Push(transport.Now)
	err := t.waiters.Await(ctx, a.queue.Load(), a.mu, func() bool {
		room := t.promised || a.link.Room()
		t.promised = false
		return a.refusal() != nil ||
			a.hasCredit() && (room && !a.outbounds.Holds(a.credit.Window()) || record > 0 && a.openPack(record) != nil)
	})
	if a.stalls.count == counted {
		a.stalls.uncounted--
	}
	if err != nil {
		return err
	}
	return a.refusal()
}

// hasCredit is for a waiter. If there is none, the poller will wake it when some arrives.
func (a *admission) hasCredit() bool {
	if a.credit.Open() {
		return true
	}
	a.stalls.count += a.stalls.uncounted
	a.stalls.uncounted, a.starved = 0, true
	a.watchStall()
	// The poller stores the credit and then loads this flag, so one of the two sees the other.
	a.awaitsCredit.Store(true)
	return a.credit.Open()
}

// starvation gives the flags of a message's frame: whether its sender would gain from a larger window.
func (a *admission) starvation() wire.Flags {
	if !a.starved {
		return 0
	}
	a.starved = false
	return wire.FlagStarved
}

// awaitRoom waits for a send slot, for a request that is not a message.
func (a *admission) awaitRoom(ctx context.Context) error {
	t, err := &a.forRequests, ctx.Err()
	if err == nil && (!t.waiters.Empty() || !a.link.Room()) {
		a.link.Push(transport.Now)
		err = t.waiters.Await(ctx, a.queue.Load(), a.mu, func() bool {
			room := t.promised || a.link.Room()
			t.promised = false
			return room || a.closing.UseErr != nil
		})
	}
	if a.closing.UseErr != nil {
		return a.closing.UseErr
	}
	return err
}

// wake wakes the first of each wait queue, if it can go on.
func (a *admission) wake() {
	if !a.forRequests.waiters.Empty() && a.link.Room() {
		a.forRequests.promise()
	}
	if a.forMessages.waiters.Empty() || a.credit.Open() {
		if a.awaitsCredit.Load() {
			a.awaitsCredit.Store(false)
		}
		if !a.forMessages.waiters.Empty() && a.link.Room() {
			a.forMessages.promise()
		}
	}
}

func (a *admission) refusal() error {
	if a.deadline.passed && !a.closing.Closed() {
		a.deadline.struck = true
		return os.ErrDeadlineExceeded
	}
	return a.closing.SendErr
}

// Refusal says why no message can be sent now, or is nil.
func (a *admission) Refusal() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.refusal()
}

// SetDeadline makes every Send fail from a time on, or never if that is zero.
func (a *admission) SetDeadline(at time.Time) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closing.Closed() {
		return net.ErrClosed
	}
	a.deadline.set(at, a.mu, a)
	return nil
}

func (a *admission) deadlinePassed() {
	a.forMessages.waiters.Wake()
	a.flushes.Wake()
}
