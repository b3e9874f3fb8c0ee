package wire

import (
	"encoding/binary"
	"fmt"
)

// A frame is one send: payload, header, control fields if its kind has them, and trailer. The
// payload comes first so that it lands on the 4 KiB boundary where a receive slot starts.
const (
	// MaxPayload is the most that one frame carries.
	MaxPayload = 64 << 10
	// MaxHeader is the longest header of a message.
	MaxHeader = 256
	// MaxTiny is the longest payload that travels in a pack.
	MaxTiny = 256
	// AlignedFrom is the shortest payload that a reader gets on a 4 KiB boundary.
	AlignedFrom = 4 << 10
	// MaxMessage is the longest payload of a message.
	MaxMessage = 1 << 30

	// TrailerSize is what every frame adds.
	TrailerSize = 16
	// ControlSize is what a frame of a control kind adds besides.
	ControlSize = 32
	// MaxFrame is the longest frame.
	MaxFrame = MaxPayload + MaxHeader + ControlSize + TrailerSize

	recordPrefix = 4
)

// Kind says what a frame is for.
type Kind uint8

// The kinds. Those from KindCredit on have control fields, and each comment names those that count.
const (
	KindProbe  Kind = iota + 1 // the payload starts with the receiver's nonce
	KindData                   // one message
	KindPack                   // the payload is records, each a tiny message
	KindFin                    // no more messages
	KindFinAck                 // all that came before a closing Fin has arrived

	KindCredit   // Length is the window; also the heartbeat
	KindAnnounce // ID, Length, and the header, of a large message
	KindPull     // ID, Offset: send or offer the bytes from here
	KindOffer    // ID, Offset, Length, Addr, Key: read them
	KindPiece    // ID, Offset: they are the payload
	KindDone     // ID: the receiver has let go of the sender's memory
	KindCommit   // ID: deliver the message
	KindWithdraw // ID: drop it
	KindGrant    // ID, Length, Addr, Key; Offset holds the rights
	KindRevoke   // ID
	KindRevoked  // ID
	KindLoan     // ID: the payload and header are all of a lazy message, which is delivered
	KindYield    // the sender has gone back to the first credit window
	KindYielded  // the answer, after which credit frames give the window again

	// These need FeatureRoutes, and are about the rail that they travel on.
	KindPing          // ID: answer with an Ack
	KindAck           // Offset: how many numbered frames have arrived; ID is that of the Ping, or 0
	KindResume        // ID is the epoch, and Offset the number of the next frame; the payload lists lost rails
	KindAskKey        // ID: open this exposure on this rail
	KindKey           // ID, Key: the answer, or unasked; Offset is 1 for a key of the private domain
	KindForgetKey     // ID: that key has ended
	KindPrivateOpen   // the payload is a RailEnd that wants to reach the private domain
	KindPrivateAccept // the answer, a RailEnd

	// These need FeatureRails, and are numbered like the frames of the protocol above.
	KindRailWant   // the server has bulk data
	KindRailOpen   // ID; Offset and Length index the client's and the server's candidates; the payload is a RailEnd
	KindRailAccept // ID; the payload is a RailEnd
	KindRailDown   // ID: the sender's queue pairs on that rail are gone; the payload says why
	kindLimit
)

// Flags qualify a frame.
type Flags uint8

// The flags.
const (
	// FlagStarved, on any frame, says that a larger window would have sped up its sender.
	FlagStarved Flags = 1 << iota
	// FlagClosing, on a Fin, says that its sender has stopped reading too, and wants a FinAck.
	FlagClosing
	// FlagLazy, on an Announce, says that the message waits for a Pull, and then for a Commit.
	FlagLazy
	// FlagCopy, on a Pull, asks for pieces and not an offer.
	FlagCopy
	// FlagLast marks the last Piece that answers one Pull.
	FlagLast
	// FlagRefused, on a Done, says that the receiver had no memory for a lazy message. On a Key or a
	// PrivateAccept, it says that the payload is the reason for a refusal.
	FlagRefused
	// FlagAhead, on a Pull, leaves the latest offer open. It needs FeaturePullAhead. On a lazy Announce, it
	// allows later messages to be delivered first, which a receiver may ignore.
	FlagAhead
	// FlagLent, on a lazy Announce, says that a Loan will answer the Pull.
	FlagLent
)

// Control holds the fields of a control frame.
type Control struct {
	ID     uint32
	Key    uint32
	Offset uint64
	Length uint64
	Addr   uint64
}

// Append encodes the fields in ControlSize bytes.
func (c *Control) Append(dst []byte) []byte {
	dst = binary.LittleEndian.AppendUint32(dst, c.ID)
	dst = binary.LittleEndian.AppendUint32(dst, c.Key)
	dst = binary.LittleEndian.AppendUint64(dst, c.Offset)
	dst = binary.LittleEndian.AppendUint64(dst, c.Length)
	return binary.LittleEndian.AppendUint64(dst, c.Addr)
}

