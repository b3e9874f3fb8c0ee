package soft

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Faults is a switchboard that makes contexts misbehave. Any number of them may share one, and a
// switch acts on them all, those opened later included. The zero value has every switch off. Its
// methods are safe from many goroutines, and from its own hooks.
type Faults struct {
	mu       sync.Mutex
	switches switches
	contexts map[faultTarget]struct{}
	describe []func(*Model)

	failures []*failure
	delays   [callKinds]time.Duration
	hook     func(Call, Phase)
	watch    func(driver.Op, driver.SGE)

	memlockLimited bool
	memlockLimit   uint64
	locked         uint64

	eventsFetched, eventsAcked, rnrRetries, postsRejected atomic.Int64
}

// switches are the lasting faults. Each context works from its own copy.
type switches struct {
	hold         Completions
	delayed      Completions
	delay        time.Duration
	holdIncoming bool
	stalled      bool
	cut          bool
	portDown     bool
	gidRemoved   bool
	gidIndex     int
	removed      bool
}

// A faultTarget is an open context. Its methods are called without the switchboard's lock.
type faultTarget interface {
	reloadSwitches()
	injectEvent(driver.Event)
	injectQPFailure(num uint32)
	injectOverrun()
}

// Completions selects completions by the queue that they come from.
type Completions uint8

// The selections.
const (
	SendCompletions Completions = 1 << iota
	RecvCompletions
	AllCompletions = SendCompletions | RecvCompletions
)

// HoldCompletions keeps new completions out of their CQs. The work itself is done, but a held send
// keeps its slot.
func (f *Faults) HoldCompletions(which Completions) { f.set(func(s *switches) { s.hold = which }) }

// ReleaseCompletions ends HoldCompletions and delivers what was held, in order.
func (f *Faults) ReleaseCompletions() { f.HoldCompletions(0) }

// DelayCompletions holds each new completion for a time. A delay of 0 ends it.
func (f *Faults) DelayCompletions(which Completions, delay time.Duration) {
	if delay <= 0 {
		which = 0
	}
	f.set(func(s *switches) { s.delayed, s.delay = which, delay })
}

// HoldIncoming leaves all that arrives, read responses included, unread in its link.
func (f *Faults) HoldIncoming() { f.set(func(s *switches) { s.holdIncoming = true }) }

// ReleaseIncoming ends HoldIncoming.
func (f *Faults) ReleaseIncoming() { f.set(func(s *switches) { s.holdIncoming = false }) }

// StallLink stops traffic in both directions. Nothing is lost and nothing times out.
func (f *Faults) StallLink() { f.set(func(s *switches) { s.stalled = true }) }

// CutLink silently drops all traffic in both directions. Reliable requests are sent again, and
// fail with StatusRetriesExceeded once their queue pair's timeout and retries are spent.
func (f *Faults) CutLink() { f.set(func(s *switches) { s.cut = true }) }

// RestoreLink ends StallLink and CutLink.
func (f *Faults) RestoreLink() { f.set(func(s *switches) { s.stalled, s.cut = false, false }) }

// PortDown takes the port down, which cuts its links, and raises EventPortError.
func (f *Faults) PortDown() { f.set(func(s *switches) { s.portDown = true }) }

// PortUp brings the port back and raises EventPortActive.
func (f *Faults) PortUp() { f.set(func(s *switches) { s.portDown = false }) }

// MoveGID puts the GID at an index of the table, also after RemoveGID, and raises EventGIDChange.
// An address that names another index is refused from then on.
func (f *Faults) MoveGID(index int) {
	f.set(func(s *switches) { s.gidRemoved, s.gidIndex = false, index })
}

// RemoveGID empties the GID table, which cuts the links, and raises EventGIDChange.
func (f *Faults) RemoveGID() { f.set(func(s *switches) { s.gidRemoved = true }) }

// RemoveDevice makes List empty and Open fail. Open contexts get EventDeviceFatal and flush their
// queue pairs. From then on they refuse with EIO all but polling, arming, moving to the error
// state and closing, even after RestoreDevice.
func (f *Faults) RemoveDevice() { f.set(func(s *switches) { s.removed = true }) }

