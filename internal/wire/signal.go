package wire

// A queue pair with no shared receive queue has receives of its own, each short or long. Its peer may send a
// frame only to a receive that has been announced and is long enough. The two ends settle that in signals.
const (
	// ShortReceive is the longest frame that a short receive takes. A long one takes any.
	ShortReceive = 4 << 10
	// MaxReceives is how many receives may be announced and not yet used.
	MaxReceives = 1<<signalLongBits - 1
)

// SignalKind says what a signal is for.
type SignalKind uint8

// The kinds.
const (
	// SignalPosted announces receives.
	SignalPosted SignalKind = iota
	// SignalReclaim announces receives too, and asks the peer to use up all that it has, so that their memory
	// comes free.
	SignalReclaim
	// SignalWantLong uses up a short receive that is in the way of a longer frame.
	SignalWantLong
	// SignalFiller uses up a receive.
	SignalFiller
)

// A Signal travels as the immediate of an empty send. It takes a receive as a frame does, but it has no frame
// number and does not wait for an announcement. It needs FeatureFrameCredit.
type Signal struct {
	Kind SignalKind
	// Posted counts the receives of the sender's queue pair since its start, and the last Long of them are long.
	// Those before them that have not been announced yet are short.
	Posted uint32
	Long   int
}

// The immediate holds these fields, from the lowest bit, and then the low bits of the receiver's id for the
// connection.
const (
	signalPostedBits = 12
	signalLongBits   = 8
	signalKindBits   = 2
	signalConnShift  = signalPostedBits + signalLongBits + signalKindBits
)

// Immediate encodes the signal.
func (s Signal) Immediate(conn uint32) uint32 {
	return s.Posted&(1<<signalPostedBits-1) | uint32(s.Long)<<signalPostedBits |
		uint32(s.Kind)<<(signalPostedBits+signalLongBits) | conn<<signalConnShift
}

// ParseSignal decodes an immediate, and takes Posted to be the count that is nearest to used. It is not ok if
// the signal is for another connection.
func ParseSignal(immediate, conn, used uint32) (s Signal, ok bool) {
	const unused = 32 - signalPostedBits
	return Signal{
		Kind:   SignalKind(immediate >> (signalPostedBits + signalLongBits) & (1<<signalKindBits - 1)),
		Posted: used + uint32(int32((immediate-used)<<unused)>>unused),
		Long:   int(immediate >> signalPostedBits & MaxReceives),
	}, (immediate^conn<<signalConnShift)>>signalConnShift == 0
}
