package completion

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var lastTag atomic.Uint32

// A Sink consumes a queue's completions. Its methods run under the queue's lock, on the reactor
// or on a waiter, and must neither block nor call a method of the queue that polls.
type Sink interface {
	// Complete is called after every poll, also one that found nothing.
	Complete(completions []driver.WC)
	// Fail is called once, if the queue can no longer be polled or armed.
	Fail(err error)
}

// Config describes a Queue.
type Config struct {
	Entries int
	Vector  int
	Waiting Waiting
	// Backlog, if set, bounds the completions that the queue holds at the moment, for Drain.
	Backlog func() int
}

// Stats counts the work of a Queue.
type Stats struct {
	Polls       uint64 // that found completions
	Completions uint64
	Events      uint64
	EmptyEvents uint64 // turns that found no completion
	AckCalls    uint64
	Arms        uint64
	Parks       uint64
}

// A Queue is a completion queue that somebody always attends to. At any time one of these holds:
//
//   - it is armed, so that the reactor or the fdWaiter will be woken;
//   - a goroutine is polling it (spinners);
//   - its pollers keep coming back, and the watchdog stands behind them (deferredArm);
//   - it is left to goroutines that have been woken and are about to run (handoff);
//   - the reactor owes it a turn.
type Queue struct {
	channel *Channel
	cq      driver.CQ
	spinner driver.Spinner // cq, if it can poll many times in one call
	tag     uint32
	sink    Sink
	backlog func() int
	waiting Waiting

	armed       atomic.Bool // written under mu
	ended       atomic.Bool // closed
	owed        atomic.Bool
	sleepers    atomic.Int32
	parks       atomic.Uint64
	spinners    spinners
	deferredArm deferredArm
	handoff     handoff

	dispatcher dispatcher

	mu         sync.Mutex // serialises polling, arming, acknowledging and closing
	wc         [PollBatch]driver.WC
	unacked    int
	bulk       bool // see SliceMoved
	unfinished bool // the last poll left work, which arming does not announce
	stats      Stats
	stopped    bool // failed or closed
	closed     bool
}

// NewQueue creates an armed completion queue whose completions go to sink.
func (ch *Channel) NewQueue(config Config, sink Sink) (*Queue, error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.closed {
		return nil, errChannelClosed
	}
	tag := lastTag.Add(1)
	cq, err := ch.device.CreateCQ(driver.CQConfig{
		Entries: config.Entries, Channel: ch.events, Vector: config.Vector, Tag: tag,
	})
	if err != nil {
		return nil, fmt.Errorf("create completion queue of %d entries: %w", config.Entries, err)
	}
	if err := cq.Arm(false); err != nil {
		return nil, errors.Join(fmt.Errorf("arm completion queue: %w", err), cq.Close())
	}
	q := &Queue{channel: ch, cq: cq, tag: tag, sink: sink, waiting: config.Waiting, backlog: config.Backlog}
	q.spinner, _ = cq.(driver.Spinner)
	q.spinners.most = int32(min(maxSpinners, runtime.GOMAXPROCS(0)))
	if q.backlog == nil {
		q.backlog = cq.Entries
	}
	q.handoff.enough = int32(max(2, runtime.GOMAXPROCS(0)))
	q.armed.Store(true)
	q.deferredArm.queue = q
	ch.queues[tag] = q
	return q, nil
}

// CQ is the device's queue, for creating queue pairs on it.
func (q *Queue) CQ() driver.CQ { return q.cq }

// Tag names the queue in async events.
func (q *Queue) Tag() uint32 { return q.tag }

// Stats takes a snapshot of the counters.
func (q *Queue) Stats() Stats {
	q.mu.Lock()
	defer q.mu.Unlock()
	stats := q.stats
	stats.Parks = q.parks.Load()
	return stats
}

// Lock keeps the Sink from being called until Unlock.
func (q *Queue) Lock() { q.mu.Lock() }

// Unlock undoes Lock.
func (q *Queue) Unlock() { q.mu.Unlock() }

// Poll polls once, unless another goroutine is doing so, as a waiter would that then leaves.
func (q *Queue) Poll() {
	q.spinners.count.Add(1)
	q.visit()
	if q.mu.TryLock() {
		q.poll()
		q.mu.Unlock()
	}
	q.leave(q.waiting.Spins())
}

// Drain delivers every completion that was in the queue when it was called, and what a medium
// without a NIC had received by then.
func (q *Queue) Drain() {
	// More than the queue holds is other traffic, which might never pause.
	for range q.backlog()/PollBatch + turnPolls {
		q.mu.Lock()
		n, busy := q.poll()
		q.mu.Unlock()
		if n < PollBatch && !busy {
			return
		}
	}
	q.Attend()
}

