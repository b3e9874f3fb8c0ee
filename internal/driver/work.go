package driver

// GRHSize is the room that a datagram's routing header takes before its payload.
const GRHSize = 40

// Access is a set of rights to memory.
type Access uint32

// The rights. Remote write and remote atomics need local write.
const (
	AccessLocalWrite       Access = 1 << 0
	AccessRemoteWrite      Access = 1 << 1
	AccessRemoteRead       Access = 1 << 2
	AccessRemoteAtomic     Access = 1 << 3
	AccessWindowBind       Access = 1 << 4
	AccessOnDemand         Access = 1 << 6
	AccessFlushVisibility  Access = 1 << 8
	AccessFlushPersistence Access = 1 << 9
	AccessRelaxedOrdering  Access = 1 << 20
)

func (a Access) String() string {
	return bitNames(uint32(a), []string{
		"local write", "remote write", "remote read", "remote atomic", "window bind",
		6: "on demand", 8: "flush for visibility", "flush for persistence", 20: "relaxed ordering",
	})
}

// Op is the operation of a work request.
type Op uint8

// The operations. OpRecv has no C counterpart: it names a receive in errors and results.
const (
	OpWrite           Op = 0
	OpWriteImm        Op = 1
	OpSend            Op = 2
	OpSendImm         Op = 3
	OpRead            Op = 4
	OpCompareSwap     Op = 5
	OpFetchAdd        Op = 6
	OpLocalInvalidate Op = 7
	OpBind            Op = 8
	OpSendInvalidate  Op = 9
	OpFlush           Op = 14
	OpAtomicWrite     Op = 15
	OpRecv            Op = 16
)

func (o Op) String() string {
	return enumName(o, []string{
		"write", "write with immediate", "send", "send with immediate", "read", "compare-and-swap",
		"fetch-and-add", "invalidate", "bind", "send with invalidate", 14: "flush", "atomic write", "receive",
	})
}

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

// Status is the outcome of a work request.
type Status uint8

// The statuses.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1
	StatusLocalOperation       Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusWindowBind           Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetriesExceeded      Status = 12
	StatusRNRRetriesExceeded   Status = 13
	StatusFatal                Status = 19
	StatusGeneral              Status = 21
)

func (s Status) String() string {
	return enumName(s, []string{
		"success", "local length error", "local operation error", 4: "local protection error",
		"flushed", "window bind error", "bad response", "local access error",
		"remote invalid request", "remote access error", "remote operation error",
		"the peer does not answer", "the peer has no receive posted", 19: "fatal error",
		21: "general error",
	})
}
