package packet

import (
	"errors"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

// holdTime is the longest that a message waits for others, besides the reactor's waking.
const holdTime = 100 * time.Microsecond

// Coalescing says when a link's messages wait for each other, to share one write to the medium. They do so
// only in a burst, while their sender does nothing but send. So a lone message leaves at once, and so do
// requests and replies that take turns. The zero value holds nothing back.
type Coalescing struct {
	// A burst is so many Writes Within a time, with no message received meanwhile.
	Writes int
	Within time.Duration
	// Messages wait until they have so many Bytes.
	Bytes int
	// DataFrames says that messages too long for a pack wait too.
	DataFrames bool
}

// Unless returns the zero value for a stream, whose writes never wait for later ones.
func (c Coalescing) Unless(stream bool) Coalescing {
	if stream {
		return Coalescing{}
	}
	return c
}

// A coalescer applies Coalescing to one outbox. The send lock guards it.
type coalescer struct {
	Coalescing
	writes   int
	began    time.Duration // of the second write, so that taking turns needs no clock
	bursting bool
	holding  bool
	listed   bool // with the flusher
	bytes    int  // of the data frames that are queued
}

var epoch = time.Now()

func (c *coalescer) endBurst() { c.writes, c.bursting = 0, false }

// countWrite reports whether a write of messages is part of a burst.
func (c *coalescer) countWrite() bool {
	switch c.writes++; {
	case c.writes == 2:
		c.began = time.Since(epoch)
	case c.writes > c.Writes:
		c.writes, c.bursting = 0, time.Since(epoch)-c.began < c.Within
	}
	return c.bursting
}

// StillHolds is the short path of Hold, for a message that has joined the pack which is being held.
func (o *Outbox) StillHolds(urgency transport.Urgency) bool {
	c, last := &o.coalescer, o.waiting.last
	return c.holding && urgency == transport.Soon && o.waiting.len == 1 && len(last.Body) < c.Bytes && last.Kind == wire.KindPack
}

// Hold is for a medium's Push, once Pending has said that packets wait. It reports whether they should wait
// on, and if so whether they have only just begun to. Otherwise the medium writes them.
func (o *Outbox) Hold(urgency transport.Urgency) (held, began bool) {
	c, last := &o.coalescer, o.waiting.last
	isMessage := last.Kind == wire.KindPack || last.Kind == wire.KindData && c.DataFrames
	if urgency == transport.Now || !isMessage || c.Writes == 0 || !c.bursting && !c.countWrite() ||
		c.bytes+len(last.Body) >= c.Bytes || o.waiting.len >= depth/2 {
		c.holding, c.bytes = false, 0
		return false, false
	}
	if began = !c.holding; began {
		c.holding = true
		o.link.shard.flusher.add(o)
	}
	return true, began
}

// A flusher sends the messages that wait for a sender who has stopped. The reactor watches its timer.
type flusher struct {
	timer  epoll.Timer
	source *reactor.Source
	spare  []*Outbox // the reactor's

	mu       sync.Mutex // taken after a send lock
	outboxes []*Outbox
	setAt    time.Duration
}

func (f *flusher) open(r *reactor.Reactor) (err error) {
	if f.timer, err = epoll.NewTimer(); err != nil {
		return err
	}
	if f.source, err = r.Watch(int(f.timer), f.flush); err != nil {
		return errors.Join(err, f.timer.Close())
	}
	return nil
}

// add is called under the send lock when an outbox begins to hold messages. One that is alone in that puts
// the timer off, since it has just written all that it held. So it wakes no thread while it goes on sending.
func (f *flusher) add(o *Outbox) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now, unset := time.Since(epoch), len(f.outboxes) == 0
	if !o.coalescer.listed {
		o.coalescer.listed, f.outboxes = true, append(f.outboxes, o)
	}
	if unset || len(f.outboxes) == 1 && f.outboxes[0] == o && now-f.setAt > holdTime/2 {
		f.setAt = now
		f.timer.Set(holdTime)
	}
}

func (f *flusher) flush() (more bool) {
	f.mu.Lock()
	f.timer.Expired()
	due := f.outboxes
	f.outboxes = f.spare
	f.mu.Unlock()
	for _, o := range due {
		o.link.flush()
	}
	clear(due)
	f.spare = due[:0]
	return false
}

func (f *flusher) close() error { return errors.Join(f.source.Close(), f.timer.Close()) }
