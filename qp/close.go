package qp

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// Close destroys the queue pair and its windows. It does not wait for requests: those in flight
// are flushed, with an error that matches net.ErrClosed, and their memory is let go. It is safe to
// call twice.
func (q *QP) Close() error {
	if q.lock() != nil {
		return nil
	}
	defer q.control.Unlock()
	return q.destroy()
}

// Reset makes the queue pair as New left it, with the same number, so that it can connect again.
// Requests in flight are flushed, windows are closed and multicast groups are left. No completion
// of an old request can reach a new one.
//
// If that fails, the queue pair is closed, and the error says which step or queue was at fault. On
// Intel's NICs it always fails, with an error that matches errors.ErrUnsupported.
func (q *QP) Reset() error {
	if err := q.lock(); err != nil {
		return err
	}
	defer q.control.Unlock()
	return q.renew(errReset)
}

func (p *pair) renew(cause error) error {
	err := p.reset(cause)
	if err == nil {
		err = p.prepare()
	}
	if err != nil {
		return errors.Join(fmt.Errorf("queue pair %d cannot be reused, and was closed: %w", p.number, err), p.destroy())
	}
	return nil
}

// watch starts a life of the queue pair, with no failure on record.
func (p *pair) watch() {
	monitor := p.device.Monitor(verbs.KindPair, p.number, p.stopAfterFailure)
	for work := range p.workQueues {
		work.ReportTo(monitor)
	}
	p.change(func() { p.monitor, p.state = monitor, StateReset })
	p.flushEmulated.Store(false)
}

// stopAfterFailure flushes what the device would leave in place: the other direction of an
// unreliable queue pair, and receives that were posted between the failure and its report.
func (p *pair) stopAfterFailure() {
	p.control.Lock()
	defer p.control.Unlock()
	if cause := p.monitor.Err(); cause != nil && p.raw != nil && p.stop(cause) != nil {
		for work := range p.workQueues {
			work.FailFutures(cause)
		}
	}
}

// stop refuses new posts and has the device flush the rest.
func (p *pair) stop(cause error) error {
	p.monitor.Blame(cause)
	if p.state == StateReset || p.state == StateError {
		return nil
	}
	p.change(func() { p.state = StateError })
	return hardware.Stop(p.raw)
}

// quiesce does all that must come before the queue pair is reset or destroyed, in the order that
// package hardware gives.
func (p *pair) quiesce(cause error) error {
	connected := p.state > StateInit
	err := p.stop(cause)
	if p.config.SRQ != nil && connected && err == nil {
		p.monitor.AwaitLastWQE()
	}
	p.drain()
	return errors.Join(err, p.closeWindows(), p.leaveGroups())
}

func (p *pair) drain() {
	p.send.slots.CQ.Queue().Drain()
	p.recvCQ().Queue().Drain()
	p.device.ReadEvents() // so that none is taken for an event of the next queue pair with this number
}

// reset moves the queue pair to RESET, and leaves nothing of its requests.
func (p *pair) reset(cause error) error {
	if err := p.quiesce(cause); err != nil {
		return err
	}
	if err := p.raw.Modify(driver.QPAttr{State: StateReset}, AttrState); err != nil {
		return fmt.Errorf("move queue pair to %v: %w", StateReset, err)
	}
	p.drain()
	for work := range p.workQueues {
		work.Clear()
	}
	for side, queue := range []*verbs.CQ{p.send.slots.CQ, p.recvCQ()} {
		if err := queue.Err(); err != nil {
			return fmt.Errorf("drain the %s completion queue (tag %d): %w",
				[]string{"send", "receive"}[side], queue.Queue().Tag(), err)
		}
	}
	p.watch()
	return nil
}

// destroy also undoes a build that failed.
func (p *pair) destroy() (err error) {
	if p.owner == nil {
		return nil
	}
	if p.raw != nil {
		p.monitor.Blame(errClosed)
	}
	p.change(func() { p.owner = nil })
	if p.raw != nil {
		stopErr := p.quiesce(errClosed)
		if err := p.raw.Close(); err != nil {
			// The device may still reach the memory, so the requests keep it.
			for work := range p.workQueues {
				work.FailFutures(errClosed)
			}
			return errors.Join(stopErr, fmt.Errorf("destroy queue pair: %w", err))
		}
		p.raw = nil
		p.drain()
		p.monitor.Close()
	}
	for work := range p.workQueues {
		work.Clear()
		work.Close()
	}
	if p.config.SRQ != nil {
		p.config.SRQ.detach(p)
	}
	if p.ownCQ != nil {
		err = p.ownCQ.Close()
	}
	if p.child != nil {
		p.child.Forget()
	}
	return err
}
