package completion

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	// PollBatch is the most completions that a Sink is given at once.
	PollBatch = 32
	// AckBatch is how many events are acknowledged with one call.
	AckBatch = 64
	// turnPolls bounds one turn, so that a busy queue cannot starve the others.
	turnPolls = 16

	// DefaultSpin is how long a waiter polls before it parks, unless told otherwise.
	DefaultSpin = 50 * time.Microsecond
)

var lastTag atomic.Uint32

// A Sink consumes a queue's completions. Its methods run under the queue's lock, on the reactor
// or on a waiter, and must neither block nor call a method of the queue that polls.
type Sink interface {
	// Complete is called after every poll, also one that found nothing. If it reports more, another
	// poll follows without an event.
	Complete(completions []driver.WC) (more bool)
	// Fail is called once, if the queue can no longer be polled or armed.
	Fail(err error)
}

// Config describes a Queue.
type Config struct {
	Entries int
	Vector  int
	// Spin is how long a waiter polls before it parks; zero is never.
	Spin time.Duration
	// BusyPoll makes a waiter poll until it is done, or meets the relay.
	BusyPoll bool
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

// A Queue is a completion queue that somebody always attends to: at any time it is armed, or a
// waiter polls it, or it is leased to waiters that keep coming back, or it is left to waiters that
// are about to run, or it is owed a turn.
type Queue struct {
	channel     *Channel
	cq          driver.CQ
	tag         uint32
	sink        Sink
	backlog     func() int
	spin        time.Duration
	busyPoll    bool
	maxSpinners int32

	armed    atomic.Bool // written under mu
	ended    atomic.Bool // closed
	owed     atomic.Bool
	posted   atomic.Bool // since a spinner last looked
	crowded  atomic.Bool // by goroutines that never block
	spinners atomic.Int32
	sleepers atomic.Int32
	parks    atomic.Uint64
	lease    lease
	relay    relay

	dispatcher dispatcher

	mu         sync.Mutex // serialises polling, arming, acknowledging and closing
	wc         [PollBatch]driver.WC
	unacked    int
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
	q := &Queue{
		channel: ch, cq: cq, tag: tag, sink: sink, spin: config.Spin, busyPoll: config.BusyPoll,
		maxSpinners: int32(min(2, runtime.GOMAXPROCS(0))),
	}
	if q.backlog = config.Backlog; q.backlog == nil {
		q.backlog = cq.Entries
	}
	q.relay.enough = int32(max(2, runtime.GOMAXPROCS(0)))
	q.armed.Store(true)
	q.lease.init(q)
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
	q.spinners.Add(1)
	if q.mu.TryLock() {
		q.poll()
		q.mu.Unlock()
	}
	q.leave(q.spin > 0 || q.busyPoll)
}

// Drain delivers every completion that was in the queue when it was called, and what a soft
// device had received by then.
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
	if q.relay.pass() {
		q.Drain()
	}
}

func (q *Queue) poll() (n int, busy bool) {
	if q.stopped {
		return 0, false
	}
	n, busy, err := q.cq.Poll(q.wc[:])
	if n > 0 {
		q.stats.Polls++
		q.stats.Completions += uint64(n)
	}
	busy = q.sink.Complete(q.wc[:n]) || busy
	q.unfinished = busy || n == PollBatch
	if err != nil {
		q.fail(fmt.Errorf("poll completion queue: %w", err))
	}
	return n, busy
}

func (q *Queue) fail(err error) {
	if !q.stopped {
		q.stopped = true
		q.sink.Fail(err)
	}
}

// settle arms the queue if asked, and then drains it: a completion that landed before the arming
// raises no event. It reports whether the turn ended with work left.
func (q *Queue) settle(arm bool) (more bool) {
	if q.relay.pass() { // others were woken while the caller waited for the lock
		return false
	}
	if arm && !q.armed.Load() && !q.stopped {
		q.stats.Arms++
		if err := q.cq.Arm(false); err != nil {
			q.fail(fmt.Errorf("arm completion queue: %w", err))
		}
		q.armed.Store(true)
	}
	for range turnPolls {
		if n, busy := q.poll(); n < PollBatch && !busy || q.relay.pass() {
			return false
		}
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
	if q.spinners.Load() > 0 || q.relay.pass() {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	before := q.stats.Completions
	more = q.settle(!q.lease.held.Load())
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
	q.lease.revoke()
	if q.spinners.Load() == 0 {
		q.handBack()
	}
}

// handBack leaves the queue to the relay, or else to the reactor.
func (q *Queue) handBack() {
	if q.relay.pass() {
		return
	}
	q.mu.Lock()
	more := (q.unfinished || !q.armed.Load()) && q.settle(true)
	q.mu.Unlock()
	if more {
		q.markOwed()
		q.channel.source.Schedule()
	}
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
	q.lease.timer.Stop()
	delete(q.channel.queues, q.tag)
	return nil
}
