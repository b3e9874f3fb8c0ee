package ibv

import (
	"github.com/verbena-rdma/verbena/internal/names"
)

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
	return names.OfBits(uint32(a), []string{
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
	return names.OfValue(o, []string{
		"write", "write with immediate", "send", "send with immediate", "read", "compare-and-swap",
		"fetch-and-add", "invalidate", "bind", "send with invalidate", 14: "flush", "atomic write", "receive",
	})
}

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
	return names.OfValue(s, []string{
		"success", "local length error", "local operation error", 4: "local protection error",
		"flushed", "window bind error", "bad response", "local access error",
		"remote invalid request", "remote access error", "remote operation error",
		"the peer does not answer", "the peer has no receive posted", 19: "fatal error",
		21: "general error",
	})
}