// RestoreDevice lets the device be listed and opened again.
func (f *Faults) RestoreDevice() { f.set(func(s *switches) { s.removed = false }) }

// InjectEvent queues an async event on every open context, and changes nothing else.
func (f *Faults) InjectEvent(event driver.Event) {
	f.each(func(t faultTarget) { t.injectEvent(event) })
}

// FailQP moves the queue pairs with this number, or all of them if it is 0, to the error state
// with EventQPFatal.
func (f *Faults) FailQP(num uint32) { f.each(func(t faultTarget) { t.injectQPFailure(num) }) }

// OverrunCQs makes every CQ that exists overrun.
func (f *Faults) OverrunCQs() { f.each(faultTarget.injectOverrun) }

// Describe edits the model of the contexts opened from now on. Edits accumulate.
func (f *Faults) Describe(edit func(*Model)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.describe = append(f.describe, edit)
}

// LimitMemlock refuses with a *driver.MemlockError any region or queue that would take the locked
// memory of all the contexts beyond bytes. As on hardware, both are charged in whole pages. A
// negative value lifts the limit.
func (f *Faults) LimitMemlock(bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.memlockLimited, f.memlockLimit = bytes >= 0, uint64(bytes)
}

// Counts are totals over all the contexts of a switchboard.
type Counts struct {
	EventsFetched int64 // completion events
	EventsAcked   int64
	RNRRetries    int64 // requests sent again because the peer had no receive
	PostsRejected int64 // calls that the device itself refused, not those failed by FailNth
	LockedBytes   int64 // charged now
	Contexts      int   // open now
}

// Counts returns the totals so far.
func (f *Faults) Counts() Counts {
	f.mu.Lock()
	defer f.mu.Unlock()
	return Counts{
		EventsFetched: f.eventsFetched.Load(),
		EventsAcked:   f.eventsAcked.Load(),
		RNRRetries:    f.rnrRetries.Load(),
		PostsRejected: f.postsRejected.Load(),
		LockedBytes:   int64(f.locked),
		Contexts:      len(f.contexts),
	}
}

func (f *Faults) set(change func(*switches)) {
	f.mu.Lock()
	change(&f.switches)
	f.mu.Unlock()
	f.each(faultTarget.reloadSwitches)
}

func (f *Faults) each(act func(faultTarget)) {
	f.mu.Lock()
	targets := slices.Collect(maps.Keys(f.contexts))
	f.mu.Unlock()
	for _, target := range targets {
		act(target)
	}
}

func (f *Faults) current() switches {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.switches
}

func (f *Faults) join(target faultTarget) switches {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.contexts == nil {
		f.contexts = make(map[faultTarget]struct{})
	}
	f.contexts[target] = struct{}{}
	return f.switches
}

func (f *Faults) leave(target faultTarget) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.contexts, target)
}

// model, lock and unlock accept a nil switchboard.

func (f *Faults) model() Model {
	model := defaultModel()
	if f == nil {
		return model
	}
	f.mu.Lock()
	edits := f.describe
	f.mu.Unlock()
	for _, edit := range edits {
		edit(&model)
	}
	model.MTU = min(model.MTU, maxMTU)
	model.MaxMessage = min(model.MaxMessage, maxMessage)
	model.MaxInline = min(model.MaxInline, maxInline)
	model.Attr.MaxSGE = min(model.Attr.MaxSGE, maxSGE)
	model.Attr.MaxSRQSGE = min(model.Attr.MaxSRQSGE, maxSGE)
	return model
}

func (f *Faults) lock(bytes uint64) error {
	if f == nil {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.memlockLimited && f.locked+bytes > f.memlockLimit {
		return &driver.MemlockError{Limit: f.memlockLimit, Wanted: bytes}
	}
	f.locked += bytes
	return nil
}

func (f *Faults) unlock(bytes uint64) {
	if f == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.locked -= bytes
}
