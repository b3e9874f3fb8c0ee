package wire

import "fmt"

// Credit is counted in bytes, modulo 2^32. A message may start while less than a window is
// outstanding, whatever its size, so a long message is never starved by short ones and a
// receiver holds less than a window plus one message.
const (
	// MinWindow and MaxWindow bound a window.
	MinWindow = 1 << 10
	MaxWindow = 256 << 20

	// messageCharge stands for the receiver's bookkeeping, so that empty messages are bounded too.
	messageCharge = 128
	// LazyCharge is the charge of a message that waits in its sender's memory.
	LazyCharge = 4 << 10
)

// Charge is the credit that a message takes.
func Charge(headerLen, payloadLen int) uint32 { return uint32(messageCharge + headerLen + payloadLen) }

// SendCredit is the sender's view of one direction.
type SendCredit struct{ window, sent, returned uint32 }

// NewSendCredit starts with a whole window.
func NewSendCredit(window int, start uint32) SendCredit {
	return SendCredit{uint32(window), start, start}
}

// Window is the peer's window.
func (s *SendCredit) Window() int { return int(s.window) }

// Open reports whether a message may start.
func (s *SendCredit) Open() bool { return s.sent-s.returned < s.window }

// Settled reports whether the peer has said that it consumed everything.
func (s *SendCredit) Settled() bool { return s.sent == s.returned }

// Spend charges a message.
func (s *SendCredit) Spend(charge uint32) { s.sent += charge }

// Return takes the count in a trailer, and reports whether it moved.
func (s *SendCredit) Return(consumed uint32) (moved bool, err error) {
	if consumed-s.returned > s.sent-s.returned {
		return false, Violation("it returned credit that was never spent")
	}
	moved, s.returned = consumed != s.returned, consumed
	return moved, nil
}

// Resize takes the window in a credit frame. A window never shrinks.
func (s *SendCredit) Resize(window uint64) error {
	if window < uint64(s.window) || window > MaxWindow {
		return Violation(fmt.Sprintf("it changed its window from %d to %d bytes", s.window, window))
	}
	s.window = uint32(window)
	return nil
}

// RecvCredit is the receiver's view of one direction.
type RecvCredit struct{ window, arrived, consumed, reported uint32 }

// NewRecvCredit starts with a whole window.
func NewRecvCredit(window int, start uint32) RecvCredit {
	return RecvCredit{uint32(window), start, start, start}
}

// Window is our window.
func (r *RecvCredit) Window() int { return int(r.window) }

// Grow widens the window by n bytes.
func (r *RecvCredit) Grow(n int) { r.window += uint32(n) }

// Admit charges a message that has arrived, unless the peer had no credit for it.
func (r *RecvCredit) Admit(charge uint32) error {
	if r.arrived-r.reported >= r.window {
		return r.exceeded()
	}
	r.arrived += charge
	return nil
}

func (r *RecvCredit) exceeded() error {
	return Violation(fmt.Sprintf("it sent beyond its credit of %d bytes", r.window))
}

// Consume frees a message's charge, and reports whether enough is owed to be worth a frame.
// Credit frames take no credit, so an idle pair falls silent.
func (r *RecvCredit) Consume(charge uint32) (due bool) {
	r.consumed += charge
	return r.consumed-r.reported >= r.window/4
}

// Report gives the count for the trailer of a frame that is being sent.
func (r *RecvCredit) Report() uint32 {
	r.reported = r.consumed
	return r.consumed
}
