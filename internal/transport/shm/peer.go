//go:build linux

package shm

import (
	"errors"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A peer is a segment that we share with one shard of another endpoint, and the links on it.
type peer struct {
	shard *Shard
	token uint64 // in the shard's epoll set
	rings []byte
	bell  doorbell
	out   outflow
	in    inflow
	fault atomic.Pointer[error] // a broken rule that was found away from the poll lock
	left  atomic.Bool           // we have hung up

	attention attention      // guarded by the poll lock
	entry     directoryEntry // guarded by the directory's lock
}

// newPeer takes a segment and the socket that it came by.
func newPeer(s *Shard, us side, segment segment, socket int) *peer {
	p := &peer{shard: s, rings: segment.rings}
	ours, theirs := segment.ringOf(us), segment.ringOf(1-us)
	p.bell = doorbell{socket: socket, asleep: &ours.control.asleep, stranger: segment.ours == nil}
	p.out.ring.ring, p.out.bell, p.out.queue = ours, &p.bell, s.Queue
	p.in = inflow{ring: ringReader{ring: theirs}, parser: &s.Parser, links: map[uint32]*Link{}}
	if segment.ours != nil {
		p.out.arena = newArena(segment.ours, &s.budget, p.fail)
		_, lent := splitArena(segment.theirs)
		p.in.borrower = mem.NewBorrower(lent, peersArena(segment.theirs))
	}
	return p
}

// receive reads the ring under the poll lock, and returns how many records it found.
func (p *peer) receive(records int, bytes uint32) int {
	n, err := p.in.read(records, bytes)
	if err != nil {
		p.in.end(transport.Definite, err)
		p.hangUp(keepsItsArena | keepsLoans)
	}
	if n > 0 && p.in.ring.control.wantsRoom.Load() != 0 {
		p.in.ring.release(true)
		p.bell.ring()
	}
	return n
}

// fail ends the peer from under any lock. The poller hears of it as a hang-up.
func (p *peer) fail(err error) {
	p.fault.CompareAndSwap(nil, &err)
	p.hangUp(keepsItsArena | keepsLoans)
}

// hungUp delivers what the ring still holds, and ends every link. It needs the poll lock.
func (p *peer) hungUp() {
	p.receive(ringSize/recordAlign, ringSize)
	p.in.parser.Flush()
	if fault := p.fault.Load(); fault != nil {
		p.in.end(transport.Definite, *fault)
	}
	p.in.end(transport.Departed, transport.ErrPeerLost)
}

// tidy gives back the memory that a busy spell left behind.
func (p *peer) tidy() error {
	p.shard.Queue.Lock()
	p.in.ring.release(true)
	p.shard.Queue.Unlock()
	p.out.mu.Lock()
	err := p.out.ring.tidy()
	p.out.mu.Unlock()
	if p.out.arena != nil {
		err = errors.Join(err, p.out.arena.tidy())
	}
	return err
}

// addUsage counts the arenas, which may outlive the peer.
func (p *peer) addUsage(usage *transport.Usage) {
	if p.out.arena != nil {
		usage.AddPool(p.out.arena.stats())
		usage.AddPool(p.in.borrower.Stats())
	}
}

// hangUp tells the peer what we go on using, and that nothing more will come.
func (p *peer) hangUp(keeps uint32) {
	p.left.Store(true)
	p.out.ring.control.keeps.Store(keeps)
	p.bell.hangUp()
}

// close is called once no link is left, and no poll can reach the peer.
func (p *peer) close() (err error) {
	p.out.mu.Lock()
	p.out.setBacklog(false)
	p.out.mu.Unlock()
	var keeps uint32
	if p.out.arena != nil {
		keeps, err = p.closeArenas()
	}
	p.hangUp(keeps) // closing would not do, since a child between fork and exec holds the socket open
	unmap(p.rings)
	if p.bell.stranger {
		p.shard.disposal.add(p.bell.close)
	} else {
		p.bell.close()
	}
	return err
}

func (p *peer) closeArenas() (keeps uint32, err error) {
	peerKeeps := keepsItsArena | keepsLoans
	if !p.left.Load() && p.bell.closed() {
		peerKeeps = p.in.ring.control.keeps.Load()
	}
	held, err := p.out.arena.close(peerKeeps&keepsLoans != 0)
	if held {
		keeps |= keepsItsArena
	}
	if p.in.borrower.Close(peerKeeps&keepsItsArena == 0); p.in.borrower.Stats().Blocks > 0 {
		keeps |= keepsLoans
	}
	return keeps, err
}
