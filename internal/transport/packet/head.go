package packet

import (
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// A packet is a head and a payload. The head is fixed fields, control fields if its kind has them, and a
// message's header.
const (
	fixedSize = 12
	// MaxHead is the longest head.
	MaxHead = fixedSize + wire.ControlSize + wire.MaxHeader

	// confirmBit, in the kind of a frame, asks for an answer once the frame has been handled.
	confirmBit = 0x80
)

// The kinds of packet besides those of frames. All have control fields, and each comment names those
// that count. Every operation gets one answer, and answers keep the order of their requests.
const (
	kindRead        wire.Kind = 64 + iota // Key, Addr, Length
	kindWrite                             // Key, Addr; the payload is the bytes
	kindFetchAdd                          // Key, Addr; Offset is the operand
	kindCompareSwap                       // Key, Addr; Offset is compared, and Length is swapped in
	kindAnswer                            // the payload is what was read, and Offset what an atomic operation found
	kindRefusal                           // the key does not open that memory
	kindLimit

	// kindInvalidate holds the place of an invalidation in an outbox, and is never sent.
	kindInvalidate = kindLimit
)

func isFrame(kind wire.Kind) bool { return kind < kindRead }

func hasControl(kind wire.Kind) bool { return kind >= wire.KindCredit }

// A head is a decoded head. Its Payload is nil, and its Header lies in the bytes that were parsed.
type head struct {
	wire.Frame
	size    int // of the payload that follows
	confirm bool
}

// parse decodes the head at the start of data, and returns its length, or 0 if data ends within it.
// It reads each field once, because the peer may be changing data.
func (h *head) parse(data []byte) (n int, err error) {
	if len(data) < fixedSize {
		return 0, nil
	}
	counts, rest := binary.LittleEndian.Uint64(data), binary.LittleEndian.Uint32(data[8:])
	headerLen, kind := int(rest&0xffff), wire.Kind(rest>>24)
	h.size, h.Consumed = int(uint32(counts)), uint32(counts>>32)
	h.Flags, h.Kind, h.confirm = wire.Flags(rest>>16), kind&^confirmBit, kind&confirmBit != 0
	if headerLen > wire.MaxHeader || h.size < 0 || !h.Kind.Valid() && (kind < kindRead || kind >= kindLimit) {
		return 0, wire.Violation(fmt.Sprintf("frame of kind %d and %d bytes with a header of %d", h.Kind, h.size, headerLen))
	}
	if n = fixedSize + headerLen; hasControl(h.Kind) {
		n += wire.ControlSize
	}
	if len(data) < n {
		return 0, nil
	}
	if h.Header = data[n-headerLen : n]; hasControl(h.Kind) {
		h.Control = wire.ParseControl(data[fixedSize:])
	}
	return n, nil
}