// ParseControl decodes the first ControlSize bytes of fields.
func ParseControl(fields []byte) Control {
	return Control{
		ID:     binary.LittleEndian.Uint32(fields),
		Key:    binary.LittleEndian.Uint32(fields[4:]),
		Offset: binary.LittleEndian.Uint64(fields[8:]),
		Length: binary.LittleEndian.Uint64(fields[16:]),
		Addr:   binary.LittleEndian.Uint64(fields[24:]),
	}
}

// A Trailer ends every frame.
type Trailer struct {
	Consumed uint32 // credit that the frame's sender has returned, cumulatively
	Conn     uint32 // the receiver's id for the connection
	Sequence uint32
	Flags    Flags
	Kind     Kind
}

// A Frame is a decoded frame. Its slices point into the bytes that it was parsed from.
type Frame struct {
	Trailer
	Control
	Payload []byte
	Header  []byte
}

// Valid reports whether k is one of the kinds above.
func (k Kind) Valid() bool { return k != 0 && k < kindLimit }

// Overhead is the size of a frame of this kind, less its payload and header.
func (k Kind) Overhead() int {
	if k >= KindCredit {
		return ControlSize + TrailerSize
	}
	return TrailerSize
}

// AppendEnd encodes what follows a header of headerLen bytes.
func AppendEnd(dst []byte, headerLen int, control *Control, t Trailer) []byte {
	if t.Kind >= KindCredit {
		dst = control.Append(dst)
	}
	dst = binary.LittleEndian.AppendUint64(dst, uint64(t.Consumed)|uint64(t.Conn)<<32)
	return binary.LittleEndian.AppendUint64(dst,
		uint64(t.Sequence)|uint64(headerLen)<<32|uint64(t.Flags)<<48|uint64(t.Kind)<<56)
}

// Parse decodes data into f. The trailer is filled in even if the rest is malformed.
func (f *Frame) Parse(data []byte) error {
	if len(data) < TrailerSize {
		return Violation(fmt.Sprintf("frame of %d bytes", len(data)))
	}
	end := data[len(data)-TrailerSize:]
	f.Trailer = Trailer{
		Consumed: binary.LittleEndian.Uint32(end),
		Conn:     binary.LittleEndian.Uint32(end[4:]),
		Sequence: binary.LittleEndian.Uint32(end[8:]),
		Flags:    Flags(end[14]),
		Kind:     Kind(end[15]),
	}
	headerLen := int(binary.LittleEndian.Uint16(end[12:]))
	payloadLen := len(data) - f.Kind.Overhead() - headerLen
	if !f.Kind.Valid() || headerLen > MaxHeader || payloadLen < 0 || payloadLen > MaxPayload {
		return Violation(fmt.Sprintf("frame of kind %d and %d bytes with a header of %d", f.Kind, len(data), headerLen))
	}
	f.Payload, f.Header = data[:payloadLen], data[payloadLen:][:headerLen]
	if f.Kind >= KindCredit {
		f.Control = ParseControl(data[payloadLen+headerLen:])
	}
	return nil
}

// A BareTag stands for the trailer of a data frame that has no header, no flags and no new credit to
// return. It holds the low 20 bits of the receiver's id for the connection, and the low 12 of the
// frame's number. Such a frame needs no second range of memory, and 4 KiB of payload fit one packet.
type BareTag uint32

const bareSequenceBits = 12

// NewBareTag makes the tag of a frame.
func NewBareTag(conn, sequence uint32) BareTag {
	return BareTag(conn<<bareSequenceBits | sequence&(1<<bareSequenceBits-1))
}

// SameConn reports whether two tags are for the same connection.
func (t BareTag) SameConn(other BareTag) bool { return (t^other)>>bareSequenceBits == 0 }

// RecordSize is the room that a message takes in a pack.
func RecordSize(headerLen, payloadLen int) int { return recordPrefix + headerLen + payloadLen }

// AppendRecordStart encodes a record up to its payload, which the caller appends.
func AppendRecordStart(pack, header []byte, payloadLen int) []byte {
	pack = binary.LittleEndian.AppendUint32(pack, uint32(payloadLen)|uint32(len(header))<<16)
	if len(header) > 0 {
		pack = append(pack, header...)
	}
	return pack
}

// NextRecord splits the first record off a pack. It is not ok if that record is malformed.
func NextRecord(pack []byte) (header, payload, rest []byte, ok bool) {
	if len(pack) < recordPrefix {
		return nil, nil, nil, false
	}
	lengths := binary.LittleEndian.Uint32(pack)
	payloadLen, headerLen := int(lengths&0xffff), int(lengths>>16)
	pack = pack[recordPrefix:]
	if payloadLen > MaxTiny || headerLen > MaxHeader || headerLen+payloadLen > len(pack) {
		return nil, nil, nil, false
	}
	return pack[:headerLen], pack[headerLen : headerLen+payloadLen], pack[headerLen+payloadLen:], true
}
