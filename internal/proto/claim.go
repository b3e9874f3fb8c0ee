package proto

import (
	"github.com/verbena-rdma/verbena/internal/mem"
)

// A Claim is a reader's own memory for the first message of the inbox. That message goes to this reader
// alone, unless it lets go first.
type Claim struct {
	// Signal is told when Settled becomes true.
	Signal  Signal
	Settled bool
	// Message is zero if the message was dropped.
	Message mem.Buffer
	in      *inbound
}

// FrontSize is the length of the first message's payload. The inbox is not empty.
func (in *Inbox) FrontSize() int {
	if e := in.at(0); e.large != nil {
		return e.large.size
	}
	return len(in.at(0).payload)
}

// AskInto is Ask for a message that is to be read straight into view, which is long enough and gets a
// reference of the message's own. It reports false, and does nothing, if the message has to come another way.
func (s *Inbounds) AskInto(view mem.View, claim *Claim) bool {
	if !s.inbox.AwaitsReader() || s.inbox.at(0).large.lent {
		return false
	}
	in := s.inbox.at(0).large
	view.Block.Ref(1)
	in.claim, in.placed, claim.in = claim, true, in
	s.start(in, view.Block, view.Data[:in.size])
	return true
}

// LetGo leaves a claimed message, which goes on moving, to the next reader. It needs only the receive lock.
func (c *Claim) LetGo() {
	if !c.Settled {
		c.in.claim = nil
	}
}

func (c *Claim) settle(message mem.Buffer) {
	c.Settled, c.Message, c.in.claim = true, message, nil
	c.Signal.Broadcast()
}
