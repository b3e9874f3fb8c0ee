package rpc

import (
	"encoding/binary"
	"math"
)

// The format is described in docs/protocol.md.
const (
	magic        = 'R'
	version      = 1
	fixedSize    = 16
	streamIDSize = 8
	maxSlots     = math.MaxUint16
)

type kind uint8

const (
	kindHello   kind = iota + 1 // the server's first message: slot and value are its limits
	kindRequest                 // value is the nanoseconds left, or 0 for no deadline
	kindReply                   // exactly one for each request; value is an Error's code
	kindCancel                  // status is statusExpired or statusCancelled
	kindGoAway                  // the client is to finish its calls and close

	// The rest are sent only to a peer that has set flagExtended.
	kindHead // the envelope and the deadline of the next frame that has flagHeaded

	// These name a stream.
	kindOpen   // as kindRequest
	kindEnd    // as kindReply
	kindReset  // as kindCancel; from the server, it only asks for no more messages
	kindData   // a message
	kindFin    // its sender has no more messages
	kindCredit // value is how many more bytes may be sent
	kindAsk    // its sender has a message that is too long for the credit window
	kindPermit // the answer, once a reader waits for that message
)

func (k kind) namesStream() bool { return k >= kindOpen }

type status uint8

const (
	statusOK status = iota
	statusFailed
	statusUnknownMethod
	statusPanic
	statusExpired
	statusCancelled
	statusTooLarge
)

type flags uint8

const (
	flagExtended flags = 1 << iota // its sender knows every kind and flag
	flagEnvelope                   // the payload ends with an envelope
	flagHeaded                     // the envelope and the deadline came ahead, in a kindHead
)

// A header is that of a channel message.
type header struct {
	kind   kind
	status status
	flags  flags
	slot   uint16
	value  uint64
	stream uint64 // which takes the place of method, if the kind names a stream
	method []byte
	user   []byte
}

func (h *header) appendTo(p []byte) []byte {
	name := h.method
	if h.kind.namesStream() {
		name = binary.LittleEndian.AppendUint64(make([]byte, 0, streamIDSize), h.stream)
	}
	p = append(p, magic, version, byte(h.kind), byte(h.status), byte(len(name)), byte(h.flags))
	p = binary.LittleEndian.AppendUint16(p, h.slot)
	p = binary.LittleEndian.AppendUint64(p, h.value)
	return append(append(p, name...), h.user...)
}

// parse leaves method and user pointing into p.
func (h *header) parse(p []byte) error {
	switch {
	case len(p) < 2 || p[0] != magic:
		return violation("its message has no rpc header")
	case p[1] != version:
		return violation("it speaks version %d of rpc, and this side version %d", p[1], version)
	case len(p) < fixedSize:
		return violation("its header has %d bytes of %d", len(p), fixedSize)
	}
	h.kind, h.status, h.flags = kind(p[2]), status(p[3]), flags(p[5])
	h.slot, h.value = binary.LittleEndian.Uint16(p[6:]), binary.LittleEndian.Uint64(p[8:])
	nameSize, rest := int(p[4]), p[fixedSize:]
	if h.kind < kindHello || h.kind > kindPermit {
		return violation("its message is of the unknown kind %d", h.kind)
	}
	if nameSize > min(len(rest), MaxMethodSize) || len(rest)-nameSize > MaxHeaderSize {
		return violation("its header claims a method of %d bytes in %d", nameSize, len(rest))
	}
	h.method, h.user = rest[:nameSize], rest[nameSize:]
	if h.kind.namesStream() {
		if nameSize != streamIDSize {
			return violation("it names a stream with %d bytes", nameSize)
		}
		h.stream, h.method = binary.LittleEndian.Uint64(h.method), nil
	}
	return nil
}

// limits are what a server tells its clients in its hello.
type limits struct {
	calls, bytes int
	streams      int // 0 if the server is not extended
}

func (l limits) hello() header {
	return header{
		kind: kindHello, flags: flagExtended, slot: uint16(l.calls), value: uint64(l.bytes),
		user: binary.LittleEndian.AppendUint32(nil, uint32(l.streams)),
	}
}

func parseHello(p []byte) (limits, error) {
	var h header
	if err := h.parse(p); err != nil {
		return limits{}, err
	}
	if h.kind != kindHello || h.slot == 0 || h.value == 0 || h.value > maxBody {
		return limits{}, violation("it greeted with kind %d, %d calls and %d bytes", h.kind, h.slot, h.value)
	}
	l := limits{calls: int(h.slot), bytes: int(h.value)}
	if h.flags&flagExtended != 0 {
		if len(h.user) >= 4 {
			l.streams = int(min(binary.LittleEndian.Uint32(h.user), maxStreams))
		}
		if l.streams == 0 {
			return limits{}, violation("it greeted with no limit on streams")
		}
	}
	return l, nil
}
