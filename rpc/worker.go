package rpc

// unlockAndWake starts a worker if a call waits and none is on its way. Each worker does the same
// before it runs a handler, which may block. So every call gets a worker while there is one, yet a
// batch of quick calls costs two wake-ups.
func (s *Server) unlockAndWake() {
	wake := s.scheduler.wake()
	s.mu.Unlock()
	if wake {
		_ = s.pool.Submit(s.task) // it never waits, and fails only after Close, which has dropped every call
	}
}

// work runs calls until none waits, one from each connection in turn.
func (s *Server) work() {
	var c *call
	var r result
	var scratch [MaxHeaderSize]byte
	defer func() {
		if c != nil { // its handler called runtime.Goexit
			s.mu.Lock()
			s.finish(c, &result{status: statusPanic})
			c.peer.startFlush()
			s.unlockAndWake()
		}
	}()
	s.mu.Lock()
	s.scheduler.waking = false
	for p := s.scheduler.next(); p != nil; {
		c = s.scheduler.start(p)
		s.unlockAndWake()

		var headerSize int
		r, headerSize = c.run(&scratch)
		r.Header = scratch[:headerSize]

		s.mu.Lock()
		s.finish(c, &r)
		answered := p
		c, p = nil, s.scheduler.next()
		if p == nil && answered.outbox.claim() {
			// This goroutine is no longer a worker, so it may wait for the client. That saves waking another.
			answered.flushAndUnlock()
			return
		}
		answered.startFlush()
	}
	s.mu.Unlock()
}

func (s *Server) finish(c *call, r *result) {
	p := c.peer
	s.scheduler.finish(p)
	p.answer(c, r)
	s.scheduler.update(p)
	p.leaveIfDone()
}

// serveStream is the goroutine of a stream's handler.
func (s *Server) serveStream(c *call) {
	r := result{status: statusPanic} // unless the handler returns, and does not call runtime.Goexit
	defer func() {
		s.mu.Lock()
		p := c.peer
		p.streamHandlers--
		p.answer(c, &r)
		p.leaveIfDone()
		if p.outbox.claim() {
			p.flushAndUnlock()
		} else {
			s.mu.Unlock()
		}
	}()
	r = c.runStream()
}
