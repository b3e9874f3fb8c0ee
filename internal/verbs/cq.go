package verbs

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/reactor"
)

// A Channel is a completion channel of a Device.
type Channel struct {
	device *Device
	events *completion.Channel
	child  *Child
	mu     sync.Mutex // makes a second Close wait for the first
}

// NewChannel creates a channel that r watches or, if r is nil, the device's reactor.
func NewChannel(d *Device, r *reactor.Reactor) (*Channel, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	if r == nil {
		r = d.reactor
	}
	events, err := completion.NewChannel(d.context, r)
	if err != nil {
		return nil, err
	}
	ch := &Channel{device: d, events: events}
	ch.child = d.Adopt(stageChannel, "completion channel", ch.Close)
	return ch, nil
}

// Close fails with EBUSY while the channel has queues.
func (ch *Channel) Close() error {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	err := ch.events.Close()
	if !errors.Is(err, syscall.EBUSY) {
		ch.child.Forget()
	}
	return err
}

// A CQ is a completion queue with the table of the requests that will complete on it. It cannot
// overrun, since each work queue reserves an entry for every request that it can hold: a flush
// reports them all, signalled or not.
type CQ struct {
	device  *Device
	queue   *completion.Queue
	entries int
	monitor *Monitor
	child   *Child
	closing sync.Mutex

	mu       sync.Mutex
	slots    []*slot
	free     *slot
	queues   map[*WorkQueue]struct{}
	reserved int
	closed   bool
	failure  error
}

// NewCQ creates a completion queue on ch or, if ch is nil, on the device's own channel.
func NewCQ(d *Device, ch *Channel, config completion.Config) (*CQ, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	if ch == nil {
		ch = d.channel
	}
	if ch.device != d {
		return nil, errors.New("the completion channel belongs to another device")
	}
	c := &CQ{device: d, entries: config.Entries, queues: map[*WorkQueue]struct{}{}}
	queue, err := ch.events.NewQueue(config, (*sink)(c))
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	c.queue, c.monitor = queue, d.watch(&Monitor{subject: subject{kindCQ, queue.Tag()}, stop: c.stop, cq: c})
	c.mu.Unlock()
	c.child = d.Adopt(stageCQ, "completion queue", c.Close)
	return c, nil
}

// Device is the device that the queue is on.
func (c *CQ) Device() *Device { return c.device }

// Queue is what polls the queue and waits on it.
func (c *CQ) Queue() *completion.Queue { return c.queue }

// Entries is the size that was asked for.
func (c *CQ) Entries() int { return c.entries }

// Err says why the queue is unusable, or is nil.
func (c *CQ) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.errLocked()
}

func (c *CQ) unusable() bool { return c.closed || c.failure != nil || c.monitor.Err() != nil }

func (c *CQ) errLocked() error {
	switch {
	case c.closed:
		return fmt.Errorf("completion queue: %w", net.ErrClosed)
	case c.failure != nil:
		return c.failure
	}
	return c.monitor.Err()
}

// Reserved is the number of entries that work queues have reserved.
func (c *CQ) Reserved() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.reserved
}

// pairs gives the monitors of the queue pairs that use c.
func (c *CQ) pairs() (monitors []*Monitor) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for w := range c.queues {
		if w.monitor != nil && w.monitor.subject.kind == KindPair {
			monitors = append(monitors, w.monitor)
		}
	}
	return monitors
}

// stop ends what depends on a queue that will report nothing more.
func (c *CQ) stop() {
	c.mu.Lock()
	cause, queues := c.errLocked(), slices.Collect(maps.Keys(c.queues))
	c.mu.Unlock()
	// The queue pairs stop first, or a user might reuse a buffer that the device still writes to.
	for _, pair := range c.pairs() {
		pair.Blame(cause)
		pair.stop()
	}
	for _, w := range queues {
		w.FailFutures(cause)
	}
}

// Close fails with EBUSY while a queue pair or a shared receive queue uses c.
func (c *CQ) Close() error {
	c.closing.Lock()
	defer c.closing.Unlock()
	c.mu.Lock()
	users := len(c.queues)
	c.closed = users == 0
	c.mu.Unlock()
	if users > 0 {
		return fmt.Errorf("close completion queue: %d send or receive queues still use it: %w", users, syscall.EBUSY)
	}
	if err := c.queue.Close(); err != nil {
		return err
	}
	c.monitor.Close()
	c.child.Forget()
	return nil
}

// sink keeps the methods of completion.Sink apart from those of a CQ.
type sink CQ

func (s *sink) Fail(err error) {
	s.mu.Lock()
	s.failure = err
	monitor := s.monitor // nil if NewCQ has yet to return
	s.mu.Unlock()
	monitor.Fail(err)
}

func (s *sink) Complete(completions []driver.WC) {
	if len(completions) == 0 {
		return
	}
	c := (*CQ)(s)
	for i := range completions {
		if completions[i].Status == driver.StatusFlushed {
			c.device.ReadEvents() // one of them may be the cause
			break
		}
	}
	c.mu.Lock()
	for i := range completions {
		if slot := c.lookup(completions[i].ID); slot != nil {
			slot.queue.complete(slot, &completions[i])
		}
	}
	c.mu.Unlock()
}
