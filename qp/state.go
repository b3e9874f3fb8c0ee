package qp

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/ibv"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// A State is the state of a queue pair. It prints as its name.
type State = ibv.QPState

// The states. Receives can be posted from StateInit on, and the rest in StateRTS.
const (
	StateReset = ibv.StateReset
	StateInit  = ibv.StateInit
	StateRTR   = ibv.StateRTR
	StateRTS   = ibv.StateRTS
	StateError = ibv.StateError
)

// Attr holds the attributes of a queue pair, as struct ibv_qp_attr does. Most programs need only
// [QP.Connect].
type Attr struct {
	State       State
	Access      Access
	PKeyIndex   uint16
	Port        uint8
	QKey        uint32
	Path        Path
	MTU         int   // in bytes
	Timeout     uint8 // 4.096 µs times 2^n; 0 is for ever
	Retries     uint8 // up to 7, which is for ever on Soft-RoCE
	RNRRetries  uint8 // up to 7, which is for ever
	RecvPSN     uint32
	MaxReadsOut uint8
	MinRNRTimer uint8 // 1 is the shortest, 31 is long and 0 the longest
	SendPSN     uint32
	MaxReadsIn  uint8
	DestQP      uint32
}

// A Path is the way to a remote port, as struct ibv_ah_attr is. [ibv.Address] has its fields.
type Path = ibv.Address

// Access is the set of operations that a queue pair serves. The memory must allow them too.
type Access = ibv.Access

// The operations. A queue pair that serves writes also serves the device's native flushes.
const (
	AccessRead   = ibv.AccessRemoteRead
	AccessWrite  = ibv.AccessRemoteWrite
	AccessAtomic = ibv.AccessRemoteAtomic
)

// A Mask selects fields of an [Attr]. It prints as their names.
type Mask = ibv.QPMask

// The attributes, each named for its field.
const (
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
)

var (
	errStopped = errors.New("the queue pair was moved to the error state")
	errReset   = errors.New("the queue pair was reset")
)

// Modify changes the attributes in mask, as ibv_modify_qp does. A refusal names the attributes
// that were missing or surplus, or the GID that could not be reached. The move to StateRTR may
// block while that GID is resolved.
//
// The move to StateError flushes every request. That to StateReset fails them, as [QP.Reset] does,
// and like it is refused by Intel's NICs.
func (q *QP) Modify(attr Attr, mask Mask) error {
	if err := q.lock(); err != nil {
		return err
	}
	defer q.control.Unlock()
	return q.modify(attr, mask)
}

func (p *pair) modify(attr Attr, mask Mask) error {
	from := p.state
	if p.monitor.Err() != nil {
		from = StateError
	}
	if mask&AttrState == 0 {
		attr.State = from
	}
	if err := driver.CheckTransition(p.config.Type, from, attr.State, mask); err != nil {
		return errors.Join(err, p.monitor.Err())
	}
	switch attr.State {
	case StateError:
		return p.stop(errStopped)
	case StateReset:
		return p.reset(errReset)
	}
	if attr.Access&AccessWrite != 0 && p.config.Type == RC {
		attr.Access |= p.flushAccess()
	}
	if err := p.raw.Modify(driver.QPAttr(attr), mask); err != nil {
		return fmt.Errorf("move queue pair from %v to %v: %w", from, attr.State, explainPath(err, attr.Path))
	}
	p.change(func() { p.state = attr.State })
	return nil
}

// advance moves to the next state, with the attributes that it requires.
func (p *pair) advance(to State, attr Attr) error {
	attr.State = to
	required, _, _ := driver.Transition(p.config.Type, to-1, to)
	return p.modify(attr, required)
}

func (p *pair) flushAccess() (access Access) {
	if p.device.Has(device.FlushVisibility) {
		access |= driver.AccessFlushVisibility
	}
	if p.device.Has(device.FlushPersistence) {
		access |= driver.AccessFlushPersistence
	}
	return access
}

func explainPath(err error, path Path) error {
	for _, errno := range []error{syscall.ETIMEDOUT, syscall.ENETUNREACH, syscall.EHOSTUNREACH} {
		if errors.Is(err, errno) {
			return fmt.Errorf("GID %v cannot be reached from GID index %d: %w", path.GID, path.SourceIndex, err)
		}
	}
	return err
}

// Query reads the attributes back from the device, the current state among them.
func (q *QP) Query() (Attr, error) {
	if err := q.lock(); err != nil {
		return Attr{}, err
	}
	defer q.control.Unlock()
	attr, err := q.raw.Query()
	return Attr(attr), err
}
