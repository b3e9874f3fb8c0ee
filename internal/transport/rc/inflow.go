package rc

import (
	"bytes"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An inflow checks that a link's frames are its own and in order. The poll lock guards it.
type inflow struct {
	state     inflowState
	probes    int    // that are still to come
	nextFrame uint32 // the number that the peer's next frame must have
	consumed  uint32 // the credit that its last trailer returned
}

type inflowState uint8

const (
	expectProbe inflowState = iota
	expectFrames
	dropFrames // the peer has broken a rule
)

// recentLinks is how far back an id may lie to be taken for an earlier link's, on a device that keeps
// a destroyed queue pair's completions and reuses its number.
const recentLinks = 1 << 20

// parse decodes a receive into f, and reports whether that is a frame for the handler.
func (l *Link) parse(wc *driver.WC, slot []byte, f *wire.Frame) (ok bool, err error) {
	in := &l.inflow
	switch {
	case wc.Status != driver.StatusSuccess:
		_ = l.failure.requestFailed(wc) // no future waits for a receive
		return false, nil
	case in.state == dropFrames:
		return false, nil
	case wc.Op != driver.WCRecv || wc.Flags&driver.WCHasInvalidated != 0:
		return false, wire.Violation("it used an operation that the protocol does not")
	case wc.Flags&driver.WCHasImm != 0 && wc.Length == 0 && l.path.FrameCredit:
		return false, l.takeSignal(wc.Imm)
	case wc.Flags&driver.WCHasImm != 0 && l.path.BareFrames:
		return l.parseBare(wire.BareTag(wc.Imm), slot[:wc.Length], f)
	}
	err = f.Parse(slot[:wc.Length])
	switch {
	case wc.Length >= wire.TrailerSize && l.id-f.Conn-1 < recentLinks:
		return false, nil
	case err != nil:
		return false, err
	case f.Conn != l.id || f.Sequence != in.nextFrame || (in.state == expectProbe) != (f.Kind == wire.KindProbe):
		return false, wire.Violation(fmt.Sprintf("frame %d of kind %d for connection %d, where frame %d for connection %d was due",
			f.Sequence, f.Kind, f.Conn, in.nextFrame, l.id))
	}
	in.nextFrame++
	if f.Kind != wire.KindProbe {
		in.consumed = f.Consumed
		return true, nil
	}
	if !bytes.HasPrefix(f.Payload, l.attach.Nonce) {
		return false, wire.Violation("its probe has the wrong nonce")
	}
	if in.probes--; in.probes == 0 {
		in.state = expectFrames
	}
	l.probe.arrived(&l.sendQueue, in.probes == 0)
	return false, nil
}

func (l *Link) takeSignal(immediate uint32) error {
	q := &l.sendQueue
	q.mu.Lock()
	defer q.mu.Unlock()
	signal, ours := wire.ParseSignal(immediate, l.id, q.credit.next)
	switch {
	case !ours, signal.Kind == wire.SignalFiller:
		return nil
	case signal.Kind != wire.SignalWantLong:
		if l.own != nil {
			l.own.arrived(0)
		}
		return q.takeCredit(signal)
	case l.own == nil:
		return wire.Violation("it asked a shared receive queue for long receives")
	}
	l.own.wantLong()
	return nil
}

func (l *Link) parseBare(tag wire.BareTag, payload []byte, f *wire.Frame) (ok bool, err error) {
	in := &l.inflow
	due := wire.NewBareTag(l.id, in.nextFrame)
	switch {
	case !tag.SameConn(due): // an earlier link's
		return false, nil
	case tag != due || in.state == expectProbe || len(payload) > wire.MaxPayload:
		return false, wire.Violation(fmt.Sprintf("bare frame of %d bytes with the tag %#x, where %#x was due", len(payload), tag, due))
	}
	in.nextFrame++
	f.Trailer, f.Payload, f.Header = wire.Trailer{Consumed: in.consumed, Kind: wire.KindData}, payload, nil
	return true, nil
}
