package rpc

import (
	"context"
	"errors"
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
	link   *link
	turn   node[*peer]
	values context.Context    // from Server.OnConnect, or nil
	left   context.CancelFunc // tells that function's caller that the peer is gone

	// A call is in one of these from its arrival until its reply is about to be sent.
	calls   []*call // by slot
	streams map[uint64]*call

	waiting        queue[*call]
	budget         budget
	outbox         outbox
	workers        int
	streamHandlers int
	ended, closed  bool
}

func newPeer(s *Server, conn *channel.Conn, connected func(context.Context, *channel.Conn) context.Context) *peer {
	p := &peer{server: s, link: newLink(conn), budget: newBudget(s.config.limits()), left: func() {}}
	p.turn.owner, p.outbox.flush = p, p.flush
	if connected != nil {
		var ctx context.Context
		ctx, p.left = context.WithCancel(context.Background())
		p.values = context.WithoutCancel(connected(ctx, conn))
	}
	return p
}

// read receives until the connection falls idle or ends. It never waits for a worker.
func (p *peer) read() {
	pprof.SetGoroutineLabels(serverLabels)
	// A callback keeps the queue armed, which costs the client a system call for each wake-up.
	p.link.conn.OnReadable(nil, nil)
	var batch [batchSize]buffer.Buffer
	for busy := true; busy; {
		var err error
		if busy, err = p.readAWhile(batch[:]); err != nil {
			p.end(err)
			return
		}
	}
	p.link.conn.OnReadable(nil, p.read)
}

func (p *peer) readAWhile(batch []buffer.Buffer) (busy bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), readerLinger)
	defer cancel()
	var frames [batchSize]frame
	for {
		n, err := p.link.conn.RecvBatch(ctx, batch)
		if err != nil && err == ctx.Err() { //nolint:errorlint // a connection's timeout must not match
			return busy, nil
		}
		if err == nil {
			err = p.dispatch(batch[:n], frames[:n])
		}
		if err != nil {
			return false, err
		}
		busy = true
	}
}

// dispatch parses the messages into frames, which is scratch space, before it takes the lock.
func (p *peer) dispatch(messages []buffer.Buffer, frames []frame) (err error) {
	now, requests := time.Now(), 0
	for i := 0; i < len(messages) && err == nil; i++ {
		err = p.link.receive(messages[i], now, &frames[i])
		if frames[i].kind == kindRequest {
			requests++
		}
	}
	// Calls are not reused, since a handler may keep its context. A batch shares one allocation.
	calls := make([]call, requests)
	s := p.server
	s.mu.Lock()
	for i, m := range messages {
		kept := false
		switch f := &frames[i]; {
		case err != nil || p.ended:
		case f.kind == kindRequest:
			kept, err = p.receiveRequest(f, &calls[0], now)
			calls = calls[1:]
		case f.kind == kindOpen:
			err = p.receiveOpen(f, now)
		default:
			kept, err = p.receive(f)
		}
		if !kept {
			m.Release()
		}
	}
	s.scheduler.update(p)
	p.startFlush()
	s.unlockAndWake()
	return err
}

// receiveRequest makes c of a request.
func (p *peer) receiveRequest(f *frame, c *call, now time.Time) (kept bool, err error) {
	config, size := &p.server.config, f.body.Len()
	if int(f.slot) >= config.MaxCalls {
		return false, violation("its call %d is beyond the limit of %d", f.slot, config.MaxCalls)
	}
	for int(f.slot) >= len(p.calls) {
		p.calls = append(p.calls, nil)
	}
	if earlier := p.calls[f.slot]; earlier != nil && earlier.withdraw == nil {
		return false, outOfTurn(f)
	}
	if !p.budget.fits(size) {
		return false, violation("its requests are beyond the limit of %d bytes", config.MaxBytes)
	}
	c.slot, c.size = f.slot, size
	p.calls[f.slot] = c
	p.budget.take(size)
	if !p.begin(c, p.server.calls.find(f), f, now) {
		return false, nil
	}
	c.body, c.request.Header, c.request.Body = f.body, f.user, f.body
	c.place.owner = c
	p.waiting.push(&c.place)
	return true, nil
}

