// Package session runs the protocol of one connection: it holds the locks, makes callers wait, and
// joins the state machines of package proto to a transport.Link.
//
//	Session      the connection's lifetime: Close, and how it ended
//	  Buffers    Alloc
//	  Sender     messages on their way out, under the link's send lock
//	  Receiver   messages that have arrived, under its own receive lock
//	  Remote     grants, one-sided operations and transfers, under the send lock
//	  handler    what the link calls: it hands each frame to the part that it is for
//	  background slow work that a poller must not do
//
// Locks are taken in the order poll, send, receive. A message of up to 64 KiB needs only the send lock
// to leave and only the receive lock to arrive. Control frames, and closing, take both.
package session

import (
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Config is what a session knows from the start.
type Config struct {
	// Stream forbids large messages and grants.
	Stream bool
	// Window and MaxMessage are ours, and PeerWindow and PeerMaxMessage the peer's.
	Window, MaxMessage         int
	PeerWindow, PeerMaxMessage int
	GrowWindow                 bool
	// PullAhead and Yield say that both ends have those features.
	PullAhead, Yield bool
	Linger           time.Duration
	// Ours is what the peer is told of the link.
	Ours    *wire.Attach
	Budgets *Budgets
	Owner   Owner
}

// An Owner is the public face of a session.
type Owner interface {
	// OpError gives the error of a future the form that the user expects.
	OpError(op string, err error) error
	// Lost is called, under no lock and before Done is closed, if the connection did not end cleanly.
	Lost(cause error)
	// Freed is called under no lock, after Done is closed.
	Freed()
}

// A Session is one connection. Its methods, and those of its parts, are safe from many goroutines.
type Session struct {
	Buffers  Buffers
	Sender   Sender
	Receiver Receiver
	Remote   Remote

	config     Config
	parts      transport.Parts
	queue      atomic.Pointer[completion.Queue] // that waiters drive
	background background
	done       chan struct{}

	// These change only under both locks.
	closing  proto.Closing
	peer     proto.Peer
	inbounds proto.Inbounds
	liveness liveness
	linger   lingering
}

// New returns a session on a link that has not been started.
func New(parts transport.Parts, config Config) *Session {
	s := &Session{config: config, parts: parts, done: make(chan struct{})}
	s.peer = proto.Peer{Link: parts.Link, Remote: parts.Remote, Closing: &s.closing, Pinner: &s.background, PullAhead: config.PullAhead}
	s.queue.Store(parts.Queue)
	s.background.session = s
	s.Buffers.memory = parts.Memory
	s.Sender.init(s)
	s.Receiver.init(s)
	s.Remote.init(s)
	s.inbounds.Init(&s.peer, &s.Receiver.inbox, &s.background)
	return s
}

// Handler is for starting the link.
func (s *Session) Handler() transport.Handler { return (*handler)(s) }

// Meet takes the peer's side of the link, before its first frame can arrive.
func (s *Session) Meet(theirs *wire.Attach) {
	s.lock()
	defer s.reactAndUnlock()
	s.Receiver.inbox.Credit.Init(s.config.Window, theirs.Start)
	s.Remote.peerNonce = [wire.NonceSize]byte(theirs.Nonce)
}

// lock takes both locks.
func (s *Session) lock() {
	s.Sender.mu.Lock()
	s.Receiver.mu.Lock()
}

// reactAndUnlock also sends the frames that were queued under the locks. It is for anyone but a poller.
func (s *Session) reactAndUnlock() {
	attend := s.react()
	s.Receiver.mu.Unlock()
	s.Sender.pushAndUnlock(transport.Soon)
	if attend {
		s.queue.Load().Attend()
	}
}

// react does, under both locks, whatever a change of state has made due. It reports whether the
// completion queue has gained a sleeper.
func (s *Session) react() (attend bool) {
	if s.inbounds.Len() == 0 {
		s.closing.Answer(s.parts.Link)
	}
	if s.Receiver.inbox.Credit.Publish() {
		s.Sender.returnCredit()
	}
	s.stopIfClosed()
	return s.Receiver.wake()
}

// Stats counts the work of a session. channel.ConnStats describes the fields.
type Stats struct {
	MessagesSent     uint64
	MessagesReceived uint64
	BytesSent        uint64
	BytesReceived    uint64
	BytesRead        uint64
	BytesWritten     uint64
	BytesCopied      uint64
	CreditStalls     uint64
	Doorbells        uint64
	Failovers        uint64
	InFlight         int
}

// Stats takes a snapshot.
func (s *Session) Stats() Stats {
	out, in := &s.Sender, &s.Receiver
	out.mu.Lock()
	defer out.mu.Unlock()
	in.mu.Lock()
	defer in.mu.Unlock()
	link := s.parts.Link.Stats()
	return Stats{
		MessagesSent: out.messages, MessagesReceived: in.messages, BytesSent: out.bytes, BytesReceived: in.bytes,
		BytesRead: s.Remote.bytesRead, BytesWritten: s.Remote.bytesWritten,
		BytesCopied:  out.bytesCopied + in.bytesCopied + link.BytesCopied + s.inbounds.BytesCopied,
		CreditStalls: out.stalls.count, Doorbells: link.Doorbells, Failovers: link.Failovers, InFlight: link.InFlight,
	}
}
