package session

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// lingerChecks is how many times within Config.Linger a closing connection looks for progress.
const lingerChecks = 8

// A lingering bounds the time that Close waits without progress. It changes only under both locks.
type lingering struct {
	timer    *time.Timer
	progress uint64
	stalled  int // checks since that last changed
}

// Abort cuts the connection off without a word to the peer.
func (s *Session) Abort(cause error) { s.parts.Link.Abort(transport.Definite, cause) }

// CloseWrite ends our messages.
func (s *Session) CloseWrite() error {
	s.lock()
	defer s.reactAndUnlock()
	defer s.failCalls()
	return s.closing.CloseWrite(s.parts.Link)
}

// CloseRead has readers get io.EOF where they would wait. The peer is not told.
func (s *Session) CloseRead() error {
	s.lock()
	defer s.reactAndUnlock()
	return s.closing.CloseRead()
}

// Impatient reports whether a call is blocked, or a deadline has ever failed one.
func (s *Session) Impatient() bool {
	in, out := &s.Receiver, &s.Sender
	s.lock()
	defer out.mu.Unlock()
	defer in.mu.Unlock()
	return in.deadline.struck || out.deadline.struck || !in.readers.Empty() || !out.forMessages.waiters.Empty() || !out.flushes.Empty()
}

// Progress changes as our bytes reach the peer.
func (s *Session) Progress() uint64 {
	s.Sender.mu.Lock()
	defer s.Sender.mu.Unlock()
	return s.progress()
}

// progress also counts the credit that comes back, since a proxy hides how far the bytes have got.
func (s *Session) progress() uint64 {
	return s.parts.Link.Delivered() + uint64(s.Sender.credit.Returned())
}

// BeginClose fails every call, drops what was not received, and sends the closing Fin. The link is
// stopped when the peer has answered, or after Config.Linger without progress, and then Done is closed.
// BeginClose reports whether this was its first call.
func (s *Session) BeginClose() (first bool) {
	s.lock()
	defer s.reactAndUnlock()
	if s.closing.Closed() {
		return false
	}
	s.closing.Close(s.parts.Link, s.config.Stream)
	s.Buffers.close()
	s.inbounds.DropAll()
	s.Receiver.inbox.Close()
	if s.parts.Remote != nil {
		s.parts.Remote.Abandon(net.ErrClosed)
	}
	s.failCalls()
	s.Sender.deadline.stop()
	s.Receiver.deadline.stop()
	if !s.closing.Ended() {
		s.linger.progress = s.progress()
		s.linger.timer = time.AfterFunc(s.config.Linger/lingerChecks, s.checkLinger)
	}
	return true
}

func (s *Session) checkLinger() {
	s.lock()
	defer s.reactAndUnlock()
	if s.closing.Ended() {
		return
	}
	l := &s.linger
	l.stalled++
	if progress := s.progress(); progress != l.progress {
		l.progress, l.stalled = progress, 0
	}
	if l.stalled < lingerChecks {
		l.timer.Reset(s.config.Linger / lingerChecks)
	} else {
		s.Abort(s.lateError("confirm the close"))
	}
}

func (s *Session) lateError(what string) error {
	return wire.Timeout("the peer did not "+what+" within "+s.config.Linger.String()+" (Config.Linger)",
		errors.Join(os.ErrDeadlineExceeded, syscall.ETIMEDOUT))
}

// stopIfClosed needs the send lock.
func (s *Session) stopIfClosed() {
	if s.closing.Closed() && s.closing.Complete(s.parts.Link) {
		s.Abort(net.ErrClosed)
	}
}

// failCalls ends, under both locks, the waits that an error in s.closing has made vain.
func (s *Session) failCalls() {
	if s.closing.UseErr != nil {
		s.Sender.outbounds.FailLazy()
		s.Remote.transfers.StopAll()
	}
	s.Sender.wakeAll()
	s.Remote.arrivals.Broadcast()
}

// Done is closed when the link has ended and been freed.
func (s *Session) Done() <-chan struct{} { return s.done }

// Err says why the connection ended. It is valid once Done is closed.
func (s *Session) Err() error { return s.closing.Err() }

// Loss is Err, unless the connection ended cleanly.
func (s *Session) Loss() error { return s.closing.Loss() }
