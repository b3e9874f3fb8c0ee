package bond

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A playedLink is one end of a queue pair on which nothing happens until the test says so. It is as harsh as a
// NIC may be: a request that has left can land until the peer's end is destroyed, whatever becomes of this
// end, and the peer's NIC may acknowledge a frame and then lose it.
type playedLink struct {
	mu      *sync.Mutex
	peer    *playedLink
	handler transport.Handler
	broke   func(string)

	requests         []*playedRequest
	left             int // how many of them have left, landed and completed
	landed, finished int
	windows          map[uint32]mem.View
	lastKey          uint32
	cause            error // once it has been aborted
	destroyed        bool
}

type playedRequest struct {
	transport.Frame
	op          *transport.Operation
	payload     []byte // as it left
	invalidates uint32
	done        func()
}

type playedWindow uint32

func (w playedWindow) Key() uint32       { return uint32(w) }
func (w playedWindow) Route() wire.Route { return wire.Route{} }

func (l *playedLink) Parts() transport.Parts {
	return transport.Parts{Link: l, Remote: l, SendLock: l.mu}
}

func (l *playedLink) Start(handler transport.Handler) error {
	l.handler, l.windows = handler, map[uint32]mem.View{}
	return nil
}

func (l *playedLink) Registered(mem.View) bool   { return true }
func (l *playedLink) CanBind(mem.View) bool      { return true }
func (l *playedLink) CanOffer(mem.View) bool     { return true }
func (l *playedLink) Fenced() bool               { return l.destroyed }
func (l *playedLink) Room() bool                 { return l.cause == nil }
func (l *playedLink) Stats() transport.Stats     { return transport.Stats{} }
func (l *playedLink) Delivered() uint64          { return 0 }
func (l *playedLink) Shrink()                    {}
func (l *playedLink) Abandon(error)              {}
func (l *playedLink) Sibling() (*rc.Link, error) { return nil, errors.ErrUnsupported }
func (l *playedLink) Slicing() transport.Slicing { return transport.SlicingFor(2) }

func (l *playedLink) NewPrivateDomain() (*rc.PrivateDomain, error) { return nil, errors.ErrUnsupported }

func (l *playedLink) Abilities() transport.Abilities {
	return transport.Abilities{Reads: true, Atomics: true}
}

func (l *playedLink) Pin(mem.View, transport.Use) (transport.Pin, error) {
	return nil, errors.ErrUnsupported
}

func (l *playedLink) add() *playedRequest {
	r := &playedRequest{Frame: transport.Frame{Ticket: transport.Ticket(len(l.requests) + 1)}}
	l.requests = append(l.requests, r)
	return r
}

func (l *playedLink) Next(kind wire.Kind, _ int) *transport.Frame {
	r := l.add()
	r.Kind = kind
	return &r.Frame
}

func (l *playedLink) Last() *transport.Frame { return nil }

func (l *playedLink) Push(transport.Urgency) bool {
	for ; l.left < len(l.requests) && l.cause == nil; l.left++ {
		r := l.requests[l.left]
		if r.payload = r.Body; r.op != nil {
			r.payload = slices.Clone(r.op.Local.Data)
		}
	}
	return false
}

func (l *playedLink) Reached(t transport.Ticket) bool { return int(t) <= l.finished }

func (l *playedLink) Abort(_ transport.Certainty, cause error) {
	if l.cause == nil {
		l.cause = cause
	}
}

func (l *playedLink) Expose(view mem.View, _ transport.Use, _ transport.Pin) transport.Exposure {
	l.lastKey++
	l.windows[l.lastKey] = view
	return playedWindow(l.lastKey)
}

func (l *playedLink) Invalidate(e transport.Exposure, done func()) {
	r := l.add()
	r.invalidates, r.done = e.Key(), done
}

func (l *playedLink) Post(op transport.Operation, _ transport.Pin) bool {
	l.add().op = &op
	return true
}

func (l *playedLink) canLand() bool     { return l.landed < l.left && !l.peer.destroyed }
func (l *playedLink) canComplete() bool { return l.finished < l.landed && !l.destroyed }

// land carries out the oldest request at the peer. If swallow, a frame gets no further than the peer's NIC,
// which fails.
func (l *playedLink) land(swallow bool) {
	r := l.requests[l.landed]
	l.landed++
	switch {
	case r.op != nil:
		l.apply(r)
	case r.invalidates != 0:
		delete(l.windows, r.invalidates)
	case swallow:
		l.peer.Abort(transport.Definite, errCut)
		l.peer.destroy()
	default:
		frame := wire.Frame{Trailer: wire.Trailer{Kind: r.Kind, Flags: r.Flags}, Control: r.Control, Payload: r.payload}
		l.peer.handler.Receive([]transport.Arrival{{Frame: frame}})
	}
}

func (l *playedLink) apply(r *playedRequest) {
	window, open := l.peer.windows[r.op.Key]
	if !open {
		l.broke(fmt.Sprintf("%v with key %d, which is not bound", r.op.Op, r.op.Key))
		return
	}
	there := window.Data[r.op.Addr-mem.Addr(window.Data):][:len(r.payload)]
	switch r.op.Op {
	case driver.OpWrite:
		copy(there, r.payload)
	case driver.OpRead:
		if !l.destroyed {
			copy(r.op.Local.Data, there)
		}
	default:
		r.op.Value = binary.NativeEndian.Uint64(there)
		binary.NativeEndian.PutUint64(there, r.op.Value+r.op.Operand)
	}
}

// complete reports all that has landed.
func (l *playedLink) complete() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.finished < l.landed {
		l.finished++
		l.finish(l.requests[l.finished-1], nil)
	}
	l.handler.Progress()
	l.Push(transport.Soon)
}

func (l *playedLink) finish(r *playedRequest, err error) {
	if r.op != nil {
		r.op.Local.Block.Unref()
		l.handler.Completed(r.op, err)
	} else if r.done != nil && err == nil {
		r.done()
	}
}

// destroy is the teardown of a link that has been aborted.
func (l *playedLink) destroy() {
	l.destroyed = true
	cause := l.handler.Ended(l.cause)
	l.mu.Lock()
	for _, r := range l.requests[l.finished:] {
		l.finish(r, cause)
	}
	l.mu.Unlock()
	l.handler.Freed()
}

var errCut = errors.New("the cable is cut")

// A playedSession is the handler above a bond.
type playedSession struct {
	bond      *Bond
	parts     transport.Parts
	received  func(id uint32)
	completed map[uint64]func(*transport.Operation, error) // by the operation's Swap, which nothing else uses
	ended     error
	freed     bool
}

func (s *playedSession) Receive(frames []transport.Arrival) {
	for i := range frames {
		s.received(frames[i].ID)
	}
}

func (s *playedSession) Stamp() (uint32, int)    { return 0, 0 }
func (s *playedSession) Progress()               {}
func (s *playedSession) Moved(*completion.Queue) {}
func (s *playedSession) Freed()                  { s.freed = true }

func (s *playedSession) Completed(op *transport.Operation, err error) {
	report := s.completed[op.Swap]
	delete(s.completed, op.Swap)
	report(op, err)
}

func (s *playedSession) Ended(cause error) error {
	s.ended = cause
	return cause
}

// locked also sends what change has queued.
func (s *playedSession) locked(change func()) {
	s.parts.SendLock.Lock()
	defer s.parts.SendLock.Unlock()
	change()
	s.parts.Link.Push(transport.Now)
}
