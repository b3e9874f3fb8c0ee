package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A signaller chooses a link's signals. They have send slots of their own and no tickets, so that they pass
// the frames which wait for credit. The send lock guards it.
type signaller struct {
	slots    int // 0 if neither end has receives of its own
	inFlight int
	owed     wire.Signal // our latest announcement
	owes     bool        // it has not left
	waits    bool        // in the wait queue for entries
	wrs      []driver.SendWR
}

// owe replaces an announcement that has not left. The peer then takes the long receives of the earlier one
// for short, unless they adjoin the new ones.
func (s *signaller) owe(next wire.Signal) {
	if s.owes {
		if next.Posted-uint32(next.Long) == s.owed.Posted {
			next.Long = min(next.Long+s.owed.Long, wire.MaxReceives)
		}
		next.Kind = max(next.Kind, s.owed.Kind)
	}
	s.owed, s.owes = next, true
}

// due says how many signals should leave now, and the kind of those that only use up receives.
func (s *signaller) due(credit *frameCredit, needsLong bool) (n int, rest wire.SignalKind) {
	n, rest = credit.unwanted(), wire.SignalFiller
	if needsLong {
		n, rest = credit.shortAhead(), wire.SignalWantLong
	}
	if s.owes {
		n = max(n, 1)
	}
	return min(n, s.slots-s.inFlight), rest
}

// describe makes the work requests for n signals, which the caller posts.
func (s *signaller) describe(n int, rest wire.SignalKind, id, peerID uint32) []driver.SendWR {
	s.wrs = s.wrs[:0]
	for range n {
		signal := wire.Signal{Kind: rest}
		if s.owes {
			signal, s.owes = s.owed, false
		}
		s.wrs = append(s.wrs, driver.SendWR{
			ID: requestID(signalOp, id, 0), Op: driver.OpSendImm, Flags: driver.Signaled, Imm: signal.Immediate(peerID),
		})
	}
	s.inFlight += n
	return s.wrs
}

// signalOp marks a signal's wr_id. A frame's has OpSend, also if it has an immediate.
const signalOp = driver.OpSendImm
