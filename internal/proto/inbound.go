package proto

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// The states of a large message that we receive:
//
//	announced --Ask--> allocating --Allocated--> moving --last byte--> whole --Commit--> delivered
//	    \-----Ask--> borrowing ---------------------Loan-----------------------------/
//
// An eager message starts at allocating, and is delivered at its last byte. A Withdraw drops a lazy
// message in any state; if reads are in flight, it is withdrawn until they have ended.
type inboundState uint8

const (
	announced inboundState = iota
	borrowing
	allocating
	moving
	whole
	withdrawn
)

// An inbound is a large message that we receive. It has a place in the inbox.
type inbound struct {
	id        uint32
	size      int
	header    []byte
	lazy      bool
	lent      bool
	unordered bool // later messages may overtake it
	state     inboundState
	block     *mem.Block
	data      []byte // in the block: the payload and then, unless it is placed, the header
	placed    bool   // in a reader's own memory
	claim     *Claim // of that reader, while it waits
	fetch     fetch
}

var spareInbounds = sync.Pool{New: func() any { return new(inbound) }}

// An Allocator finds the memory for large messages.
type Allocator interface {
	// Allocate returns n bytes for a message, or else nil, and then calls Inbounds.Allocated later.
	// Budgeted is how many bytes to take from the endpoint's budget first.
	Allocate(id uint32, n, budgeted int) *mem.Block
	// AllocateNow is for bytes that have arrived, and cannot wait for Allocated.
	AllocateNow(n int) (*mem.Block, error)
	// Forget ends the wait of a lazy message, and gives back the bytes that it took from the budget.
	Forget(id uint32, budgeted int)
}

// Inbounds holds the large messages that a connection is receiving. Its methods need both locks.
type Inbounds struct {
	// BytesCopied counts the bytes that came as pieces.
	BytesCopied uint64

	peer      *Peer
	inbox     *Inbox
	allocator Allocator
	byID      map[uint32]*inbound
	lastID    uint32
}

// Init is called before any other method.
func (s *Inbounds) Init(peer *Peer, inbox *Inbox, allocator Allocator) {
	s.peer, s.inbox, s.allocator = peer, inbox, allocator
}

// Len counts the messages that are not whole yet.
func (s *Inbounds) Len() int { return len(s.byID) }

// AwaitingPeer reports whether memory is held for bytes, or a verdict on them, that the peer owes.
func (s *Inbounds) AwaitingPeer() bool {
	for _, in := range s.byID {
		if in.block != nil {
			return true
		}
	}
	return false
}

// Receive handles an Announce, an Offer, a Piece, a Commit or a Withdraw.
func (s *Inbounds) Receive(f *wire.Frame) error {
	if f.Kind == wire.KindAnnounce {
		return s.announce(f)
	}
	in := s.byID[f.ID]
	switch {
	case in == nil:
		// A withdrawal can cross our refusal, and closing drops messages without a word.
		if closing := s.peer.Closing; f.Kind == wire.KindWithdraw || closing.Closed() || closing.PeerClosed() {
			return nil
		}
	case in.state == withdrawn:
	case f.Kind == wire.KindOffer && in.expects(f.Offset, f.Length) && s.peer.canRead():
		in.fetch.addOffer(f)
		s.advance(in)
		return nil
	case f.Kind == wire.KindPiece && in.expects(f.Offset, uint64(len(f.Payload))):
		return s.receivePiece(in, f)
	case f.Kind == wire.KindCommit && in.state == whole:
		s.deliver(in)
		return nil
	case f.Kind == wire.KindWithdraw && in.lazy:
		s.withdraw(in)
		return nil
	}
	return outOfTurn(f)
}

func (in *inbound) expects(offset, length uint64) bool {
	f := &in.fetch
	return f.pulled && offset == uint64(f.supplied) && length > 0 && length <= uint64(in.size-f.supplied)
}

func (s *Inbounds) announce(f *wire.Frame) error {
	lazy := f.Flags&wire.FlagLazy != 0
	if f.ID != s.lastID+1 || f.Length == 0 || f.Length > wire.MaxMessage || !lazy && f.Length > uint64(s.inbox.Credit.Window()) {
		return outOfTurn(f)
	}
	s.lastID++
	size, charge := int(f.Length), uint32(wire.LazyCharge)
	if !lazy {
		charge = wire.Charge(len(f.Header), size)
	}
	if err := s.inbox.admit(charge, size); err != nil || s.inbox.closed {
		return err
	}
	if s.byID == nil {
		s.byID = map[uint32]*inbound{}
	}
	in, _ := spareInbounds.Get().(*inbound)
	*in = inbound{id: f.ID, size: size, lazy: lazy, lent: lazy && f.Flags&wire.FlagLent != 0, header: append(in.header[:0], f.Header...)}
	in.unordered = lazy && f.Flags&wire.FlagAhead != 0
	s.byID[in.id] = in
	*s.inbox.push() = entry{large: in, charge: charge}
	if !lazy {
		in.fetch.pulled = true
		s.allocate(in)
	}
	return nil
}

// Ask starts the first message of the inbox moving, if it waits for that.
func (s *Inbounds) Ask() {
	if !s.inbox.AwaitsReader() {
		return
	}
	in := s.inbox.at(0).large
	if in.unordered {
		s.inbox.setAside()
	}
	if in.lent {
		in.state = borrowing
		transport.SendControl(s.peer.Link, wire.KindPull, 0, wire.Control{ID: in.id})
	} else {
		s.allocate(in)
	}
}

