package bond

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var errLostAtPeer = errors.New("the peer has given the rail up")

// An intake sorts the frames that arrive. It takes numbered ones only from the peer's latest carrier, and
// drops those that it has had.
type intake struct {
	bond      *Bond
	delivered atomic.Uint64

	mu            sync.Mutex // several pollers may call at once
	from          *rail
	epoch         uint32
	next          uint64 // the number of the next frame on that rail
	frames, bytes int    // since the last Ack that was sent unasked
}

func numbered(kind wire.Kind) bool { return kind < wire.KindPing || kind >= wire.KindRailWant }

func (in *intake) receive(r *rail, frames []transport.Arrival) {
	movable := in.bond.config.Movable
	if movable {
		in.mu.Lock()
		defer in.mu.Unlock()
	}
	start := 0 // of the run that is the session's
	for i := range frames {
		f := &frames[i]
		fresh := !movable || !numbered(f.Kind) || in.count(r, f)
		if fresh && f.Kind < wire.KindPing {
			continue
		}
		if start < i {
			in.bond.handler.Receive(frames[start:i])
		}
		if start = i + 1; fresh {
			in.control(r, &f.Frame)
		} else if f.Block != nil {
			f.Block.Unref()
		}
	}
	if start < len(frames) {
		in.bond.handler.Receive(frames[start:])
	}
	if in.frames >= ackFrames || in.bytes >= ackBytes {
		in.frames, in.bytes = 0, 0
		in.bond.mu.Lock()
		defer in.bond.mu.Unlock()
		in.bond.rails.carrier.sendAck(0)
		in.bond.flow(transport.Soon)
	}
}

// count reports whether a numbered frame is new.
func (in *intake) count(r *rail, f *transport.Arrival) bool {
	if r != in.from {
		return false
	}
	if in.next++; in.next <= in.delivered.Load() {
		return false
	}
	in.delivered.Store(in.next)
	in.frames++
	in.bytes += len(f.Payload)
	return true
}

// control handles a frame of the bond's own.
func (in *intake) control(r *rail, f *wire.Frame) {
	b := in.bond
	b.mu.Lock()
	defer b.mu.Unlock()
	b.bringUp(r) // only a rail whose probe has arrived carries frames
	var err error
	switch {
	case f.Kind == wire.KindPing:
		if b.config.Movable {
			r.sendAck(f.ID)
		}
	case f.Kind >= wire.KindAskKey && f.Kind <= wire.KindPrivateAccept:
		err = r.receive(f)
	case !b.config.Movable:
		err = outOfTurn(f)
	case f.Kind == wire.KindAck:
		r.receipts.receive(f.ID)
		b.replay.confirm(f.Offset)
	case f.Kind == wire.KindResume:
		err = in.resume(r, f)
	default:
		err = b.opener.receive(f)
	}
	if err != nil {
		b.abort(transport.Definite, err)
	}
	if b.direct != nil {
		r.flush()
	}
	b.react()
}

// resume follows the peer to its next carrier. A Resume that has been overtaken by a later one is void.
func (in *intake) resume(r *rail, f *wire.Frame) error {
	if f.Offset > in.delivered.Load() {
		return outOfTurn(f)
	}
	if int32(f.ID-in.epoch) > 0 {
		in.from, in.epoch, in.next = r, f.ID, f.Offset
	}
	for ids := f.Payload; len(ids) >= 4; ids = ids[4:] {
		if lost := in.bond.rails.byID(binary.LittleEndian.Uint32(ids)); lost != nil {
			in.bond.lose(lost, transport.Silence, errLostAtPeer)
		}
	}
	return nil
}

func outOfTurn(f *wire.Frame) error {
	return wire.Violation(fmt.Sprintf("frame of kind %d with id %d out of turn", f.Kind, f.ID))
}
