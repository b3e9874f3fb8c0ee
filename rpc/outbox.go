package rpc

import (
	"context"
	"errors"
	"runtime/pprof"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// An outbox holds a connection's messages for a goroutine that exists while there are some, so
// that a client which does not read holds no worker.
type outbox struct {
	filling, spare mail
	unsent         int // bytes of bodies, with those being sent
	flushing       bool
	flush          func() // bound once
}

type mail struct {
	messages []outgoing
	headers  []byte // theirs, end to end
	size     int
}

type outgoing struct {
	call       *call // that it answers, if any
	headerSize int
	body       buffer.Buffer
	text       string // of an error, in place of a body
}

// answer takes the result's body.
func (p *peer) answer(c *call, r *result) {
	if c.abandoned || p.ended {
		release(r.Body)
		r = &result{status: statusCancelled}
	}
	h := header{kind: kindReply, status: r.status, slot: c.slot, value: uint64(r.code), user: r.Header}
	p.post(&h, outgoing{call: c, body: r.Body, text: r.text})
}

func (p *peer) post(h *header, m outgoing) {
	if p.ended {
		return
	}
	box, size := &p.outbox, sizeOf(m.body)
	before := len(box.filling.headers)
	box.filling.headers = h.appendTo(box.filling.headers)
	m.headerSize = len(box.filling.headers) - before
	box.filling.messages = append(box.filling.messages, m)
	box.filling.size += size
	box.unsent += size
	if !box.flushing {
		box.flushing = true
		go box.flush()
	}
}

func (p *peer) flush() {
	pprof.SetGoroutineLabels(serverLabels)
	s, box := p.server, &p.outbox
	s.mu.Lock()
	for len(box.filling.messages) > 0 {
		batch := box.filling
		box.filling = box.spare
		// The client may use a slot again as soon as it has the reply.
		for i := range batch.messages {
			if c := batch.messages[i].call; c != nil {
				p.calls[c.slot] = nil
				p.budget.give(c.size)
			}
		}
		s.unlockAndWake()

		p.conn.Cork(func() {
			headers := batch.headers
			for i := range batch.messages {
				m := &batch.messages[i]
				p.send(headers[:m.headerSize], m)
				headers = headers[m.headerSize:]
			}
		})
		clear(batch.messages)

		s.mu.Lock()
		box.spare = mail{messages: batch.messages[:0], headers: batch.headers[:0]}
		box.unsent -= batch.size
		p.schedule()
	}
	box.flushing = false
	s.unlockAndWake()
}

// send replaces a reply that the connection refuses with an error. If it refuses that too, it has
// ended.
func (p *peer) send(encoded []byte, m *outgoing) {
	err := p.sendBody(encoded, m.body, m.text)
	if err != nil && m.call != nil {
		h := header{kind: kindReply, status: statusFailed, slot: m.call.slot}
		if errors.Is(err, channel.ErrTooLarge) {
			h.status = statusTooLarge
		}
		if err = p.sendBody(h.appendTo(nil), buffer.Buffer{}, err.Error()); err != nil {
			err = p.sendBody(h.appendTo(nil), buffer.Buffer{}, "") // even the text may be too long
		}
	}
	if err != nil {
		p.end(err)
	}
}

func (p *peer) sendBody(header []byte, body buffer.Buffer, text string) (err error) {
	ctx := context.Background()
	if text != "" {
		if body, err = p.conn.Alloc(ctx, min(len(text), maxErrorText)); err != nil {
			return err
		}
		copy(body.Bytes(), text)
	}
	return send(ctx, p.conn, header, body)
}
