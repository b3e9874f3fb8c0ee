package bond

import (
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A lane is a link of a rail that we post to: the main one, or the one to the peer's private domain. It is that
// link's transport.Handler.
type lane struct {
	rail    *rail
	link    railLink
	parts   transport.Parts
	started bool
	posted  queue[*job]
}

func (l *lane) init(r *rail, link railLink) {
	l.rail, l.link, l.parts = r, link, link.Parts()
	r.lanes.Add(1)
}

func (l *lane) Receive(frames []transport.Arrival) {
	b := l.rail.bond
	if l == &l.rail.main {
		b.intake.receive(l.rail, frames)
		return
	}
	for i := range frames {
		if block := frames[i].Block; block != nil {
			block.Unref()
		}
	}
	b.violation("it sent frames from its private domain")
}

func (l *lane) Stamp() (consumed uint32, window int) {
	b := l.rail.bond
	b.replay.catchUp()
	return b.handler.Stamp()
}

func (l *lane) Progress() {
	r, b := l.rail, l.rail.bond
	if b.direct != nil {
		b.handler.Progress()
		return
	}
	if r.state < railLost {
		r.receipts.ask()
		r.beat()
	}
	if l == &b.rails.carrier.main {
		b.replay.progress(l.parts.Link)
	}
	b.react()
}

func (l *lane) Completed(op *transport.Operation, err error) {
	r, b := l.rail, l.rail.bond
	if op.Route != jobsRoute { // it was posted while the bond was direct
		b.handler.Completed(op, err)
		return
	}
	j := l.posted.pop()
	r.courier.forget(j)
	r.due = r.due || r.courier.waiting.len() > 0
	switch {
	case err == nil && j.op.Bulk() && !j.reads() && b.config.Movable:
		r.receipts.await(j)
		return
	case err == nil:
		j.state, j.op.Value = done, op.Value
		return
	case fatal(err):
		j.fail(err)
	default:
		r.courier.strand(j)
	}
	b.lose(r, transport.Symptom, err)
}

func (l *lane) Moved(*completion.Queue) {}

// Ended ends the session too if that has no other link, since it decides what its operations fail with.
func (l *lane) Ended(cause error) (abandonErr error) {
	r, b := l.rail, l.rail.bond
	main := l == &r.main
	b.mu.Lock()
	b.lose(r, transport.Silence, cause)
	if main { // the link has had time to find the most certain cause
		r.cause = cause
		if r.record.rail == r {
			r.record.cause = cause
		}
	}
	if !b.stopping.Load() {
		b.react()
	}
	reading := r.private.ready
	b.mu.Unlock()
	if !main {
		r.main.parts.Link.Abort(transport.Silence, cause) // it may have only a symptom
		close(r.private.stopped)
		return cause
	}
	if !b.config.Movable {
		if reading {
			<-r.private.stopped
		}
		cause = b.end(cause)
	}
	r.pins.Wait()
	return cause
}

func (l *lane) Freed() { l.rail.lanes.Done() }