func (p *peer) receiveOpen(f *frame, now time.Time) error {
	s := p.server
	switch {
	case p.streams[f.stream] != nil:
		return outOfTurn(f)
	case len(p.streams) >= s.config.MaxStreams:
		return violation("its streams are beyond the limit of %d", s.config.MaxStreams)
	case p.streams == nil:
		p.streams = map[uint64]*call{}
	}
	c := &call{stream: &Stream{id: f.stream}}
	p.streams[f.stream] = c
	if p.begin(c, s.streams.find(f), f, now) {
		c.stream.init(&c.context, p.link, func(cause error) {
			c.stream.abort(cause)
			c.context.end()
		})
		p.streamHandlers++
		go s.serveStream(c)
	}
	return nil
}

// begin readies a call for its handler. If there is none, it answers the call and reports false.
func (p *peer) begin(c *call, m *method, f *frame, now time.Time) bool {
	c.peer, c.method = p, m
	if m == nil {
		p.server.unknownMethods++
		p.answer(c, &result{status: statusUnknownMethod})
		return false
	}
	m.meter.begin()
	c.arrived = now.Sub(epoch)
	c.request = Request{Method: m.name, Conn: p.link.conn, Metadata: f.envelope.metadata}
	c.context.values, c.context.connValues, c.context.deadline = m.labels, p.values, f.deadline
	return true
}

// receive handles a frame that starts nothing. Its call may have ended while it was on its way.
func (p *peer) receive(f *frame) (kept bool, err error) {
	switch {
	case f.kind == kindCancel:
		if int(f.slot) < len(p.calls) {
			p.cancel(p.calls[f.slot], f.status)
		}
	case f.kind == kindReset:
		p.cancel(p.streams[f.stream], f.status)
	case f.kind.namesStream():
		if c := p.streams[f.stream]; c != nil && c.method != nil {
			return c.stream.receive(f)
		}
	case f.kind != kindHead:
		err = outOfTurn(f)
	}
	return false, err
}

// cancel is for a caller that has given up.
func (p *peer) cancel(c *call, why status) {
	if c == nil {
		return
	}
	c.abandoned = true
	if why == statusExpired && !c.context.deadline.IsZero() {
		c.context.expire()
	} else {
		c.context.end()
	}
	switch {
	case c.withdraw != nil:
		c.withdraw()
	case c.place.queued:
		p.waiting.remove(&c.place)
		c.body.Release()
		c.finish(false)
		p.answer(c, &result{})
	}
}

// dropCalls cancels every call and stream, and refuses further ones and their replies.
func (p *peer) dropCalls() {
	p.ended = true
	for _, c := range p.calls {
		p.cancel(c, statusCancelled)
	}
	for _, c := range p.streams {
		p.cancel(c, statusCancelled)
	}
	p.server.scheduler.update(p)
}

func (p *peer) end(cause error) {
	s := p.server
	if errors.Is(cause, channel.ErrProtocol) {
		s.config.Logger.Warn("verbena: rpc client cut off", "remote", p.link.conn.RemoteAddr(), "error", cause)
	}
	s.mu.Lock()
	p.dropCalls()
	s.mu.Unlock()
	p.close()
}

func (p *peer) close() {
	_ = p.link.conn.Close() // the client learns of any reply that was lost
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	p.closed = true
	p.leaveIfDone()
}

// leaveIfDone has the server forget a closed connection, once none of its handlers runs.
func (p *peer) leaveIfDone() {
	if p.closed && p.workers == 0 && p.streamHandlers == 0 {
		p.left()
		delete(p.server.peers, p)
		p.server.noteIfDrained()
	}
}
