//go:build linux

package shm

import (
	"cmp"
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// A segment without links is kept for the next dial. The client gives it up well before the server
	// does, so it never asks to join one that has gone.
	clientKeeps, serverKeeps = 4 * time.Second, 16 * time.Second
	// maxRefusals bounds the reasons that wait for their visitors' handshakes.
	maxRefusals = 256
)

var errNoSegment = errors.New("the client's shared memory has not arrived")

// A directory holds a shard's peers, and decides how long each lasts. Its lock is held across system
// calls, and is taken before the poll lock.
type directory struct {
	shard *Shard

	mu        sync.Mutex
	reception reception
	all       map[*peer]struct{}
	servers   map[place]*peer
	clients   map[uint64]*peer // by segment
	refusals  map[uint64]error // by segment
	closed    []*peer          // whose arenas the user still holds buffers from
	misses    uint64           // of the peers that were closed
}

// A directoryEntry is what the directory knows of a peer.
type directoryEntry struct {
	side      side // ours
	secret    secret
	inode     uint64
	place     place // of a server
	links     int
	lastID    uint32
	idleSince time.Time
}

// listen returns the place where clients can meet the shard.
func (d *directory) listen() (place, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := d.reception.open()
	return d.reception.place, err
}

// dial returns a new link to the server at a place, on the segment that we share with it already if there is one.
func (d *directory) dial(at place, nonce []byte, stream bool) (*Link, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := d.servers[at]
	if p == nil || p.expired(time.Now()) {
		m, err := d.reception.policy.visit(at, &d.shard.disposal)
		if err == nil {
			p, err = d.add(clientSide, m)
		}
		if err != nil {
			return nil, err
		}
		p.entry.place, d.servers[at] = at, p
	}
	e := &p.entry
	e.links++
	e.lastID++
	l := newLink(p, e.lastID, stream)
	l.join = wire.Join{Segment: e.secret.segmentID(), Conn: l.id, Proof: e.secret.proof(e.inode, l.id, nonce)}
	return l, nil
}

// accept returns the server's end of a link.
func (d *directory) accept(join *wire.Join, nonce []byte, stream bool) (*Link, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var err error
	if d.clients[join.Segment] == nil {
		err = d.reception.collect(d.met)
	}
	p := d.clients[join.Segment]
	if p == nil {
		defer delete(d.refusals, join.Segment)
		return nil, cmp.Or(d.refusals[join.Segment], err, errNoSegment)
	}
	if subtle.ConstantTimeCompare(join.Proof, p.entry.secret.proof(p.entry.inode, join.Conn, nonce)) != 1 {
		return nil, wire.Violation("it asked to join shared memory that is not its own")
	}
	p.entry.links++
	return newLink(p, join.Conn, stream), nil
}

// met takes a visitor's segment, or else keeps the reason for its handshake.
func (d *directory) met(m meeting, err error) {
	id := m.secret.segmentID()
	if err == nil {
		var p *peer
		if p, err = d.add(serverSide, m); err == nil {
			d.clients[id] = p
			return
		}
	}
	if len(d.refusals) == maxRefusals {
		clear(d.refusals)
	}
	d.refusals[id] = err
}

// add takes the meeting, even if it fails.
func (d *directory) add(us side, m meeting) (*peer, error) {
	p := newPeer(d.shard, us, m.segment, m.socket)
	p.entry = directoryEntry{side: us, secret: m.secret, inode: m.segment.inode, idleSince: time.Now()}
	if err := d.shard.source.add(p); err != nil {
		return nil, errors.Join(fmt.Errorf("watch the peer's doorbell: %w", err), p.close())
	}
	d.all[p] = struct{}{}
	return p, nil
}

// release notes the end of a link. With its last link, a peer is closed if it has gone. So is a server that
// has refused that link or let it time out, since the next dial had better start afresh.
func (d *directory) release(p *peer, healthy bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := &p.entry
	if e.links--; e.links > 0 {
		return
	}
	if e.idleSince = time.Now(); !healthy && e.side == clientSide || p.bell.closed() {
		d.remove(p)
	}
}

// expired reports whether a peer should get no more links.
func (p *peer) expired(now time.Time) bool {
	e, keeps := &p.entry, serverKeeps
	if e.side == clientSide {
		keeps = clientKeeps
	}
	return e.links == 0 && now.Sub(e.idleSince) > keeps || p.bell.closed()
}

// remove closes a peer that has no links.
func (d *directory) remove(p *peer) {
	delete(d.all, p)
	if e := &p.entry; d.servers[e.place] == p {
		delete(d.servers, e.place)
	} else if id := e.secret.segmentID(); d.clients[id] == p {
		delete(d.clients, id)
	}
	d.shard.Queue.Lock()
	d.shard.source.remove(p)
	d.shard.Queue.Unlock()
	d.shard.config.Report(p.close())
	if p.out.arena != nil {
		d.misses += p.out.arena.misses.Load()
		d.closed = append(d.closed, p)
	}
	d.forgetClosed()
}

func (d *directory) forgetClosed() {
	d.closed = slices.DeleteFunc(d.closed, func(p *peer) bool {
		var usage transport.Usage
		p.addUsage(&usage)
		return usage.Mapped == 0
	})
}

// tidy closes the peers that have expired by now, and has the others give back what is idle.
func (d *directory) tidy(now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	_ = d.reception.collect(d.met) // a handshake that needs a visitor reports the error
	for p := range d.all {
		if p.entry.links == 0 && p.expired(now) {
			d.remove(p)
		} else {
			d.shard.config.Report(p.tidy())
		}
	}
	d.forgetClosed()
}

func (d *directory) addStats(counters *transport.Counters, usage *transport.Usage) {
	d.mu.Lock()
	defer d.mu.Unlock()
	counters.PoolMisses += d.misses
	for p := range d.all {
		if p.addUsage(usage); p.out.arena != nil {
			counters.PoolMisses += p.out.arena.misses.Load()
		}
	}
	for _, p := range d.closed {
		p.addUsage(usage)
	}
}

// close is called once no link is left.
func (d *directory) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for p := range d.all {
		d.remove(p)
	}
	d.reception.close()
}
