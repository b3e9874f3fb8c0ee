package proto

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An Inbox holds the messages that wait for the reader, in order. Credit bounds it. Its methods
// need the receive lock.
type Inbox struct {
	Credit RecvCredit
	// MaxMessage is the longest payload that the peer may send.
	MaxMessage int

	closed      bool    // arrivals are charged, and dropped
	ring        []entry // its length is zero or a power of two
	first, size int
	aside       *inbound // an unordered message that has given up its place while it moves
}

// An entry is a message, and any that are packed behind it.
type entry struct {
	block           *mem.Block // with a reference for each message
	header, payload []byte
	rest            []byte // further records
	part            int32  // how many came before
	charge          uint32
	large           *inbound // in place of the above, until the message is whole
}

// advance moves on to the next record.
func (e *entry) advance() {
	e.header, e.payload, e.rest, _ = wire.NextRecord(e.rest)
	e.charge = wire.Charge(len(e.header), len(e.payload))
}

// release drops the references of the messages that are left.
func (e *entry) release() {
	for ; len(e.rest) > 0; e.advance() {
		e.block.Unref()
	}
	if e.block != nil {
		e.block.Unref()
	}
}

// Len counts the entries. A pack is one.
func (in *Inbox) Len() int { return in.size }

// Empty reports whether nothing waits, whole or not.
func (in *Inbox) Empty() bool { return in.size == 0 && in.aside == nil }

// Ready reports whether there is a whole message at the front.
func (in *Inbox) Ready() bool { return in.size > 0 && in.at(0).large == nil }

// AwaitsReader reports whether the first message stays with its sender until Inbounds.Ask is called.
// One lazy message moves at a time.
func (in *Inbox) AwaitsReader() bool {
	return in.size > 0 && in.at(0).large != nil && in.at(0).large.state == announced && in.aside == nil
}

func (in *Inbox) firstIsOnItsWay() bool {
	return in.size > 0 && in.at(0).large != nil && !in.at(0).large.lazy
}

// Add charges and stores a data frame or a pack. It takes the frame's block, even on an error.
func (in *Inbox) Add(f *transport.Arrival) (err error) {
	messages, charge := 1, wire.Charge(len(f.Header), len(f.Payload))
	if f.Kind == wire.KindPack {
		messages, err = in.admitPack(f.Payload)
	} else {
		err = in.admit(charge, len(f.Payload))
	}
	if err != nil || in.closed {
		f.Block.Unref()
		return err
	}
	e := in.push()
	e.block = f.Block
	if f.Kind != wire.KindPack {
		e.header, e.payload, e.charge = f.Header, f.Payload, charge
		return nil
	}
	if messages > 1 {
		f.Block.Ref(messages - 1)
	}
	e.rest = f.Payload
	e.advance()
	return nil
}

func (in *Inbox) admitPack(pack []byte) (messages int, err error) {
	for {
		header, payload, rest, ok := wire.NextRecord(pack)
		if !ok {
			return 0, wire.Violation("malformed pack of messages")
		}
		if len(payload) > in.MaxMessage || !in.Credit.admit(wire.Charge(len(header), len(payload))) {
			return 0, in.refusal(len(payload))
		}
		messages++
		if pack = rest; len(pack) == 0 {
			return messages, nil
		}
	}
}

func (in *Inbox) admit(charge uint32, size int) error {
	if size > in.MaxMessage || !in.Credit.admit(charge) {
		return in.refusal(size)
	}
	return nil
}

func (in *Inbox) refusal(size int) error {
	if size > in.MaxMessage {
		return wire.Violation(fmt.Sprintf("it sent %d bytes, over the limit of %d", size, in.MaxMessage))
	}
	return in.Credit.exceeded()
}

// Take hands over the first message, which is Ready, and gives the length of its payload. The
// caller publishes the credit.
func (in *Inbox) Take() (m mem.Buffer, size int) {
	e := in.at(0)
	if e.part == 0 && len(e.rest) == 0 {
		m = e.block.Buffer(e.payload, e.header)
	} else {
		m = e.block.Part(int(e.part), e.payload, e.header)
	}
	size = len(e.payload)
	in.pass(e)
	return m, size
}

// TakeBytes is Take for up to n bytes of the first message. The view has a reference of its own.
func (in *Inbox) TakeBytes(n int) (view mem.View, last bool) {
	e := in.at(0)
	view = mem.View{Block: e.block, Data: e.payload}
	if len(e.payload) <= n {
		in.pass(e)
		return view, true
	}
	e.block.Ref(1)
	view.Data, e.payload = e.payload[:n], e.payload[n:]
	return view, false
}

// pass moves on from the first message, whose reference is then the caller's.
func (in *Inbox) pass(e *entry) {
	in.Credit.consumed += e.charge
	if len(e.rest) == 0 {
		in.pop()
		return
	}
	e.part++
	e.advance()
}

// Shrink frees the room of an empty inbox.
func (in *Inbox) Shrink() {
	if in.size == 0 {
		in.ring = nil
	}
}

// Close drops every whole message, and all that arrive from now on.
func (in *Inbox) Close() {
	in.closed = true
	in.truncate(0)
}

func (in *Inbox) at(i int) *entry { return &in.ring[(in.first+i)&(len(in.ring)-1)] }

// push returns a blank entry at the end, which is valid until the next push.
func (in *Inbox) push() *entry {
	if in.size == len(in.ring) {
		ring := make([]entry, max(2, 2*in.size))
		for i := range in.size {
			ring[i] = *in.at(i)
		}
		in.ring, in.first = ring, 0
	}
	in.size++
	return in.at(in.size - 1)
}

func (in *Inbox) pop() {
	*in.at(0) = entry{}
	in.first++
	in.size--
}

// find gives the place of a large message, which must be there.
func (in *Inbox) find(large *inbound) int {
	i := 0
	for in.at(i).large != large {
		i++
	}
	return i
}

// setAside lets the messages behind the first, which is lazy, go ahead.
func (in *Inbox) setAside() {
	in.aside = in.at(0).large
	in.pop()
}

// entryOf gives the entry of a large message that is about to be whole. One that was set aside gets the last.
func (in *Inbox) entryOf(large *inbound) *entry {
	if large != in.aside {
		return in.at(in.find(large))
	}
	e := in.push()
	in.aside, e.charge = nil, wire.LazyCharge
	return e
}

// remove forgets a large message that is not whole, and consumes its credit.
func (in *Inbox) remove(large *inbound) {
	if large == in.aside {
		in.aside = nil
		in.Credit.consumed += wire.LazyCharge
		return
	}
	i := in.find(large)
	in.Credit.consumed += in.at(i).charge
	for ; i > 0; i-- {
		*in.at(i) = *in.at(i - 1)
	}
	in.pop()
}

// firstGap gives the place of the first message that is not whole, or else Len.
func (in *Inbox) firstGap() int {
	i := 0
	for i < in.size && in.at(i).large == nil {
		i++
	}
	return i
}

// truncate releases the entries from the nth on.
func (in *Inbox) truncate(n int) {
	for ; in.size > n; in.size-- {
		e := in.at(in.size - 1)
		e.release()
		*e = entry{}
	}
}