// ReceiveLoan handles a Loan. It takes the frame's block, even on an error.
func (s *Inbounds) ReceiveLoan(f *transport.Arrival) error {
	in := s.byID[f.ID]
	if in != nil && in.state == borrowing && in.size == len(f.Payload) {
		e := s.inbox.entryOf(in)
		e.large, e.block, e.payload, e.header = nil, f.Block, f.Payload, f.Header
		s.forget(in)
		return nil
	}
	f.Block.Unref()
	if in == nil && s.peer.Closing.Closed() {
		return nil
	}
	return outOfTurn(&f.Frame)
}

func (s *Inbounds) allocate(in *inbound) {
	in.state = allocating
	budgeted := 0
	if in.lazy {
		budgeted = in.size
	}
	if block := s.allocator.Allocate(in.id, in.size+len(in.header), budgeted); block != nil {
		s.start(in, block, block.Bytes())
	}
}

// Allocated gives the outcome of an Allocate that returned nil, and reports whether the block, and
// its share of the budget, were taken. The error ends the connection.
func (s *Inbounds) Allocated(id uint32, block *mem.Block, failure error) (taken bool, err error) {
	switch in := s.byID[id]; {
	case in == nil || in.state != allocating:
	case failure == nil:
		s.start(in, block, block.Bytes())
		return true, nil
	case in.lazy:
		s.sendDone(in, wire.FlagRefused)
		s.drop(in)
	default:
		return false, in.noMemory(failure)
	}
	return false, nil
}

func (in *inbound) noMemory(cause error) error {
	return fmt.Errorf("receive a message of %d bytes: %w", in.size, cause)
}

func (s *Inbounds) start(in *inbound, block *mem.Block, data []byte) {
	in.block, in.data, in.state = block, data, moving
	s.advance(in)
}

func (s *Inbounds) receivePiece(in *inbound, f *wire.Frame) error {
	if in.block == nil {
		block, err := s.allocator.AllocateNow(in.size + len(in.header))
		if err != nil {
			return in.noMemory(err)
		}
		in.block, in.data, in.state = block, block.Bytes(), moving
	}
	if err := mem.Guard(func() { in.fetch.supplied += copy(in.data[in.fetch.supplied:], f.Payload) }); err != nil {
		return in.noMemory(err)
	}
	s.BytesCopied += uint64(len(f.Payload))
	if f.Flags&wire.FlagLast != 0 || in.fetch.supplied == in.size {
		in.fetch.pulled = false
		s.advance(in)
	}
	return nil
}

func (s *Inbounds) withdraw(in *inbound) {
	switch {
	case in.fetch.reads > 0: // they hold the memory, so the budget and the deadline stay until they end
		in.state = withdrawn
	case in.state == whole: // its Done has been sent
		s.drop(in)
	default:
		s.sendDone(in, 0)
		s.drop(in)
	}
}

func (s *Inbounds) sendDone(in *inbound, flags wire.Flags) {
	transport.SendControl(s.peer.Link, wire.KindDone, flags, wire.Control{ID: in.id})
}

// finish is called when every byte has arrived.
func (s *Inbounds) finish(in *inbound) {
	s.sendDone(in, 0)
	in.state = whole
	if !in.lazy {
		s.deliver(in)
	}
}

func (s *Inbounds) deliver(in *inbound) {
	e := s.inbox.entryOf(in)
	e.large, e.block, e.payload = nil, in.block, in.data[:in.size]
	e.header = append(in.data[in.size:in.size:len(in.data)], in.header...)
	if in.claim != nil {
		message, _ := s.inbox.Take()
		in.claim.settle(message)
	}
	s.forget(in)
}

// drop takes a message out of the inbox. Reads in flight hold their own references to its memory.
func (s *Inbounds) drop(in *inbound) {
	s.inbox.remove(in)
	if in.block != nil {
		in.block.Unref()
	}
	s.forget(in)
}

func (s *Inbounds) forget(in *inbound) {
	delete(s.byID, in.id)
	if in.claim != nil {
		in.claim.settle(mem.Buffer{})
	}
	switch {
	case in.lazy && in.block != nil && !in.placed:
		s.allocator.Forget(in.id, in.size)
	case in.lazy:
		s.allocator.Forget(in.id, 0)
	}
	in.block, in.data = nil, nil
	spareInbounds.Put(in)
}

func (s *Inbounds) dropWhere(unwanted func(*inbound) bool) {
	for _, in := range s.byID {
		if unwanted(in) {
			s.drop(in)
		}
	}
}

// DropAll is for our own Close.
func (s *Inbounds) DropAll() { s.dropWhere(func(*inbound) bool { return true }) }

// DropLazy is for the peer's Close, which has failed their Sends. A message that is being read into a reader's
// memory stays until those reads have ended, or the next message could be put under them.
func (s *Inbounds) DropLazy() {
	s.dropWhere(func(in *inbound) bool {
		if in.placed && in.fetch.reads > 0 {
			in.state = withdrawn
			return false
		}
		return in.lazy
	})
}

// DropFromFirstGap is for the end of the link. It drops the first message that can no longer become
// whole and all behind it, so that none is skipped, and reports whether there was no such message.
func (s *Inbounds) DropFromFirstGap() (whole bool) {
	s.dropWhere(func(in *inbound) bool { return in.state == withdrawn })
	gap := s.inbox.firstGap()
	whole = gap == s.inbox.size && s.inbox.aside == nil
	s.DropAll()
	s.inbox.truncate(gap)
	return whole
}
