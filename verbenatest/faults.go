package verbenatest

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
)

// ErrInjected is matched by the error of a call that [Faults.FailNth] fails.
var ErrInjected = errors.New("injected fault")

// Faults makes the soft device misbehave, under every endpoint that was opened with a config
// from [Faults.Apply]. The zero value injects nothing. Its methods are safe from many goroutines,
// and it must not be copied.
type Faults struct{ board soft.Faults }

// Apply returns a copy of config, which may be nil, whose endpoints are subject to f.
//
// A real NIC cannot be made to fail, so such an endpoint never uses one: on the RDMA transport the
// soft device plays the NIC. The peer then needs a config from Apply too, of any Faults.
func (f *Faults) Apply(config *channel.Config) *channel.Config {
	var applied channel.Config
	if config != nil {
		applied = *config
	}
	*hooks.Of(&applied) = hooks.Set{Faults: &f.board, RDMA: soft.Driver{Options: soft.Options{Faults: &f.board}}}
	return &applied
}

// DelayCompletions reports each send, receive and one-sided operation late. The work itself is done
// on time. A delay of 0 ends it.
func (f *Faults) DelayCompletions(delay time.Duration) {
	f.board.DelayCompletions(soft.AllCompletions, delay)
}

// HoldCompletions reports nothing until [Faults.Heal]. The work itself is done.
func (f *Faults) HoldCompletions() { f.board.HoldCompletions(soft.AllCompletions) }

// StallLink stops traffic in both directions until [Faults.Heal], and loses none. Connections
// survive a stall that is short beside their Config.PeerTimeout.
func (f *Faults) StallLink() { f.board.StallLink() }

// CutLink silently drops all traffic in both directions until [Faults.Heal], like a pulled cable
// in the middle of a network. Connections fail within their Config.PeerTimeout, with an error that
// matches syscall.ETIMEDOUT.
func (f *Faults) CutLink() { f.board.CutLink() }

// PortDown takes the port down until [Faults.Heal], and dials fail. Connections fail with a
// *device.EventError: at once on SHM and TCP, and on RDMA if the port stays down for about half of
// Config.PeerTimeout.
func (f *Faults) PortDown() { f.board.PortDown() }

// RemoveDevice unplugs the device until [Faults.Heal]. Connections fail at once with a
// *device.EventError, and dials fail.
func (f *Faults) RemoveDevice() { f.board.RemoveDevice() }

// BreakConns fails the queue pair of every open connection, which ends it with a
// *device.EventError. New connections work.
func (f *Faults) BreakConns() { f.board.FailQP(0) }

// LimitMemlock refuses, with a *device.MemlockError, the regions and queues that would take the
// locked memory of all of f's endpoints beyond bytes. It lasts until [Faults.Heal].
func (f *Faults) LimitMemlock(bytes int64) { f.board.LimitMemlock(bytes) }

// A Call is a kind of call into the device.
type Call uint8

// The kinds of call.
const (
	// AnyCall is every call that can fail, but for polling.
	AnyCall Call = iota
	// PostSend posts messages or one-sided operations.
	PostSend
	// PostRecv posts receive buffers.
	PostRecv
	// Register registers memory.
	Register
	// CreateQP creates a queue pair, which each end of a connection has.
	CreateQP
	// CreateCQ creates a completion queue, which an endpoint does for its first connection.
	CreateCQ
	// CreateWindow creates a memory window, for a grant or a large message.
	CreateWindow
)

var softCalls = map[Call]soft.Call{
	AnyCall: soft.AnyCall, PostSend: soft.CallPostSend, PostRecv: soft.CallPostRecv, Register: soft.CallRegister,
	CreateQP: soft.CallCreateQP, CreateCQ: soft.CallCreateCQ, CreateWindow: soft.CallAllocWindow,
}

// FailNth makes the nth call of a kind from now, counting from 1, fail with [ErrInjected]. Fired
// reports whether that has happened. An endpoint works round some failures, by copying a message or
// by taking another transport. FailNth panics if n is below 1 or the kind is unknown.
func (f *Faults) FailNth(call Call, n int) (fired func() bool) {
	kind, known := softCalls[call]
	if !known || n < 1 {
		panic(fmt.Sprintf("verbenatest: FailNth(%d, %d) needs one of the Call constants, and n of 1 or more", call, n))
	}
	return f.board.FailNth(kind, n, ErrInjected)
}

// Heal ends every fault, and cancels the failures that have not fired. What was held or stalled is
// delivered. Connections that have failed stay so, and what is played stays in force.
func (f *Faults) Heal() {
	f.board.CancelFailures()
	f.board.LimitMemlock(-1)
	f.board.RestoreDevice()
	f.board.PortUp()
	f.board.RestoreLink()
	f.board.DelayCompletions(soft.AllCompletions, 0)
	f.board.ReleaseCompletions()
}

// Limits describe a lesser device. Each zero field leaves what the soft device can do.
type Limits struct {
	// QueueDepth is the most requests in a send queue or a receive queue, 2 or more.
	QueueDepth int
	// CQEntries is the most entries in a completion queue, 4 or more.
	CQEntries int
	// SGEs is the most buffers in one request.
	SGEs int
	// MTU is the port's: 256, 512, 1024, 2048 or 4096.
	MTU int
	// Gbps is the speed that the port reports, by which connections choose and load their rails.
	Gbps float64
	// NoInline leaves out inline sends.
	NoInline bool
	// NoWindows leaves out memory windows, as some NICs do. On SHM and TCP, grants are then unsupported
	// and large messages are copied.
	NoWindows bool
	// NoAtomics leaves out atomic operations.
	NoAtomics bool
}

// PlayDevice gives the device these limits, and takes none back. Call it before opening endpoints.
func (f *Faults) PlayDevice(limits Limits) {
	f.board.Describe(func(model *soft.Model) {
		attr := &model.Attr
		lower(limits.QueueDepth, &attr.MaxQPDepth, &attr.MaxSRQDepth)
		lower(limits.CQEntries, &attr.MaxCQEntries)
		lower(limits.SGEs, &attr.MaxSGE, &attr.MaxSRQSGE)
		lower(limits.MTU, &model.MTU)
		model.Gbps = cmp.Or(limits.Gbps, model.Gbps)
		if limits.NoInline {
			model.MaxInline = 0
		}
		if limits.NoWindows {
			attr.Capabilities &^= driver.CapWindows | driver.CapWindowBounds
		}
		if limits.NoAtomics {
			attr.Capabilities &^= driver.CapAtomics
		}
	})
}

func lower(limit int, fields ...*int) {
	for _, field := range fields {
		if limit > 0 {
			*field = min(*field, limit)
		}
	}
}
