package qp

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

const defaultSRQDepth = 512

var (
	errSRQClosed = fmt.Errorf("shared receive queue: %w", net.ErrClosed)
	lastSRQTag   atomic.Uint32
)

// An SRQ is a shared receive queue: one set of receives for the messages of many queue pairs. Its
// methods are safe from many goroutines.
//
// A completion's QP says which queue pair the message came by. A queue pair that fails takes at
// most the receive that it was filling with it. Devices use receives in any order, so wait for
// them with a [cq.Set].
type SRQ struct {
	device  *verbs.Device
	raw     driver.SRQ
	tag     uint32
	maxSGE  int
	ownCQ   *cq.Queue // if it was given none
	monitor *verbs.Monitor
	child   *verbs.Child

	recv   workQueue
	users  map[*pair]struct{} // guarded by recv.mu, as closed is
	closed bool
}

// SRQConfig describes a shared receive queue. The nil and the zero SRQConfig work. A size left at
// zero shrinks to what the device allows.
type SRQConfig struct {
	// CQ gets the completions of the receives. By default the queue has one of its own.
	CQ *cq.Queue
	// RecvDepth is how many receives can be posted: 512 by default.
	RecvDepth int
	// RecvSGE is how many buffers one receive can have: 4 by default.
	RecvSGE int
}

// NewSRQ creates a shared receive queue.
func NewSRQ(dev *device.Device, config *SRQConfig) (*SRQ, error) {
	if config == nil {
		config = new(SRQConfig)
	}
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	s := &SRQ{device: d, tag: lastSRQTag.Add(1), users: map[*pair]struct{}{}}
	if err := s.build(config); err != nil {
		return nil, errors.Join(fmt.Errorf("create shared receive queue: %w", err), s.releaseCQ())
	}
	work := s.recv.slots
	s.monitor = d.Monitor(verbs.KindSRQ, s.tag, func() { work.FailFutures(work.Err()) })
	work.ReportTo(s.monitor)
	s.child = d.Adopt(verbs.StageSRQ, "shared receive queue", s.Close)
	return s, nil
}

func (s *SRQ) build(config *SRQConfig) error {
	d, attr, queue := s.device, s.device.Attr(), config.CQ
	if attr.MaxSRQDepth == 0 {
		return fmt.Errorf("device %s has none: %w", attr.Name, errors.ErrUnsupported)
	}
	if queue != nil && (*verbs.CQ)(queue).Device() != d {
		return errors.New("the completion queue belongs to another device")
	}
	depth, err := d.Limit("RecvDepth", config.RecvDepth, min(defaultSRQDepth, attr.MaxCQEntries), attr.MaxSRQDepth)
	if err != nil {
		return err
	}
	if s.maxSGE, err = d.Limit("RecvSGE", config.RecvSGE, defaultSGE, attr.MaxSRQSGE); err != nil {
		return err
	}
	if queue == nil {
		if s.ownCQ, err = newOwnCQ(d, depth); err != nil {
			return err
		}
		queue = s.ownCQ
	}
	if s.recv.slots, err = (*verbs.CQ)(queue).NewWorkQueue(depth); err != nil {
		return err
	}
	s.raw, err = d.Domain().PD().CreateSRQ(driver.SRQConfig{Depth: depth, MaxSGE: s.maxSGE, Tag: s.tag})
	return err
}

// Depth is how many receives can be posted.
func (s *SRQ) Depth() int { return s.recv.slots.Depth }

// Tag names the queue in a [device.Event].
func (s *SRQ) Tag() uint32 { return s.tag }

// Recv posts a receive, as [QP.Recv] does.
func (s *SRQ) Recv(local ...buffer.Buffer) (cq.Future, error) {
	b := newBatch(nil, s)
	defer b.end()
	return b.postOne(b.Recv(local...))
}

// Batch posts receives together, as [QP.Batch] does.
func (s *SRQ) Batch(build func(*Batch) error) error { return newBatch(nil, s).run(build) }

func (s *SRQ) post(b *Batch) error {
	s.recv.mu.Lock()
	defer s.recv.mu.Unlock()
	if err := s.monitor.Err(); err != nil || len(b.recvWRs) == 0 {
		return err
	}
	if err := b.recvs.occupy(s.recv.slots, "RecvDepth"); err != nil {
		return err
	}
	return b.postRecvs(s.raw, s.recv.slots)
}

// SetLimit asks for one [device.EventSRQLimit], when fewer than limit receives are left. Call it
// again after the event.
func (s *SRQ) SetLimit(limit int) error {
	if limit < 0 || limit > s.Depth() {
		return fmt.Errorf("the limit %d is outside the shared receive queue's depth of %d", limit, s.Depth())
	}
	s.recv.mu.Lock()
	defer s.recv.mu.Unlock()
	if s.closed {
		return errSRQClosed
	}
	return s.raw.SetLimit(limit)
}

func (s *SRQ) attach(p *pair) error {
	s.recv.mu.Lock()
	defer s.recv.mu.Unlock()
	if s.closed {
		return errSRQClosed
	}
	s.users[p] = struct{}{}
	return nil
}

func (s *SRQ) detach(p *pair) {
	s.recv.mu.Lock()
	defer s.recv.mu.Unlock()
	delete(s.users, p)
}

// Close destroys the queue. Its receives are flushed, with an error that matches net.ErrClosed.
// While a queue pair uses it, Close fails with an error that matches syscall.EBUSY. It is safe to
// call twice.
func (s *SRQ) Close() error {
	s.recv.mu.Lock()
	defer s.recv.mu.Unlock()
	if s.closed {
		return nil
	}
	if len(s.users) > 0 {
		return fmt.Errorf("close shared receive queue: %d queue pairs still use it: %w", len(s.users), syscall.EBUSY)
	}
	if err := s.raw.Close(); err != nil {
		return fmt.Errorf("destroy shared receive queue: %w", err)
	}
	s.closed = true
	s.monitor.Blame(errSRQClosed)
	s.monitor.Close()
	s.recv.slots.Clear()
	defer s.child.Forget()
	return s.releaseCQ()
}

func (s *SRQ) releaseCQ() error {
	if s.recv.slots != nil {
		s.recv.slots.Close()
	}
	if s.ownCQ != nil {
		return s.ownCQ.Close()
	}
	return nil
}
