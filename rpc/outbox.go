package rpc

import (
	"context"
	"errors"
	"runtime/pprof"

	"github.com/verbena-rdma/verbena/channel"
)

// An outbox holds a connection's replies for a goroutine that exists while there are some, so that a
// client which does not read holds no worker. The server's lock guards it.
type outbox struct {
	filling, spare mail
	unsent         int   // bytes of bodies and envelopes, with those being sent
	apart          *call // whose bulk reply is not counted, so that it alone cannot hold up the next call
	flushing       bool
	flush          func() // bound once
}

type mail struct {
	replies []reply
	headers []byte // what their user fields point into
}

type reply struct {
	frame
	call *call  // that it answers, if any
	text string // of an error, in place of a body
	size int
}

// claim reports whether the caller is now the one who must flush.
func (b *outbox) claim() bool {
	if b.flushing || len(b.filling.replies) == 0 {
		return false
	}
	b.flushing = true
	return true
}

func (b *outbox) add(h header) *reply {
	m := &b.filling
	m.headers = append(m.headers, h.user...) // if it moves, earlier replies keep the old array
	m.replies = append(m.replies, reply{})
	r := &m.replies[len(m.replies)-1]
	r.kind, r.status, r.flags, r.slot, r.value, r.stream = h.kind, h.status, h.flags, h.slot, h.value, h.stream
	r.user = m.headers[len(m.headers)-len(h.user):]
	return r
}

// post sends a frame that is only a header.
func (p *peer) post(h header) {
	if !p.ended {
		p.outbox.add(h)
		p.startFlush()
	}
}

// answer takes the result's body. The caller sees to it that the outbox is flushed.
func (p *peer) answer(c *call, r *result) {
	if c.abandoned || p.ended {
		release(r.Body)
		r = &result{status: statusCancelled}
	}
	if p.ended {
		return
	}
	h := header{kind: kindReply, status: r.status, slot: c.slot, value: uint64(r.code), user: r.Header}
	if c.stream != nil {
		h.kind, h.stream = kindEnd, c.stream.id
	}
	out := p.outbox.add(h)
	out.call, out.body, out.text = c, r.Body, r.text
	if p.link.extended.Load() {
		out.envelope = envelope{details: r.details, metadata: r.Metadata}
	}
	out.size = sizeOf(out.body) + out.envelope.size()
	if p.outbox.apart == nil && p.link.isBulk(sizeOf(out.body)) {
		p.outbox.apart, out.size = c, 0
	}
	p.outbox.unsent += out.size
}

func (p *peer) startFlush() {
	// A goroutine of the pool has a stack that has grown. The pool refuses only once the server is closed.
	if p.outbox.claim() && p.server.pool.Submit(p.outbox.flush) != nil {
		go p.outbox.flush()
	}
}

func (p *peer) flush() {
	p.server.mu.Lock()
	p.flushAndUnlock()
}

// flushAndUnlock is for whoever has claimed the outbox.
func (p *peer) flushAndUnlock() {
	pprof.SetGoroutineLabels(serverLabels)
	defer pprof.SetGoroutineLabels(context.Background()) // the goroutine goes back to the pool
	s, box := p.server, &p.outbox
	for len(box.filling.replies) > 0 {
		batch, size := box.filling, 0
		box.filling = box.spare
		for i := range batch.replies {
			size += p.dispatchReply(&batch.replies[i])
		}
		s.unlockAndWake()

		p.link.conn.Cork(func() {
			for i := range batch.replies {
				if r := &batch.replies[i]; r.kind != 0 {
					p.send(context.Background(), r)
				}
			}
		})
		clear(batch.replies)

		s.mu.Lock()
		box.spare = mail{replies: batch.replies[:0], headers: batch.headers[:0]}
		box.unsent -= size
		s.scheduler.update(p)
	}
	box.flushing = false
	s.unlockAndWake()
}

// dispatchReply frees what a call holds of the client's limits, since the client may use that again as
// soon as it has the reply. It moves a bulk reply to a goroutine of its own, and returns the size that is left.
func (p *peer) dispatchReply(r *reply) int {
	c := r.call
	switch {
	case c == nil:
	case c.stream != nil:
		delete(p.streams, c.stream.id)
	case !p.link.isBulk(sizeOf(r.body)):
		p.budget.give(c.size)
		p.calls[c.slot] = nil
	default:
		p.budget.give(c.size)
		var ctx context.Context
		ctx, c.withdraw = context.WithCancel(context.Background())
		if c.abandoned {
			c.withdraw()
		}
		bulk := *r
		bulk.user, *r = append([]byte(nil), r.user...), reply{}
		go p.sendBulk(ctx, &bulk)
	}
	return r.size
}

func (p *peer) sendBulk(ctx context.Context, r *reply) {
	p.send(ctx, r)
	s, c := p.server, r.call
	s.mu.Lock()
	c.withdraw()
	if p.calls[c.slot] == c {
		p.calls[c.slot] = nil
	}
	if p.outbox.apart == c {
		p.outbox.apart = nil
	}
	p.outbox.unsent -= r.size
	s.scheduler.update(p)
	s.unlockAndWake()
}

// send replaces a reply that the connection refuses, or that is withdrawn, with an error. If the
// connection refuses that too, it has ended.
func (p *peer) send(ctx context.Context, r *reply) {
	err := p.sendText(ctx, &r.frame, r.text)
	if err != nil && r.call != nil {
		h := header{kind: r.kind, status: statusFailed, slot: r.slot, stream: r.stream}
		if errors.Is(err, channel.ErrTooLarge) {
			h.status = statusTooLarge
		}
		if err = p.sendText(context.Background(), &frame{header: h}, err.Error()); err != nil {
			err = p.link.send(context.Background(), &frame{header: h}) // even the text may be too long
		}
	}
	if err != nil {
		p.end(err)
	}
}

// sendText sends f, with any text as its body.
func (p *peer) sendText(ctx context.Context, f *frame, text string) (err error) {
	if text != "" {
		if f.body, err = p.link.conn.Alloc(ctx, min(len(text), maxErrorText)); err != nil {
			return err
		}
		copy(f.body.Bytes(), text)
	}
	return p.link.send(ctx, f)
}
