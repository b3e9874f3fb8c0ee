package rpc

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"
)

var errSendClosed = fmt.Errorf("rpc: Send after CloseSend: %w", syscall.EPIPE)

// A streamSender is the sending half of a stream.
type streamSender struct {
	link   *link
	id     uint64
	ctx    context.Context
	cancel context.CancelFunc
	fail   func(error)
	turn   chan struct{} // holds a token while a frame is being sent, or waits for the reader
	news   wakeup

	mu        sync.Mutex
	credit    int
	permitted bool
	closed    bool
	err       error // why it was stopped
}

func (s *streamSender) init(ctx context.Context, l *link, id uint64, fail func(error)) {
	s.link, s.id, s.fail, s.credit = l, id, fail, StreamWindow
	s.ctx, s.cancel = context.WithCancel(ctx)
	s.turn, s.news = make(chan struct{}, 1), make(wakeup, 1)
}

func (s *streamSender) takeTurn() { s.turn <- struct{}{} } // whoever has it gives it up when ctx ends
func (s *streamSender) endTurn()  { <-s.turn }

// busy reports whether a message has yet to leave.
func (s *streamSender) busy() bool { return len(s.turn) > 0 }

func (s *streamSender) send(m Message) error {
	f := frame{header: header{kind: kindData, stream: s.id, user: m.Header}, envelope: envelope{metadata: m.Metadata}, body: m.Body}
	s.takeTurn()
	err := s.refusal()
	switch {
	case err != nil:
		release(m.Body)
	case s.spend(charge(&f)):
		err = s.transmit(&f)
	default:
		// The sender goes on, since its peer may read only after it has sent something itself.
		later := f
		later.user, later.body = slices.Clone(f.user), claim(f.body)
		go s.sendLater(&later)
		return nil
	}
	s.endTurn()
	return err
}

func (s *streamSender) sendLater(f *frame) {
	defer s.endTurn()
	cost := charge(f)
	if cost > longestOnCredit {
		s.link.signal(s.ctx, header{kind: kindAsk, stream: s.id})
	}
	for !s.spend(cost) {
		select {
		case <-s.news:
		case <-s.ctx.Done():
			release(f.body)
			s.stop(s.ctx.Err())
			return
		}
	}
	if err := s.transmit(f); err != nil && s.ctx.Err() == nil {
		s.fail(err)
	} else if err != nil {
		s.stop(err)
	}
}

// transmit sends a message that has been paid for, or else takes the payment back.
func (s *streamSender) transmit(f *frame) error {
	cost := charge(f)
	err := s.link.send(s.ctx, f)
	if err == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if cost > longestOnCredit {
		s.permitted = true
	} else {
		s.credit += cost
	}
	if s.err != nil {
		return s.err
	}
	return err
}

func (s *streamSender) refusal() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return errSendClosed
	case s.err != nil:
		return s.err
	}
	return s.ctx.Err()
}

func (s *streamSender) spend(cost int) (ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cost > longestOnCredit {
		ok, s.permitted = s.permitted, false
	} else if ok = cost <= s.credit; ok {
		s.credit -= cost
	}
	return ok
}

func (s *streamSender) addCredit(n uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n > uint64(max(StreamWindow-s.credit, 0)) {
		return violation("it returned credit that stream %d never spent", s.id)
	}
	s.credit += int(n)
	s.news.send()
	return nil
}

func (s *streamSender) permit() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.permitted = true
	s.news.send()
}

// refuseMore reports whether it is the first to do so.
func (s *streamSender) refuseMore() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := !s.closed
	s.closed = true
	return first
}

func (s *streamSender) close() {
	if !s.refuseMore() {
		return
	}
	sendFin := func() {
		s.link.signal(s.ctx, header{kind: kindFin, stream: s.id})
		s.endTurn()
	}
	select {
	case s.turn <- struct{}{}:
		sendFin()
	default:
		go func() {
			s.takeTurn()
			sendFin()
		}()
	}
}

// drain waits until every message that was accepted has been sent, or never will be, and gives the
// cause if it was stopped.
func (s *streamSender) drain() error {
	s.refuseMore()
	s.takeTurn()
	defer s.endTurn()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// stop gives up on what is unsent, and makes Send fail.
func (s *streamSender) stop(cause error) {
	s.mu.Lock()
	if s.err == nil {
		s.err = cause
	}
	s.mu.Unlock()
	s.cancel()
}
