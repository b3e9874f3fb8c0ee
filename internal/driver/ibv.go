package driver

import "github.com/verbena-rdma/verbena/ibv"

//nolint:revive // these types show in the public API, so package ibv defines and documents them
type (
	Capability      = ibv.Capability
	PortState       = ibv.PortState
	LinkLayer       = ibv.LinkLayer
	GID             = ibv.GID
	GIDType         = ibv.GIDType
	Address         = ibv.Address
	Event           = ibv.Event
	EventType       = ibv.EventType
	MemlockError    = ibv.MemlockError
	CompletionError = ibv.CompletionError
	EventError      = ibv.EventError
	QPType          = ibv.QPType
	QPState         = ibv.QPState
	QPMask          = ibv.QPMask
	Access          = ibv.Access
	Op              = ibv.Op
	Status          = ibv.Status
)

// Their constants.
const (
	CapAtomics          = ibv.CapAtomics
	CapWindows          = ibv.CapWindows
	CapWindowBounds     = ibv.CapWindowBounds
	CapExtendedQP       = ibv.CapExtendedQP
	CapAtomicWrite      = ibv.CapAtomicWrite
	CapFlushVisibility  = ibv.CapFlushVisibility
	CapFlushPersistence = ibv.CapFlushPersistence
	CapMulticast        = ibv.CapMulticast
	CapPipelinedBinds   = ibv.CapPipelinedBinds

	PortDown   = ibv.PortDown
	PortInit   = ibv.PortInit
	PortArmed  = ibv.PortArmed
	PortActive = ibv.PortActive

	LinkInfiniBand = ibv.LinkInfiniBand
	LinkEthernet   = ibv.LinkEthernet
	LinkSoft       = ibv.LinkSoft

	GIDInfiniBand = ibv.GIDInfiniBand
	GIDRoCEv1     = ibv.GIDRoCEv1
	GIDRoCEv2     = ibv.GIDRoCEv2

	EventCQError            = ibv.EventCQError
	EventQPFatal            = ibv.EventQPFatal
	EventQPRequestError     = ibv.EventQPRequestError
	EventQPAccessError      = ibv.EventQPAccessError
	EventEstablished        = ibv.EventEstablished
	EventSQDrained          = ibv.EventSQDrained
	EventPathMigrated       = ibv.EventPathMigrated
	EventPathMigrationError = ibv.EventPathMigrationError
	EventDeviceFatal        = ibv.EventDeviceFatal
	EventPortActive         = ibv.EventPortActive
	EventPortError          = ibv.EventPortError
	EventLIDChange          = ibv.EventLIDChange
	EventPKeyChange         = ibv.EventPKeyChange
	EventSMChange           = ibv.EventSMChange
	EventSRQError           = ibv.EventSRQError
	EventSRQLimit           = ibv.EventSRQLimit
	EventLastWQEReached     = ibv.EventLastWQEReached
	EventClientReregister   = ibv.EventClientReregister
	EventGIDChange          = ibv.EventGIDChange

	RC = ibv.RC
	UC = ibv.UC
	UD = ibv.UD

	StateReset     = ibv.StateReset
	StateInit      = ibv.StateInit
	StateRTR       = ibv.StateRTR
	StateRTS       = ibv.StateRTS
	StateSQDrained = ibv.StateSQDrained
	StateSQError   = ibv.StateSQError
	StateError     = ibv.StateError

	AttrState       = ibv.AttrState
	AttrAccess      = ibv.AttrAccess
	AttrPKeyIndex   = ibv.AttrPKeyIndex
	AttrPort        = ibv.AttrPort
	AttrQKey        = ibv.AttrQKey
	AttrPath        = ibv.AttrPath
	AttrMTU         = ibv.AttrMTU
	AttrTimeout     = ibv.AttrTimeout
	AttrRetries     = ibv.AttrRetries
	AttrRNRRetries  = ibv.AttrRNRRetries
	AttrRecvPSN     = ibv.AttrRecvPSN
	AttrMaxReadsOut = ibv.AttrMaxReadsOut
	AttrMinRNRTimer = ibv.AttrMinRNRTimer
	AttrSendPSN     = ibv.AttrSendPSN
	AttrMaxReadsIn  = ibv.AttrMaxReadsIn
	AttrDestQP      = ibv.AttrDestQP

	AccessLocalWrite       = ibv.AccessLocalWrite
	AccessRemoteWrite      = ibv.AccessRemoteWrite
	AccessRemoteRead       = ibv.AccessRemoteRead
	AccessRemoteAtomic     = ibv.AccessRemoteAtomic
	AccessWindowBind       = ibv.AccessWindowBind
	AccessOnDemand         = ibv.AccessOnDemand
	AccessFlushVisibility  = ibv.AccessFlushVisibility
	AccessFlushPersistence = ibv.AccessFlushPersistence
	AccessRelaxedOrdering  = ibv.AccessRelaxedOrdering

	OpWrite           = ibv.OpWrite
	OpWriteImm        = ibv.OpWriteImm
	OpSend            = ibv.OpSend
	OpSendImm         = ibv.OpSendImm
	OpRead            = ibv.OpRead
	OpCompareSwap     = ibv.OpCompareSwap
	OpFetchAdd        = ibv.OpFetchAdd
	OpLocalInvalidate = ibv.OpLocalInvalidate
	OpBind            = ibv.OpBind
	OpSendInvalidate  = ibv.OpSendInvalidate
	OpFlush           = ibv.OpFlush
	OpAtomicWrite     = ibv.OpAtomicWrite
	OpRecv            = ibv.OpRecv

	StatusSuccess              = ibv.StatusSuccess
	StatusLocalLength          = ibv.StatusLocalLength
	StatusLocalOperation       = ibv.StatusLocalOperation
	StatusLocalProtection      = ibv.StatusLocalProtection
	StatusFlushed              = ibv.StatusFlushed
	StatusWindowBind           = ibv.StatusWindowBind
	StatusBadResponse          = ibv.StatusBadResponse
	StatusLocalAccess          = ibv.StatusLocalAccess
	StatusRemoteInvalidRequest = ibv.StatusRemoteInvalidRequest
	StatusRemoteAccess         = ibv.StatusRemoteAccess
	StatusRemoteOperation      = ibv.StatusRemoteOperation
	StatusRetriesExceeded      = ibv.StatusRetriesExceeded
	StatusRNRRetriesExceeded   = ibv.StatusRNRRetriesExceeded
	StatusFatal                = ibv.StatusFatal
	StatusGeneral              = ibv.StatusGeneral
)
