package rpc

import (
	"context"
	"errors"
	"runtime/debug"
	"runtime/pprof"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// A call is a request on the server.
type call struct {
	peer      *peer
	method    *method
	body      buffer.Buffer
	size      int
	slot      uint16
	abandoned bool
	place     node[*call]
	request   Request
	context   callContext
}

// A result is what a handler left. Its Header lies in the worker's own memory.
type result struct {
	Message
	status status
	code   uint32
	text   string
}

// unlockAndWake starts a worker if a call waits and none is on its way. Each worker does the same
// before it runs a handler, which may block. So every call gets a worker while there is one, yet a
// batch of quick calls costs two wake-ups.
func (s *Server) unlockAndWake() {
	wake := s.ready.head != nil && !s.waking && s.workers < s.config.Workers
	if wake {
		s.waking = true
		s.workers++
	}
	s.mu.Unlock()
	// Submit never waits. It fails only after Close, which has dropped every call.
	if wake && s.pool.Submit(s.task) != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.waking = false
		s.leave()
	}
}

func (s *Server) leave() {
	s.workers--
	s.noteIfDrained()
}

// work runs calls until none waits, one from each connection in turn.
func (s *Server) work() {
	var c *call
	var r result
	var scratch [MaxHeaderSize]byte
	defer func() {
		if c != nil { // its handler called runtime.Goexit
			go s.replaceWorker(c)
		}
	}()
	s.mu.Lock()
	s.waking = false
	for s.ready.head != nil {
		p := s.ready.pop()
		c = p.waiting.pop()
		p.schedule()
		s.unlockAndWake()

		var headerSize int
		r, headerSize = c.run(&scratch)
		r.Header = scratch[:headerSize]

		s.mu.Lock()
		p.answer(c, &r)
		p.schedule()
		c = nil
	}
	s.leave()
	s.mu.Unlock()
}

func (s *Server) replaceWorker(c *call) {
	s.mu.Lock()
	c.peer.answer(c, &result{status: statusPanic})
	s.leave()
	s.unlockAndWake()
}

// run calls the handler, and releases the request. The reply's header is copied to scratch.
// Whatever the handler did to the buffers shows here, where it fails this call alone.
func (c *call) run(scratch *[MaxHeaderSize]byte) (r result, headerSize int) {
	returned := false
	defer func() {
		if !returned {
			c.peer.server.config.Logger.Error("verbena: rpc handler panicked", "method", c.method.name,
				"remote", c.peer.conn.RemoteAddr(), "panic", recover(), "stack", string(debug.Stack()))
			release(r.Body)
			r, headerSize = result{status: statusPanic}, 0
		}
		c.context.end()
		if mem.Buffer(c.body).Live() {
			c.body.Release()
		}
	}()
	var reply Message
	err := c.context.Err()
	if err == nil {
		pprof.SetGoroutineLabels(c.method.labels)
		reply, err = c.method.handler(&c.context, &c.request)
	}
	if r.Body = claim(reply.Body); err != nil {
		r.describe(err, c.context.Err())
	} else if err = reply.checkHeader(); err != nil {
		r.status, r.text = statusTooLarge, err.Error()
	} else {
		headerSize = copy(scratch[:], reply.Header)
	}
	if err != nil && !r.Body.IsZero() {
		r.Body.Release()
		r.Body = buffer.Buffer{}
	}
	returned = true
	return r, headerSize
}

// claim swaps a reply's body for a handle that the handler has no copy of, and so cannot end
// before it is sent. It panics if the handler has ended it already.
func claim(body buffer.Buffer) buffer.Buffer {
	if body.IsZero() {
		return body
	}
	own := body.Retain()
	body.Release()
	return own
}

func (r *result) describe(err, contextErr error) {
	if errors.Is(contextErr, context.DeadlineExceeded) {
		r.status = statusExpired
		return
	}
	r.status, r.text = statusFailed, err.Error()
	if coded, ok := errors.AsType[*Error](err); ok {
		r.code = coded.Code
	}
}
