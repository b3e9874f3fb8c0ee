package transporttest

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// Patience bounds every wait. Only a hang reaches it.
const Patience = 30 * time.Second

// ErrLeftover is what an End's handler gives for the operations that are left when its link ends.
var ErrLeftover = errors.New("the link ended before the operation")

var errTestOver = errors.New("the test is over")

// An End is one side of a connection. Only the test's own goroutine calls its methods.
//
// An End polls only where Link.Push asks for it, so a link that needs a further call makes a test hang.
type End struct {
	transport.Parts
	t      *testing.T
	own    *mem.Pool
	record recorder

	frozen, owesPoll bool
	pack             []byte // what NextMessage has left of a pack
	lastOperation    uint32
}

// NewEnd wraps a link that has yet to be given its Handler. When the test is over, it aborts the link,
// and checks that the link has given back all the End's memory.
func NewEnd(t *testing.T, parts transport.Parts) *End {
	e := &End{Parts: parts, t: t, own: mem.NewPool(mem.PoolConfig{Access: driver.AccessLocalWrite})}
	e.record = recorder{t: t, sendLock: parts.SendLock, changed: make(chan struct{}, 1)}
	t.Cleanup(func() {
		e.Link.Abort(transport.Definite, errTestOver)
		_ = e.AwaitFreed() // the peer may have ended it first
		e.ReleaseBlocks()
		require.Zero(t, e.Held(), "blocks that the link still holds")
		require.NoError(t, e.own.Close())
	})
	return e
}

// Handler records what the link reports, and checks the order and the locks of its calls.
func (e *End) Handler() transport.Handler { return &e.record }

// Locked runs do under the send lock.
func (e *End) Locked(do func()) {
	e.SendLock.Lock()
	defer e.SendLock.Unlock()
	do()
}

// Push runs queue under the send lock, and pushes what it queued.
func (e *End) Push(urgency transport.Urgency, queue func()) {
	e.Locked(func() {
		queue()
		e.owesPoll = e.Link.Push(urgency) || e.owesPoll
	})
	e.pollIfAsked()
}

func (e *End) pollIfAsked() {
	if e.owesPoll && !e.frozen {
		e.owesPoll = false
		e.Queue.Poll()
	}
}

// Frozen runs do under the poll lock, so that the link learns of no completion meanwhile.
func (e *End) Frozen(do func()) {
	e.Queue.Lock()
	e.frozen = true
	defer func() {
		e.frozen = false
		e.Queue.Unlock()
		e.pollIfAsked()
	}()
	do()
}

// Await returns once ready is true. It asks, under the send lock, after each call of the handler.
func (e *End) Await(what string, ready func() bool) {
	e.t.Helper()
	timeout := time.NewTimer(Patience)
	defer timeout.Stop()
	for !locked(e, ready) {
		select {
		case <-e.record.changed:
		case <-timeout.C:
			e.t.Fatalf("gave up waiting for %s; the link's cause: %v", what, locked(e, func() error { return e.record.cause }))
		}
	}
}

func locked[T any](e *End, get func() T) (value T) {
	e.Locked(func() { value = get() })
	return value
}

// AwaitFreed waits for the whole teardown, and returns the cause that Handler.Ended was given.
func (e *End) AwaitFreed() error {
	e.t.Helper()
	e.Await("the teardown", func() bool { return e.record.phase == freed })
	return e.record.cause
}

// Stats takes a snapshot of the link's counters.
func (e *End) Stats() transport.Stats { return locked(e, e.Link.Stats) }

// Alloc returns a copy of data in the link's own memory.
func (e *End) Alloc(data []byte) mem.View { return e.fill(e.Memory.Alloc, data) }

// Foreign returns a copy of data in memory that the link has not seen. Held counts it.
func (e *End) Foreign(data []byte) mem.View { return e.fill(e.own.TryGet, data) }

// Registered is Foreign, and then Memory.Register.
func (e *End) Registered(data []byte) mem.View {
	view := e.Foreign(data)
	e.Memory.Register(view.Block)
	return view
}

func (e *End) fill(alloc func(int) (*mem.Block, error), data []byte) mem.View {
	block, err := alloc(len(data))
	require.NoError(e.t, err)
	copy(block.Bytes(), data)
	return mem.View{Block: block, Data: block.Bytes()}
}

// Held counts the blocks from Foreign and Registered that still have a reference.
func (e *End) Held() int { return e.own.Stats().Blocks }