// CatchUp drains the queue if it is waiting for woken goroutines to run. Those may be slow, and
// what a timer is about to judge missing may be behind them.
func (q *Queue) CatchUp() {
	if q.handoff.pass() {
		q.Drain()
	}
}

func (q *Queue) poll() (n int, busy bool) {
	if q.stopped {
		return 0, false
	}
	n, busy, err := q.cq.Poll(q.wc[:])
	q.deliver(n, busy, err)
	return n, busy
}

// deliver takes the outcome of a poll to the sink.
func (q *Queue) deliver(n int, busy bool, err error) {
	if n > 0 {
		q.stats.Polls++
		q.stats.Completions += uint64(n)
	}
	q.sink.Complete(q.wc[:n])
	q.unfinished = busy || n == PollBatch
	if err != nil {
		q.fail(fmt.Errorf("poll completion queue: %w", err))
	}
}

func (q *Queue) fail(err error) {
	if !q.stopped {
		q.stopped = true
		q.sink.Fail(err)
	}
}

// drainAndArm drains the queue and, if asked, arms it and drains it again. A completion that lands between
// the last poll and the arming may raise no event, and some NICs raise one at once for each that is
// unread at the arming. It reports whether the turn ended with work left.
func (q *Queue) drainAndArm(arm bool) (more bool) {
	for range turnPolls {
		if q.handoff.pass() {
			return false
		}
		if n, busy := q.poll(); n == PollBatch || busy {
			continue
		}
		if !arm || q.armed.Load() || q.stopped || q.handoff.pass() {
			return false
		}
		q.stats.Arms++
		if err := q.cq.Arm(false); err != nil {
			q.fail(fmt.Errorf("arm completion queue: %w", err))
		}
		q.armed.Store(true)
	}
	return true
}

func (q *Queue) countEvent() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.armed.Store(false)
	q.stats.Events++
	if q.unacked++; q.unacked >= AckBatch {
		q.acknowledge()
	}
}

func (q *Queue) acknowledge() {
	if q.unacked > 0 {
		q.cq.Ack(q.unacked)
		q.unacked = 0
		q.stats.AckCalls++
	}
}

// turn is the channel's visit, after an event or because the queue was owed one.
func (q *Queue) turn() (more bool) {
	// The event cleared armed before this load, and a spinner leaves before it loads armed, so
	// at least one of the two sees that the queue needs attention.
	if q.spinners.count.Load() > 0 || q.handoff.pass() {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	before := q.stats.Completions
	more = q.drainAndArm(!q.deferredArm.active.Load())
	if q.stats.Completions == before {
		q.stats.EmptyEvents++
	}
	return more
}

func (q *Queue) markOwed() {
	q.owed.Store(true)
	q.channel.backlog.Store(true)
}

// AddSleepers counts those who depend on completions without waiting on a Cond: a callback, a
// select, a message held back. It never blocks. Call Attend after adding one.
func (q *Queue) AddSleepers(delta int32) { q.sleepers.Add(delta) }

// Attend makes sure that the next completion is handled as soon as a processor is free, though the
// caller will not poll. It may poll, so the caller holds no lock that the Sink takes.
func (q *Queue) Attend() {
	q.deferredArm.revoke()
	if q.spinners.count.Load() == 0 {
		q.handBack()
	}
}

// handBack leaves the queue to the handoff, or else to the reactor.
func (q *Queue) handBack() {
	if q.handoff.pass() {
		return
	}
	q.mu.Lock()
	more := (q.unfinished || !q.armed.Load()) && q.drainAndArm(true)
	q.mu.Unlock()
	if more {
		q.schedule()
	}
}

// schedule has the reactor give the queue a turn.
func (q *Queue) schedule() {
	q.markOwed()
	q.channel.source.Schedule()
}

// Close acknowledges the last events and destroys the queue. If that fails, as it does while a
// queue pair uses it, the queue stays usable. It is safe to call twice.
func (q *Queue) Close() error {
	q.channel.mu.Lock()
	defer q.channel.mu.Unlock()
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil
	}
	q.acknowledge()
	if err := q.cq.Close(); err != nil {
		return fmt.Errorf("destroy completion queue: %w", err)
	}
	q.closed, q.stopped = true, true
	q.ended.Store(true)
	delete(q.channel.queues, q.tag)
	return nil
}
