package driver

import (
	"errors"
	"fmt"
	"syscall"
)

// QPConfig describes a queue pair.
type QPConfig struct {
	Type   QPType
	SendCQ CQ
	RecvCQ CQ
	SRQ    SRQ // may be nil
	Caps   QPCaps
	// Extended posts through the ibv_wr_* interface, with every operation that the device has for
	// the type. It needs CapExtendedQP. OpFlush and OpAtomicWrite need it.
	Extended bool
}

// QPCaps are the sizes of a queue pair.
type QPCaps struct {
	SendDepth int
	RecvDepth int
	SendSGE   int
	RecvSGE   int
	Inline    int
}

// QPAttr holds the attributes of a queue pair. A QPMask says which of them count.
type QPAttr struct {
	State       QPState
	Access      Access
	PKeyIndex   uint16
	Port        uint8
	QKey        uint32
	Path        Address
	MTU         int   // in bytes
	Timeout     uint8 // 4.096 µs times 2^n; 0 is for ever
	Retries     uint8 // 7 is for ever on Soft-RoCE
	RNRRetries  uint8 // 7 is for ever
	RecvPSN     uint32
	MaxReadsOut uint8
	MinRNRTimer uint8 // 1 is the shortest, 0 the longest
	SendPSN     uint32
	MaxReadsIn  uint8
	DestQP      uint32
}

// Transition gives the attributes that a change of state requires and those that it allows
// besides, as the kernel's ib_modify_qp_is_ok has them. It is not ok if there is no such change.
func Transition(typ QPType, from, to QPState) (required, optional QPMask, ok bool) {
	rights := AttrAccess
	if typ == UD {
		rights = AttrQKey
	}
	var path, reliableIn, reliableOut, rnrTimer QPMask
	if typ != UD {
		path = AttrPath | AttrMTU | AttrDestQP | AttrRecvPSN
	}
	if typ == RC {
		rnrTimer = AttrMinRNRTimer
		reliableIn = AttrMaxReadsIn | AttrMinRNRTimer
		reliableOut = AttrTimeout | AttrRetries | AttrRNRRetries | AttrMaxReadsOut
	}
	switch {
	case to == StateReset, to == StateError && from != StateReset:
		return AttrState, 0, true
	case from == StateReset && to == StateInit:
		return AttrState | AttrPKeyIndex | AttrPort | rights, 0, true
	case from == StateInit && to == StateInit:
		return 0, AttrState | AttrPKeyIndex | AttrPort | rights, true
	case from == StateInit && to == StateRTR:
		return AttrState | path | reliableIn, AttrPKeyIndex | rights, true
	case from == StateRTR && to == StateRTS:
		return AttrState | AttrSendPSN | reliableOut, rights | rnrTimer, true
	case from == StateRTS && to == StateRTS:
		return 0, AttrState | rights | rnrTimer, true
	case from == StateSQError && to == StateRTS && typ != RC:
		return AttrState, rights, true
	}
	return 0, 0, false
}

// CheckTransition says why a change of state would be refused. The error matches EINVAL.
func CheckTransition(typ QPType, from, to QPState, mask QPMask) error {
	required, optional, ok := Transition(typ, from, to)
	missing, surplus := required&^mask, mask&^(required|optional)
	switch {
	case !ok:
		return fmt.Errorf("%v queue pair cannot go from %v to %v: %w", typ, from, to, syscall.EINVAL)
	case missing != 0 || surplus != 0:
		return fmt.Errorf("%v queue pair from %v to %v: missing attributes: %v; surplus attributes: %v: %w",
			typ, from, to, missing, surplus, syscall.EINVAL)
	}
	return nil
}

// Advance moves q from the state before to into that state, with the attributes that it requires.
// To is StateInit, StateRTR or StateRTS.
func Advance(q QP, typ QPType, to QPState, attr QPAttr) error {
	attr.State = to
	required, _, _ := Transition(typ, to-1, to)
	err := q.Modify(attr, required)
	if err == nil {
		return nil
	}
	unreachable := errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.ENETUNREACH) ||
		errors.Is(err, syscall.EHOSTUNREACH)
	if unreachable {
		return fmt.Errorf("GID %v cannot be reached from GID index %d: %w",
			attr.Path.GID, attr.Path.SourceIndex, err)
	}
	return fmt.Errorf("move queue pair to %v: %w", to, err)
}
