package ibv

import (
	"github.com/verbena-rdma/verbena/internal/names"
)

// QPType is the transport service of a queue pair.
type QPType uint8

// The queue pair types.
const (
	RC QPType = iota + 2
	UC
	UD
)

func (t QPType) String() string { return names.OfValue(t, []string{RC: "RC", UC: "UC", UD: "UD"}) }

// QPState is the state of a queue pair.
type QPState uint8

// The queue pair states.
const (
	StateReset QPState = iota
	StateInit
	StateRTR
	StateRTS
	StateSQDrained
	StateSQError
	StateError
)

func (s QPState) String() string {
	return names.OfValue(s, []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"})
}

// QPMask selects attributes of a queue pair.
type QPMask uint32

// The attributes, each named for its field.
const (
	AttrState       QPMask = 1 << 0
	AttrAccess      QPMask = 1 << 3
	AttrPKeyIndex   QPMask = 1 << 4
	AttrPort        QPMask = 1 << 5
	AttrQKey        QPMask = 1 << 6
	AttrPath        QPMask = 1 << 7
	AttrMTU         QPMask = 1 << 8
	AttrTimeout     QPMask = 1 << 9
	AttrRetries     QPMask = 1 << 10
	AttrRNRRetries  QPMask = 1 << 11
	AttrRecvPSN     QPMask = 1 << 12
	AttrMaxReadsOut QPMask = 1 << 13
	AttrMinRNRTimer QPMask = 1 << 15
	AttrSendPSN     QPMask = 1 << 16
	AttrMaxReadsIn  QPMask = 1 << 17
	AttrDestQP      QPMask = 1 << 20
)

func (m QPMask) String() string {
	return names.OfBits(uint32(m), []string{
		0: "State", 3: "Access", "PKeyIndex", "Port", "QKey", "Path", "MTU", "Timeout", "Retries",
		"RNRRetries", "RecvPSN", "MaxReadsOut", 15: "MinRNRTimer", "SendPSN", "MaxReadsIn", 20: "DestQP",
	})
}
