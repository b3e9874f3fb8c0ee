//go:build linux

package shm

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/socket"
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

	attention attention      // guarded by the poll lock
	entry     directoryEntry // guarded by the directory's lock
}

// newPeer takes a segment and the socket that it came by.
func newPeer(s *Shard, us side, segment segment, socket int) *peer {
	p := &peer{shard: s, rings: segment.rings}
	ours, theirs := segment.ringOf(us), segment.ringOf(1-us)
	p.bell = doorbell{socket: socket, asleep: &ours.control.asleep}
	p.out.ring.ring, p.out.bell, p.out.queue = ours, &p.bell, s.Queue
	p.in = inflow{ring: ringReader{ring: theirs}, parser: &s.Parser, links: map[uint32]*Link{}}
	if segment.ours != nil {
		p.out.arena = newArena(segment.ours, &s.budget, p.fail)
		returns, lent := splitArena(segment.theirs)
		p.in.borrower = mem.NewBorrower(lent, returns.giveBack, func() { unmap(segment.theirs) })
	}
	return p
}

// receive reads the ring under the poll lock, and returns how many records it found.
func (p *peer) receive(records int, bytes uint32) int {
	n, err := p.in.read(records, bytes)
	if err != nil {
		p.in.end(transport.Definite, err)
		p.bell.hangUp()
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
	p.bell.hangUp()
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

// close is called once no link is left, and no poll can reach the peer.
func (p *peer) close() (err error) {
	p.out.mu.Lock()
	p.out.setBacklog(false)
	p.out.mu.Unlock()
	if p.out.arena != nil {
		err = p.out.arena.close()
		p.in.borrower.Close()
	}
	unmap(p.rings)
	return errors.Join(err, p.bell.close())
}

// A doorbell is a byte on the socket that the segment came by. Unlike an eventfd, a socket wakes its reader
// on the waker's core. Its end tells that the peer has gone.
type doorbell struct {
	socket int
	file   *os.File       // owns the socket after joinNetpoller
	asleep *atomic.Uint32 // the peer's
}

// joinNetpoller has a ring wake Go's poller directly, although nobody reads the socket through that. The
// kernel's hint to wake on the waker's core does not pass through nested epoll sets. That hint is for
// processes that never spin: two that spin had better not share a core.
func (b *doorbell) joinNetpoller() { b.file = os.NewFile(uintptr(b.socket), "verbena doorbell") }

func (b *doorbell) close() error {
	b.hangUp() // a child between fork and exec holds the socket open
	if b.file != nil {
		return b.file.Close()
	}
	return unix.Close(b.socket)
}

// ring wakes the peer, if it has asked for that.
func (b *doorbell) ring() {
	if b.asleep.Load() != 0 && b.asleep.Swap(0) != 0 {
		var bell [1]byte
		// A socket that is full has been rung already, and the poller finds one that is closed.
		_, _ = socket.Send(b.socket, bell[:])
	}
}

// answer takes the peer's rings off the socket, and reports whether it is still open.
func (b *doorbell) answer() (open bool) {
	var bells [16]byte
	n, errno := socket.Receive(b.socket, bells[:])
	return errno == syscall.EAGAIN || errno == 0 && n > 0
}

// closed reports whether either end has hung up, without taking a ring.
func (b *doorbell) closed() bool {
	socket := []unix.PollFd{{Fd: int32(b.socket), Events: unix.POLLRDHUP}}
	n, _ := unix.Poll(socket, 0) // an interruption finds nothing
	return n > 0
}

func (b *doorbell) hangUp() { _ = unix.Shutdown(b.socket, unix.SHUT_RDWR) } // the peer may have done so
