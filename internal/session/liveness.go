package session

import (
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// liveness counts how long a peer has been silent, or has stalled a large message. It counts ticks and
// not time, so that a pause of this process condemns nobody.
type liveness struct {
	silent, stalled int
	fetched         uint64 // bytes, when progress was last noted
	sent, trickled  uint64 // bytes, at the last tick
}

// Tick is the janitor's visit, of which limit make up timeout. A heartbeat takes none of the credit window and is
// answered by the peer's NIC or poller, so a peer that merely stops reading stays alive. It also tells that
// peer about us.
func (s *Session) Tick(limit int, timeout time.Duration) {
	s.lock()
	defer s.reactAndUnlock()
	if s.closing.Ended() {
		return
	}
	l, link := &s.liveness, s.parts.Link
	stats := link.Stats()
	if stats.Trickled != l.trickled && !s.Receiver.heard {
		// A long frame is arriving slowly. Its sender's heartbeats wait behind it, so we speak unasked.
		s.Receiver.heard = true
		link.Next(wire.KindCredit, 0)
	}
	l.trickled = stats.Trickled
	if s.Sender.heard || s.Receiver.heard {
		l.silent, s.Sender.heard, s.Receiver.heard = 0, false, false
	}
	l.silent++
	// A trickle is not progress, or it could hold the endpoint's budget for ever.
	if fetched := stats.BytesRead + stats.Trickled + s.inbounds.BytesCopied; fetched-l.fetched >= proto.MinExtent {
		l.stalled, l.fetched = 0, fetched
	}
	l.stalled++
	if !s.inbounds.AwaitingPeer() {
		l.stalled = 0
	}
	if s.config.Yield && s.Sender.bytes-l.sent < uint64(s.config.PeerWindow) && s.closing.UseErr == nil && s.Sender.credit.Yield() {
		link.Next(wire.KindYield, 0)
	}
	l.sent = s.Sender.bytes
	late := func(what string) error {
		return wire.Timeout(what+" within "+timeout.String()+" (Config.PeerTimeout)", syscall.ETIMEDOUT)
	}
	switch {
	case l.silent > limit:
		link.Abort(transport.Silence, late("the peer has not answered"))
	case l.stalled > limit+1:
		s.Abort(late("a large message has made no progress"))
	case l.silent == limit/4+1: // early, since only what is left of the timeout covers a pause of the peer
		s.Receiver.inbox.Shrink()
		s.Buffers.cache.Drop()
		link.Shrink()
		s.Sender.mark()
	}
}
