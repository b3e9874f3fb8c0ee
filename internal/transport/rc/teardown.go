package rc

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"

	"github.com/verbena-rdma/verbena/internal/hardware"
)

// tearDown runs once for each link, on a goroutine of its own because it blocks in the driver. It
// follows the order that package hardware gives.
func (l *Link) tearDown() {
	c := l.context
	defer c.shard.owner.links.Done()
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels("verbena", "teardown")))

	l.setup.Lock()
	cause := l.quiesce()
	abandoned := l.handler.Ended(cause)
	l.destroy(cause, abandoned)
	l.setup.Unlock()

	c.router.passOn(l)
	c.release()
	l.handler.Freed()
}

// quiesce stops the queue pair, delivers all that it had received, and only then judges the cause: a
// Fin may have been waiting in the completion queue when the socket closed.
func (l *Link) quiesce() (cause error) {
	c := l.context
	c.queue.Drain()
	l.lifeline.blame(&l.failure)
	if l.connected { // if stopping fails, destroying the queue pair stops it as well
		err := c.shard.owner.inKernel(func() error { return hardware.Stop(l.qp) })
		switch {
		case err != nil || c.failure() != nil:
		case l.own != nil:
			c.queue.Drain()
			l.own.awaitFlush()
		default:
			c.lastWQEs.Await(l.lastWQE)
		}
	}
	c.queue.Drain()
	c.events.Read()
	cause = l.failure.finalCause()
	c.router.remove(l)
	return cause
}

// destroy frees the windows, the queue pair and the socket, and fails the requests that are left.
func (l *Link) destroy(cause, abandoned error) {
	t := l.context.shard.owner
	var destroyErr error
	windowErr := t.inKernel(func() error {
		defer func() { destroyErr = l.qp.Close() }()
		return l.remote.closeWindows()
	})
	if destroyErr != nil {
		destroyErr = fmt.Errorf("destroy queue pair: %w", destroyErr)
	}
	l.qp, l.fenced = nil, destroyErr == nil
	t.config.Report(errors.Join(windowErr, destroyErr, l.lifeline.close()))

	q := &l.sendQueue
	q.mu.Lock()
	q.abandon(abandoned, destroyErr == nil)
	l.probe.ended = cause
	l.probe.changed.Broadcast()
	q.mu.Unlock()
	l.context.memory.closer.flush()
}
