package driver

// GRHSize is the room that a datagram's routing header takes before its payload.
const GRHSize = 40

// SendFlags modify a send request.
type SendFlags uint8

// The flags.
const (
	Fence SendFlags = 1 << iota
	Signaled
	Solicited
	// Inline takes the payload from SendWR.Data, during the post, in place of SendWR.SGEs.
	Inline
)

// An SGE is a range of registered memory.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// A RecvWR is a receive request.
type RecvWR struct {
	ID   uint64
	SGEs []SGE
}

// A SendWR is a request for the send queue.
type SendWR struct {
	ID    uint64
	Op    Op
	Flags SendFlags
	// Imm is the immediate, in host order.
	Imm  uint32
	SGEs []SGE
	// Data is the payload of an Inline request, in any memory.
	Data []byte

	// RemoteAddr and RKey name the target of a one-sided operation. For OpBind they are the start
	// of the window and its new key; for the two invalidations, RKey is the key that ends.
	RemoteAddr uint64
	RKey       uint32
	// Access is the window's rights for OpBind, and one of the two flush rights for OpFlush.
	Access Access
	// Length is that of the range, for OpBind and OpFlush.
	Length uint64
	// Operand is the value to add, to compare with or to write; Swap replaces it if it compares equal.
	Operand uint64
	Swap    uint64

	Window Window // for OpBind
	Region MR     // for OpBind

	AH     AH // this and the next two are for UD
	DestQP uint32
	QKey   uint32
}

// A WC is a work completion. If it failed, only ID, Status, QP and Vendor are defined.
type WC struct {
	ID     uint64
	Status Status
	Op     WCOp
	Flags  WCFlags
	// ServiceLevel, SourceQP and SourceLID are those of a datagram's sender.
	ServiceLevel uint8
	Vendor       uint32
	// Length is defined for receives, reads and atomics.
	Length uint32
	// Imm is the immediate in host order, or the key that was invalidated, as Flags says.
	Imm       uint32
	QP        uint32
	SourceQP  uint32
	SourceLID uint16
	PKeyIndex uint16
	PathBits  uint8
}

// WCOp is the operation that a successful completion reports.
type WCOp uint8

// The operations in completions.
const (
	WCSend WCOp = iota
	WCWrite
	WCRead
	WCCompareSwap
	WCFetchAdd
	WCBind
	WCLocalInvalidate
	WCFlush        WCOp = 8
	WCAtomicWrite  WCOp = 9
	WCRecv         WCOp = 128
	WCRecvWriteImm WCOp = 129
)

// WCFlags qualify a successful completion.
type WCFlags uint8

// The completion flags. Soft-RoCE sets WCHasGRH on every receive.
const (
	WCHasGRH         WCFlags = 1 << 0
	WCHasImm         WCFlags = 1 << 1
	WCHasInvalidated WCFlags = 1 << 3
)
