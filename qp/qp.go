package qp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// ErrFull is the error of a post to a queue that has no room. Nothing was posted: wait for an
// earlier future or call [QP.WaitRoom], and post again.
var ErrFull = verbs.ErrFull

var errClosed = fmt.Errorf("queue pair: %w", net.ErrClosed)

// A QP is a queue pair. Its methods are safe from many goroutines, and after Close they fail with
// an error that matches net.ErrClosed.
type QP struct{ *pair }

// A pair is what a QP is a handle to. A Pool gives it a new handle for each user.
type pair struct {
	device   *verbs.Device
	config   Config
	limits   Limits
	local    fabric.Candidate // only Port and MTU are set if the queue pair is manual
	ifIndex  int              // of Config.GID, since VLANs can share a GID; 0 for any
	raw      driver.QP
	number   uint32
	extended bool
	ownCQ    *cq.Queue // if it was given none
	pool     *Pool
	child    *verbs.Child

	stagesInline bool // inline bytes are copied to registered memory, since the device cannot take them

	// The locks are taken in this order. Control is held round every change, which may block.
	control sync.Mutex
	recv    workQueue // has no slots if there is an SRQ
	send    workQueue

	// Written under all three locks.
	owner   *QP // nil once closed
	state   State
	monitor *verbs.Monitor // a new one after each reset

	// Guarded by control.
	psn     uint32
	windows map[*Window]struct{}
	groups  map[group]struct{}

	flushEmulated atomic.Bool // a native atomic write needs a fence to stay behind such a flush
}

// A workQueue is one direction of a queue pair, or a shared receive queue.
type workQueue struct {
	mu    sync.Mutex // held round a post, so that nothing is destroyed under it
	slots *verbs.WorkQueue
}

// New creates a queue pair. Unless it is manual, one of type RC or UC can post receives at once
// and the rest after Connect, and one of type UD is ready.
func New(dev *device.Device, config *Config) (*QP, error) { return newQP(dev, config, nil) }

func newQP(dev *device.Device, config *Config, pool *Pool) (*QP, error) {
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	p := &pair{device: d, pool: pool}
	if config != nil {
		p.config = *config
	}
	p.config.Type = cmp.Or(p.config.Type, RC)
	q := &QP{p}
	p.owner = q
	p.control.Lock()
	defer p.control.Unlock()
	if err := p.build(); err != nil {
		return nil, errors.Join(fmt.Errorf("create queue pair: %w", err), p.destroy())
	}
	p.child = d.Adopt(verbs.StagePair, "queue pair", func() error {
		p.control.Lock()
		defer p.control.Unlock()
		return p.destroy()
	})
	return q, nil
}

func (p *pair) build() (err error) {
	if err := p.config.check(p.device); err != nil {
		return err
	}
	if p.limits, err = p.config.sizes(p.device); err != nil {
		return err
	}
	if err := p.chooseAddress(); err != nil {
		return err
	}
	if err := p.reserve(); err != nil {
		return err
	}
	config := driver.QPConfig{
		Type: p.config.Type, SendCQ: p.send.slots.CQ.Queue().CQ(),
		Extended: p.device.Has(driver.CapExtendedQP) && !p.config.Classic,
		Caps: driver.QPCaps{
			SendDepth: p.limits.SendDepth, RecvDepth: p.limits.RecvDepth,
			SendSGE: p.limits.SendSGE, RecvSGE: p.limits.RecvSGE,
		},
	}
	config.RecvCQ = p.recvCQ().Queue().CQ()
	if srq := p.config.SRQ; srq != nil {
		if err := srq.attach(p); err != nil {
			return err
		}
		config.SRQ = srq.raw
	}
	p.stagesInline = p.device.Attr().Quirks.Has(driver.QuirkNoInline)
	if p.raw, p.limits.Inline, err = p.create(config); err != nil {
		return err
	}
	p.number, p.extended = p.raw.Num(), p.raw.Extended()
	p.watch()
	return p.prepare()
}

// reserve claims the completion queue entries of both directions.
func (p *pair) reserve() (err error) {
	sendCQ := cmp.Or(p.config.SendCQ, p.config.RecvCQ)
	if sendCQ == nil {
		if p.ownCQ, err = newOwnCQ(p.device, p.limits.SendDepth+p.limits.RecvDepth); err != nil {
			return err
		}
		sendCQ = p.ownCQ
	}
	p.send.slots, err = (*verbs.CQ)(sendCQ).NewWorkQueue(p.limits.SendDepth)
	if err == nil && p.config.SRQ == nil {
		p.recv.slots, err = (*verbs.CQ)(cmp.Or(p.config.RecvCQ, sendCQ)).NewWorkQueue(p.limits.RecvDepth)
	}
	return err
}

// newOwnCQ creates the completion queue of a queue pair or shared receive queue that was given none.
func newOwnCQ(d *verbs.Device, entries int) (*cq.Queue, error) {
	return cq.New((*device.Device)(d), &cq.Config{Entries: entries, Vector: d.AnyVector()})
}

func (p *pair) recvCQ() *verbs.CQ {
	if p.config.SRQ != nil {
		return p.config.SRQ.recv.slots.CQ
	}
	return p.recv.slots.CQ
}

func (p *pair) workQueues(yield func(*verbs.WorkQueue) bool) {
	for _, work := range []*verbs.WorkQueue{p.send.slots, p.recv.slots} {
		if work != nil && !yield(work) {
			return
		}
	}
}

// change runs edit while nothing else is being posted.
func (p *pair) change(edit func()) {
	p.recv.mu.Lock()
	defer p.recv.mu.Unlock()
	p.send.mu.Lock()
	defer p.send.mu.Unlock()
	edit()
}

// lock takes control, unless the handle is closed.
func (q *QP) lock() error {
	q.control.Lock()
	if q.owner != q {
		q.control.Unlock()
		return errClosed
	}
	return nil
}

// Num is the queue pair's number.
func (q *QP) Num() uint32 { return q.number }

// Type is the queue pair's type.
func (q *QP) Type() Type { return q.config.Type }

// Limits are the queue pair's sizes.
func (q *QP) Limits() Limits { return q.limits }

// Extended reports whether sends are posted through the ibv_wr_* interface.
func (q *QP) Extended() bool { return q.extended }

// Err says why the queue pair has stopped, or is nil. It is the first failure, and not one of the
// flushes that followed.
func (q *QP) Err() error {
	monitor, err := q.currentMonitor()
	if err != nil {
		return err
	}
	return monitor.Err()
}

func (q *QP) currentMonitor() (*verbs.Monitor, error) {
	q.send.mu.Lock()
	defer q.send.mu.Unlock()
	if q.owner != q {
		return nil, errClosed
	}
	return q.monitor, nil
}

// WaitRoom waits until the send queue has room for n requests, or the queue pair stops. With n at
// the queue's depth, it waits for every request, also the unsignalled ones. Another goroutine may
// take the room first.
func (q *QP) WaitRoom(ctx context.Context, n int) error {
	if n < 0 || n > q.limits.SendDepth {
		return fmt.Errorf("cannot wait for room for %d requests: SendDepth is %d", n, q.limits.SendDepth)
	}
	monitor, err := q.currentMonitor()
	if err != nil {
		return err
	}
	return q.send.slots.WaitRoom(ctx, n, monitor)
}
