package qp

import (
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

var errPoolClosed = fmt.Errorf("queue pair pool: %w", net.ErrClosed)

// A Pool keeps queue pairs ready, so that making a connection does not wait for their creation.
// Its methods are safe from many goroutines.
type Pool struct {
	device *device.Device
	config Config
	size   int
	child  *verbs.Child

	mu     sync.Mutex
	idle   []*QP
	closed bool
}

// NewPool creates size queue pairs, and keeps up to that many. Config is as for [New].
func NewPool(dev *device.Device, size int, config *Config) (*Pool, error) {
	if size < 1 {
		return nil, fmt.Errorf("create queue pair pool: the size is %d, and must be at least 1", size)
	}
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	p := &Pool{device: dev, size: size}
	if config != nil {
		p.config = *config
	}
	p.child = d.Adopt(verbs.StagePairPool, "queue pair pool", p.Close)
	for range size {
		q, err := newQP(dev, &p.config, p)
		if err != nil {
			return nil, errors.Join(err, p.Close())
		}
		p.idle = append(p.idle, q)
	}
	return p, nil
}

// Get returns a queue pair as New would, and creates it if the pool is empty. Put it back or close
// it.
func (p *Pool) Get() (*QP, error) {
	for {
		q, err := p.take()
		switch {
		case err != nil:
			return nil, err
		case q == nil:
			return newQP(p.device, &p.config, p)
		case q.Err() == nil:
			return q, nil
		}
		if err := q.Close(); err != nil { // it failed while it was idle
			return nil, err
		}
	}
}

func (p *Pool) take() (*QP, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errPoolClosed
	}
	if len(p.idle) == 0 {
		return nil, nil
	}
	// The one that has been idle longest: by then its last peer has stopped sending.
	q := p.idle[0]
	p.idle[0], p.idle = nil, p.idle[1:]
	return q, nil
}

// Put takes back a queue pair from Get, in any state. To its caller it is Close: q fails from then
// on, and cannot reach the next user's connection.
//
// The queue pair is reset as by [QP.Reset], and destroyed if that fails or the pool is full or
// closed. On a device that cannot reset one, a new queue pair takes its place.
func (p *Pool) Put(q *QP) error {
	if q == nil || q.pool != p {
		return errors.New("the queue pair is not from this pool")
	}
	if q.device.Attr().Quirks.Has(driver.QuirkNoReset) {
		return p.replace(q)
	}
	if err := q.lock(); err != nil {
		return err
	}
	defer q.control.Unlock()
	next := &QP{q.pair}
	q.monitor.Blame(errClosed)
	q.change(func() { q.owner = next })
	if err := q.renew(errClosed); err != nil {
		return err
	}
	if !p.keep(next) {
		return q.destroy()
	}
	return nil
}

func (p *Pool) replace(q *QP) error {
	if err := q.lock(); err != nil {
		return err
	}
	err := q.destroy()
	q.control.Unlock()
	if err != nil || p.Idle() == p.size {
		return err
	}
	// If none can be created, Get tries again and says why.
	if next, _ := newQP(p.device, &p.config, p); next != nil && !p.keep(next) {
		return next.Close()
	}
	return nil
}

func (p *Pool) keep(q *QP) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(p.idle) == p.size {
		return false
	}
	p.idle = append(p.idle, q)
	return true
}

// Idle is the number of queue pairs that are ready.
func (p *Pool) Idle() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.idle)
}

// Close destroys the idle queue pairs, and leaves alone those in use. It is safe to call twice.
func (p *Pool) Close() (err error) {
	p.mu.Lock()
	idle := p.idle
	p.idle, p.closed = nil, true
	p.mu.Unlock()
	for _, q := range idle {
		err = errors.Join(err, q.Close())
	}
	p.child.Forget()
	return err
}
