package wire

// Credit is counted in bytes. Package proto keeps the counts.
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
