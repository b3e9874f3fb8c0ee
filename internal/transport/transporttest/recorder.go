package transporttest

import (
	"bytes"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Frame is a copy of a frame that has arrived.
type Frame struct {
	wire.Frame
	Copied bool
	addr   uint64 // of the payload, as it was delivered
}

// An Outcome is one call of Handler.Completed.
type Outcome struct {
	Number    uint32 // that End.Post returned
	HadFuture bool
	Length    int
	Value     uint64
	Err       error
}

type phase uint8

const (
	running phase = iota
	ended
	freed
)

// A recorder is a transport.Handler. The send lock guards it.
type recorder struct {
	t        *testing.T
	sendLock *sync.Mutex
	changed  chan struct{}

	// The next stamp. As in the protocol, each message that arrives moves the count.
	consumed uint32
	window   int

	frames     []Frame
	outcomes   []Outcome
	keepBlocks bool
	kept       []*mem.Block
	phase      phase
	cause      error
}

func (r *recorder) notify() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (r *recorder) checkLocked(method string) {
	if r.sendLock.TryLock() {
		r.sendLock.Unlock()
		r.t.Errorf("%s was called without the send lock", method)
	}
}

func (r *recorder) Receive(arrivals []transport.Arrival) {
	r.sendLock.Lock()
	defer r.sendLock.Unlock()
	if r.phase != running {
		r.t.Error("Receive was called after Ended")
	}
	for _, a := range arrivals {
		f := Frame{Frame: a.Frame, Copied: a.Copied, addr: mem.Addr(a.Payload)}
		f.Payload, f.Header = bytes.Clone(a.Payload), bytes.Clone(a.Header)
		r.frames = append(r.frames, f)
		if isMessage := a.Kind == wire.KindData || a.Kind == wire.KindPack; isMessage != (a.Block != nil) {
			r.t.Errorf("a frame of kind %d came with the block %p", a.Kind, a.Block)
		}
		if a.Block == nil {
			continue
		}
		r.consumed++
		if r.keepBlocks {
			r.kept = append(r.kept, a.Block)
			r.frames[len(r.frames)-1].Payload = a.Payload
		} else {
			a.Block.Unref()
		}
	}
	r.notify()
}

func (r *recorder) Stamp() (consumed uint32, window int) {
	r.checkLocked("Stamp")
	return r.consumed, r.window
}

func (r *recorder) Progress() {
	r.checkLocked("Progress")
	r.notify()
}

func (r *recorder) Moved(*completion.Queue) {}

func (r *recorder) Completed(op *transport.Operation, err error) {
	r.checkLocked("Completed")
	r.outcomes = append(r.outcomes, Outcome{op.Message, !op.Future.IsZero(), op.Size(), op.Value, err})
	if !op.Future.IsZero() {
		op.Future.ResolveWith(completion.Result{Err: err})
		op.Future.Discard()
	}
	r.notify()
}

func (r *recorder) Ended(cause error) (abandonErr error) {
	r.sendLock.Lock()
	defer r.sendLock.Unlock()
	if r.phase != running || cause == nil {
		r.t.Errorf("Ended(%v) was called in phase %d", cause, r.phase)
	}
	r.phase, r.cause = ended, cause
	return ErrLeftover
}

func (r *recorder) Freed() {
	r.sendLock.Lock()
	defer r.sendLock.Unlock()
	if r.phase != ended {
		r.t.Errorf("Freed was called in phase %d", r.phase)
	}
	r.phase = freed
	r.notify()
}
