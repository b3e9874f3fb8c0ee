//go:build linux

package shm

import (
	"errors"
	"math"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// limits let a credit window grow until it covers the time that a sleeping end takes to wake.
var limits = transport.Limits{Window: 4 << 20, Frames: math.MaxInt, Growth: 64 << 20}

// coalescing spares a burst of short messages the cache misses of a record each.
var coalescing = packet.Coalescing{Writes: 64, Within: 64 * time.Microsecond, Bytes: 7 << 10}

// A Link is one connection on a peer's rings. The handshake takes it through these steps:
//
//	Shard.Dial or Shard.Accept -> Start -> TakeSocket
type Link struct {
	packet.Link
	peer   *peer
	id     uint32
	join   wire.Join
	medium medium

	established atomic.Bool // the handshake has succeeded
	lifeline    socket.Lifeline
}

func newLink(p *peer, id uint32, stream bool) *Link {
	l := &Link{peer: p, id: id}
	l.medium = medium{Outbox: &l.Outbox, link: l}
	l.Outbox.FinsReachAtOnce = true
	l.Init(&p.shard.Shard, &l.medium, &p.out.mu, limits, coalescing.Unless(stream))
	return l
}

// Join is what the client of a link tells the server.
func (l *Link) Join() *wire.Join { return &l.join }

// Parts is the link as the protocol sees it.
func (l *Link) Parts() transport.Parts {
	parts := l.Link.Parts()
	if a := l.peer.out.arena; a != nil {
		parts.Lender, parts.Memory = a, lendableMemory{l.peer.shard.Memory, a}
	}
	return parts
}

// lendableMemory allocates from the peer's arena while that has room.
type lendableMemory struct {
	*packet.Memory
	arena *arena
}

func (m lendableMemory) Alloc(n int) (*mem.Block, error) {
	if block := m.arena.AllocLendable(n); block != nil {
		return block, nil
	}
	return m.Memory.Alloc(n)
}

// Start has the link call handler, which ends it with Abort even if Start fails.
func (l *Link) Start(handler transport.Handler) error {
	l.SetHandler(handler)
	queue := l.peer.shard.Queue
	queue.Lock()
	defer queue.Unlock()
	return l.peer.in.add(l)
}

// TakeSocket gives the link the handshake's connection, even if it fails. It is no error if the link has
// ended already: its user will learn why.
func (l *Link) TakeSocket(conn net.Conn) error {
	l.established.Store(true)
	return l.lifeline.Watch(conn, l.peer.shard.config.Reactor, func() { l.Abort(transport.Departed, transport.ErrPeerLost) })
}

// A medium is a link's packet.Medium. The send lock guards it.
type medium struct {
	*packet.Outbox
	link    *Link
	waiting bool // for its turn at the ring
	next    *medium
}

// Push implements transport.Link.
func (m *medium) Push(urgency transport.Urgency) (poll bool) {
	if m.StillHolds(urgency) || !m.Pending() {
		return false
	}
	if m.OnlyCloseLeft() && m.link.peer.out.pushClose(m) || m.waiting {
		return false
	}
	if held, began := m.Hold(urgency); held {
		return began
	}
	return m.link.peer.out.push(m)
}

// Detach implements packet.Medium.
func (m *medium) Detach() {
	p := m.link.peer
	p.shard.Queue.Lock()
	defer p.shard.Queue.Unlock()
	p.receive(ringSize/recordAlign, ringSize)
	p.shard.Parser.Flush()
	p.in.remove(m.link)
}

// Close implements packet.Medium.
func (m *medium) Close() error {
	l := m.link
	l.peer.shard.peers.release(l.peer, l.established.Load() && !errors.Is(l.Cause(), syscall.ETIMEDOUT))
	return l.lifeline.Close()
}
