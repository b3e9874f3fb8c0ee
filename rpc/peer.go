package rpc

import (
	"context"
	"errors"
	"math"
	"runtime/pprof"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// readerLinger is how long a connection keeps its goroutine after a message. While it has one, the
// goroutine polls for requests itself, which is far quicker than being woken for them.
const readerLinger = 20 * time.Millisecond

var serverLabels = labels("rpc-server")

// A peer is a server's side of one connection. The server's lock guards what changes.
type peer struct {
	server *Server
	conn   *channel.Conn
	turn   node[*peer]

	calls   []*call // by slot, from a request's arrival until its reply is about to be sent
	waiting queue[*call]
	budget  budget
	outbox  outbox
	ended   bool
}

func newPeer(s *Server, conn *channel.Conn) *peer {
	p := &peer{server: s, conn: conn, budget: budget{limit: s.config.MaxBytes}}
	p.turn.owner, p.outbox.flush = p, p.flush
	return p
}

// read receives until the connection falls idle or ends. It never waits for a worker.
func (p *peer) read() {
	pprof.SetGoroutineLabels(serverLabels)
	// A callback keeps the queue armed, which costs the client a system call for each wake-up.
	p.conn.OnReadable(nil, nil)
	var batch [batchSize]buffer.Buffer
	for busy := true; busy; {
		var err error
		if busy, err = p.readAWhile(batch[:]); err != nil {
			p.end(err)
			return
		}
	}
	p.conn.OnReadable(nil, p.read)
}

func (p *peer) readAWhile(batch []buffer.Buffer) (busy bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), readerLinger)
	defer cancel()
	for {
		n, err := p.conn.RecvBatch(ctx, batch)
		if err != nil && err == ctx.Err() { //nolint:errorlint // a connection's timeout must not match
			return busy, nil
		}
		if err == nil {
			err = p.dispatch(batch[:n])
		}
		if err != nil {
			return false, err
		}
		busy = true
	}
}

func (p *peer) dispatch(messages []buffer.Buffer) (err error) {
	// Calls are not reused, since a handler may keep its context. A batch shares one allocation.
	calls := make([]call, len(messages))
	var now time.Time
	s := p.server
	s.mu.Lock()
	for i, m := range messages {
		kept := false
		if err == nil && !p.ended {
			kept, err = p.receive(m, &calls[i], &now)
		}
		if !kept {
			m.Release()
		}
	}
	p.schedule()
	s.unlockAndWake()
	return err
}

// receive handles a message. If it is a request, it becomes c. The clock is read once, into now.
func (p *peer) receive(m buffer.Buffer, c *call, now *time.Time) (kept bool, err error) {
	var h header
	if err := h.parse(m.Header()); err != nil {
		return false, err
	}
	config := &p.server.config
	if int(h.slot) >= config.MaxCalls {
		return false, violation("its call %d is beyond the limit of %d", h.slot, config.MaxCalls)
	}
	for int(h.slot) >= len(p.calls) {
		p.calls = append(p.calls, nil)
	}
	switch {
	case h.kind == kindCancel:
		p.cancel(p.calls[h.slot], h.status)
		return false, nil
	case h.kind != kindRequest || p.calls[h.slot] != nil:
		return false, violation("its message of kind %d for call %d is out of turn", h.kind, h.slot)
	case !p.budget.fits(m.Len()):
		return false, violation("its requests are beyond the limit of %d bytes", config.MaxBytes)
	}

	c.peer, c.slot, c.size, c.body, c.method = p, h.slot, m.Len(), m, p.server.methods[string(h.method)]
	p.calls[h.slot] = c
	p.budget.take(c.size)
	if c.method == nil {
		p.answer(c, &result{status: statusUnknownMethod})
		return false, nil
	}
	c.request = Request{Method: c.method.name, Header: h.user, Body: m, Conn: p.conn}
	c.context.values = c.method.labels
	if h.value != 0 {
		if now.IsZero() {
			*now = time.Now()
		}
		c.context.deadline = now.Add(time.Duration(min(h.value, math.MaxInt64)))
	}
	c.place.owner = c
	p.waiting.push(&c.place)
	return true, nil
}

// cancel is for a caller that has given up. The reply may have crossed its message.
func (p *peer) cancel(c *call, why status) {
	switch {
	case c == nil:
	case c.place.queued:
		p.waiting.remove(&c.place)
		c.body.Release()
		p.answer(c, &result{status: statusCancelled})
	default:
		c.abandoned = true
		// A deadline is left to pass here too, so that the handler learns the true reason.
		if why != statusExpired || c.context.deadline.IsZero() {
			c.context.end()
		}
	}
}

// schedule puts the peer in line for a worker, or takes it out.
func (p *peer) schedule() {
	ready := p.waiting.head != nil && p.outbox.unsent < p.budget.limit
	if ready && !p.turn.queued {
		p.server.ready.push(&p.turn)
	} else if !ready && p.turn.queued {
		p.server.ready.remove(&p.turn)
	}
}

// dropCalls cancels every call, and refuses further ones and their replies.
func (p *peer) dropCalls() {
	p.ended = true
	for _, c := range p.calls {
		p.cancel(c, statusCancelled)
	}
	p.schedule()
}

func (p *peer) end(cause error) {
	s := p.server
	if errors.Is(cause, channel.ErrProtocol) {
		s.config.Logger.Warn("verbena: rpc client cut off", "remote", p.conn.RemoteAddr(), "error", cause)
	}
	s.mu.Lock()
	p.dropCalls()
	s.mu.Unlock()
	p.close()
}

func (p *peer) close() {
	_ = p.conn.Close() // the client learns of any reply that was lost
	s := p.server
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.peers, p)
	s.noteIfDrained()
}
