package soft

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Call is a kind of call into the device.
type Call uint8

// The kinds of call. Closing is not among them, and never fails by a fault.
const (
	// AnyCall stands for every kind but CallPoll, whose number depends on timing.
	AnyCall Call = iota
	CallOpen
	CallQuery // Port, GIDs and a queue pair's Query
	CallAllocPD
	CallRegister
	CallAllocWindow
	CallCreateChannel
	CallCreateCQ
	CallCreateSRQ
	CallCreateQP
	CallCreateAH
	CallModify // also an SRQ's SetLimit
	CallAttachMulticast
	CallStartStream
	CallPostSend
	CallPostRecv
	CallArm
	CallPoll
	callKinds
)

func (c Call) String() string {
	names := [callKinds]string{
		"any call", "open", "query", "allocate PD", "register", "allocate window", "create channel",
		"create CQ", "create SRQ", "create QP", "create AH", "modify", "attach multicast",
		"start stream", "post send", "post receive", "arm", "poll",
	}
	if c >= callKinds {
		return fmt.Sprintf("unknown (%d)", uint8(c))
	}
	return names[c]
}

func (c Call) covers(call Call) bool { return c == call || c == AnyCall && call != CallPoll }

// Phase tells a hook which side of a call it is on.
type Phase uint8

// The phases.
const (
	Before Phase = iota
	After
)

type failure struct {
	call  Call
	left  int
	err   error
	fired atomic.Bool
}

// FailNth makes the nth call of a kind from now, counting from 1, return an error that wraps err
// and do nothing else. Fired reports whether that has happened.
func (f *Faults) FailNth(call Call, n int, err error) (fired func() bool) {
	pending := &failure{call: call, left: n, err: err}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failures = append(f.failures, pending)
	return pending.fired.Load
}

// CancelFailures forgets the failures that have not fired.
func (f *Faults) CancelFailures() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failures = nil
}

// DelayCalls makes each call of a kind sleep before it starts. A delay of 0 ends it.
func (f *Faults) DelayCalls(call Call, delay time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for kind := range callKinds {
		if call.covers(kind) {
			f.delays[kind] = delay
		}
	}
}

// Hook runs hook before and after each call, on the caller's goroutine and with none of the
// device's locks held, so it may call the device. A call that FailNth fails has no After. Nil
// removes the hook.
func (f *Faults) Hook(hook func(Call, Phase)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hook = hook
}

// WatchPosts shows watch each SGE that is about to be posted, with OpRecv for a receive. It runs
// as a hook does. Nil removes it.
func (f *Faults) WatchPosts(watch func(driver.Op, driver.SGE)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.watch = watch
}

// enter starts a call. Unless it fails, exit must follow. Both accept a nil switchboard.
func (f *Faults) enter(call Call) error {
	if f == nil {
		return nil
	}
	return f.before(call)
}

func (f *Faults) exit(call Call) {
	if f != nil {
		f.after(call)
	}
}

func (f *Faults) before(call Call) (err error) {
	f.mu.Lock()
	hook, delay := f.hook, f.delays[call]
	f.failures = slices.DeleteFunc(f.failures, func(pending *failure) bool {
		if !pending.call.covers(call) {
			return false
		}
		if pending.left--; pending.left > 0 {
			return false
		}
		pending.fired.Store(true)
		err = fmt.Errorf("%v: injected fault: %w", call, pending.err)
		return true
	})
	f.mu.Unlock()
	time.Sleep(delay)
	if hook != nil {
		hook(call, Before)
	}
	return err
}

func (f *Faults) after(call Call) {
	f.mu.Lock()
	hook := f.hook
	f.mu.Unlock()
	if hook != nil {
		hook(call, After)
	}
}

func (f *Faults) showPost(op driver.Op, sges []driver.SGE) {
	f.mu.Lock()
	watch := f.watch
	f.mu.Unlock()
	if watch != nil {
		for _, sge := range sges {
			watch(op, sge)
		}
	}
}
