package cq

import (
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/verbs"
	"github.com/verbena-rdma/verbena/reactor"
)

const defaultEntries = 4096

// A Queue is a completion queue. A queue pair makes its own unless it is given one, so create one
// to share it or to tune its waiting. Its methods are safe from many goroutines.
//
// It cannot overrun: each send or receive queue reserves an entry for every request that it can
// hold, and creating one fails if too few are left.
type Queue verbs.CQ

// Config describes a Queue. The nil and the zero Config work.
type Config struct {
	// Entries bounds the summed depths of the send and receive queues that use the queue. The
	// default is 4096, or the device's limit if that is lower.
	Entries int
	// Channel delivers the queue's events. By default a device's queues share one.
	Channel *Channel
	// Vector is the completion vector, below the device's CompVectors.
	Vector int
	// Spin is how long Wait polls before it sleeps. A negative value means never. By default it
	// polls for about as long as sleeping and waking has been measured to cost, from 10 µs to 1 ms,
	// and hardly at all while that does not pay.
	Spin time.Duration
	// BusyPoll makes Wait poll until it has its result, which takes a whole core. It sleeps all
	// the same while enough other waiters have been woken to occupy every processor.
	BusyPoll bool
}

// New creates a completion queue.
func New(dev *device.Device, config *Config) (*Queue, error) {
	if config == nil {
		config = new(Config)
	}
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	entries, err := d.Limit("Entries", config.Entries, defaultEntries, min(dev.Info().MaxCQEntries, verbs.MaxEntries))
	if err == nil {
		_, err = d.Limit("Vector", config.Vector, 0, dev.Info().CompVectors-1)
	}
	if err != nil {
		return nil, fmt.Errorf("create completion queue: %w", err)
	}
	q, err := verbs.NewCQ(d, (*verbs.Channel)(config.Channel), completion.Config{
		Entries: entries, Vector: config.Vector, Waiting: completion.Waiting{Spin: config.Spin, BusyPoll: config.BusyPoll},
	})
	return (*Queue)(q), err
}

// Tag names the queue in a [device.Event].
func (q *Queue) Tag() uint32 { return (*verbs.CQ)(q).Queue().Tag() }

// Err says why the queue is unusable: it was closed, or the device failed it. It is otherwise nil.
func (q *Queue) Err() error { return (*verbs.CQ)(q).Err() }

// Stats is a snapshot of a Queue.
type Stats struct {
	Entries  int // its size
	Reserved int // entries that send and receive queues have reserved

	Completions uint64
	Polls       uint64 // that found completions
	Events      uint64 // fetched from the completion channel
	EmptyEvents uint64 // visits of the reactor that found no completion
	AckCalls    uint64 // calls that acknowledged events
	Arms        uint64
	Parks       uint64 // waits that polling did not end
}

// Stats takes a snapshot.
func (q *Queue) Stats() Stats {
	c := (*verbs.CQ)(q)
	s := c.Queue().Stats()
	return Stats{c.Entries(), c.Reserved(), s.Completions, s.Polls, s.Events, s.EmptyEvents, s.AckCalls, s.Arms, s.Parks}
}

// Close destroys the queue. While a queue pair or a shared receive queue uses it, Close fails with
// an error that matches syscall.EBUSY. It is safe to call twice.
func (q *Queue) Close() error { return (*verbs.CQ)(q).Close() }

// A Channel is a completion channel: one descriptor that wakes sleepers for any number of queues.
// Every device has one. Create more to spread queues over reactors.
type Channel verbs.Channel

// NewChannel creates a completion channel that r watches, or the device's reactor if r is nil. The
// reactor must stay open as long as the channel.
func NewChannel(dev *device.Device, r *reactor.Reactor) (*Channel, error) {
	ch, err := verbs.NewChannel((*verbs.Device)(dev), r)
	return (*Channel)(ch), err
}

// Close destroys the channel. While it has queues, Close fails with an error that matches
// syscall.EBUSY. It is safe to call twice.
func (ch *Channel) Close() error { return (*verbs.Channel)(ch).Close() }
