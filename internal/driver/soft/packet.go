//go:build linux

package soft

import (
	"encoding/binary"
	"errors"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// errProtocol is wrapped by the reason for which a link is cut off.
var errProtocol = errors.New("the peer broke the link protocol")

const psnMask = 1<<24 - 1

// The kinds of packet. Below kindNop, a kind is the driver.Op of a request.
const (
	// kindNop stands in the sequence for a request that was carried out, or failed, at its sender.
	kindNop = iota + uint8(driver.OpAtomicWrite) + 1
	// kindDatagram is a UD send. Its code is the driver.Op.
	kindDatagram
	// kindAnswer carries data for a read or an atomic. It and all the rest go from responder to requester.
	kindAnswer
	kindAck
	// kindRNR refuses a request for lack of a receive. Its code is the time to wait.
	kindRNR
	// kindLost stands for the silence with which a NIC meets a request that reaches no queue pair.
	kindLost
	// kindError refuses a request for good. Its code is the requester's driver.Status.
	kindError
)

// The flags of a packet.
const (
	flagFirst     uint8 = 1 << iota // it starts a request
	flagExtended                    // the header is the long one
	flagReliable                    // it belongs to an RC connection
	flagHasAck                      // ack is valid
	flagWantsAck                    // the requester waits for this request's ack
	flagSolicited                   // as in the work request
)

const (
	shortHeader = 24
	longHeader  = shortHeader + 32
)

// A header starts every packet, on both kinds of link.
type header struct {
	kind, flags uint8
	// attempt changes whenever the requester goes back, and a refusal repeats it. So each side can
	// ignore what the other sent before it knew.
	attempt      uint8
	code         uint8
	dest, source uint32 // queue pair numbers
	psn          uint32 // of the whole request, however many packets it takes
	ack          uint32 // every request before this PSN is done
	length       uint32 // of the request in its first packet; in any other, the payload's offset
	extension
}

// An extension is what any request but a plain send needs besides.
type extension struct {
	imm, key            uint32
	addr, operand, swap uint64
}

func headerSize(flags uint8) int {
	if flags&flagExtended != 0 {
		return longHeader
	}
	return shortHeader
}

func (h *header) encode(b []byte) {
	le := binary.LittleEndian
	_ = b[shortHeader-1]
	b[0], b[1], b[2], b[3] = h.kind, h.flags, h.attempt, h.code
	le.PutUint32(b[4:], h.dest)
	le.PutUint32(b[8:], h.source)
	le.PutUint32(b[12:], h.psn)
	le.PutUint32(b[16:], h.ack)
	le.PutUint32(b[20:], h.length)
	if h.flags&flagExtended != 0 {
		_ = b[longHeader-1]
		le.PutUint32(b[24:], h.imm)
		le.PutUint32(b[28:], h.key)
		le.PutUint64(b[32:], h.addr)
		le.PutUint64(b[40:], h.operand)
		le.PutUint64(b[48:], h.swap)
	}
}

// decode returns the size of the header, or 0 if b holds no valid one. It reads each byte once,
// since the peer may be changing them.
func (h *header) decode(b []byte) int {
	le := binary.LittleEndian
	if len(b) < shortHeader {
		return 0
	}
	h.kind, h.flags, h.attempt, h.code = b[0], b[1], b[2], b[3]
	h.dest, h.source = le.Uint32(b[4:]), le.Uint32(b[8:])
	h.psn, h.ack, h.length = le.Uint32(b[12:]), le.Uint32(b[16:]), le.Uint32(b[20:])
	switch {
	case h.kind > kindError:
		return 0
	case h.flags&flagExtended == 0:
		h.extension = extension{}
		return shortHeader
	case len(b) < longHeader:
		return 0
	}
	h.imm, h.key = le.Uint32(b[24:]), le.Uint32(b[28:])
	h.addr, h.operand, h.swap = le.Uint64(b[32:]), le.Uint64(b[40:]), le.Uint64(b[48:])
	return longHeader
}

// skip turns h into the header of a packet that holds all of its payload but the first n bytes.
func (h *header) skip(n int) {
	if h.flags&flagFirst != 0 {
		h.length = 0
	}
	h.flags &^= flagFirst | flagHasAck
	h.length += uint32(n)
}

// Sets of operations.
const (
	opsSend     = 1<<driver.OpSend | 1<<driver.OpSendImm | 1<<driver.OpSendInvalidate
	opsWrite    = 1<<driver.OpWrite | 1<<driver.OpWriteImm
	opsAtomic   = 1<<driver.OpCompareSwap | 1<<driver.OpFetchAdd
	opsLocal    = 1<<driver.OpBind | 1<<driver.OpLocalInvalidate
	opsPayload  = opsSend | opsWrite
	opsAnswered = opsAtomic | 1<<driver.OpRead
	opsReceived = opsSend | 1<<driver.OpWriteImm
)

func among(op driver.Op, set uint32) bool { return set>>op&1 != 0 }

// operations is the set that a queue pair supports.
func (m *Model) operations(typ driver.QPType, extended bool) uint32 {
	ops := uint32(1<<driver.OpSend | 1<<driver.OpSendImm)
	add := func(more uint32, ok bool) {
		if ok {
			ops |= more
		}
	}
	rc := typ == driver.RC
	add(opsWrite, typ != driver.UD)
	add(opsLocal, typ != driver.UD && m.has(driver.CapWindows))
	add(1<<driver.OpSendInvalidate, rc && m.has(driver.CapWindows))
	add(1<<driver.OpRead, rc)
	add(opsAtomic, rc && m.has(driver.CapAtomics))
	add(1<<driver.OpAtomicWrite, rc && extended && m.has(driver.CapAtomicWrite))
	add(1<<driver.OpFlush, rc && extended && (m.has(driver.CapFlushVisibility) || m.has(driver.CapFlushPersistence)))
	return ops
}
