//go:build linux

package shm

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/transport"
)

const (
	// While more than alwaysHot peers are hot, one goes cold after coldAfter polls that found nothing of it.
	alwaysHot, coldAfter = 8, 256
	// lookEvery is how many polls share one look at the doorbells of the cold peers.
	lookEvery = 256
)

// attention is how closely a peer is watched. Polls read the rings of hot peers only, so idle ones cost
// nothing. A cold peer has asked for the doorbell, and so has a hot one after Arm.
type attention struct {
	hot  bool
	idle int // polls
}

// A source watches the peers of a shard. It implements packet.Source, and the poll lock guards it.
//
// Only Events takes a ring off a socket. Until then the epoll set stays readable, so a doorbell that a
// spinner has seen still ends the queue's arming.
type source struct {
	shard     *Shard
	doorbells *epoll.Set
	peers     map[uint64]*peer
	hot       []*peer
	lastToken uint64
	polls     uint
}

// add has the source watch a new peer. It takes the poll lock.
func (s *source) add(p *peer) error {
	s.shard.Queue.Lock()
	defer s.shard.Queue.Unlock()
	s.lastToken++
	p.token = s.lastToken
	p.in.ring.control.asleep.Store(1)
	if err := s.doorbells.Add(p.bell.socket, epoll.Readable, p.token); err != nil {
		return err
	}
	s.peers[p.token] = p
	if !s.shard.config.Waiting.Spins() {
		p.bell.joinNetpoller()
	}
	s.warm(p)
	return nil
}

// remove undoes add, unless that has been done.
func (s *source) remove(p *peer) {
	if s.peers[p.token] == p {
		delete(s.peers, p.token)
		s.hot = slices.DeleteFunc(s.hot, func(other *peer) bool { return other == p })
		_ = s.doorbells.Remove(p.bell.socket) // cannot fail for a member
	}
}

func (s *source) warm(p *peer) {
	if p.attention.idle = 0; !p.attention.hot {
		p.attention.hot, s.hot = true, append(s.hot, p)
	}
}

func (s *source) FD() int { return s.doorbells.FD() }

func (s *source) Events() (raised bool, err error) {
	var ready [epoll.MaxReady]epoll.Ready
	n, err := s.doorbells.Poll(ready[:])
	if n == 0 {
		return false, err
	}
	s.shard.Queue.Lock()
	defer s.shard.Queue.Unlock()
	for _, event := range ready[:n] {
		switch p := s.peers[event.Token]; {
		case p == nil:
		case p.bell.answer():
			s.warm(p)
		default:
			p.hungUp()
			s.remove(p)
		}
	}
	return true, nil
}

func (s *source) Arm() error {
	for _, p := range s.hot {
		askForDoorbell(p)
	}
	return nil
}

func askForDoorbell(p *peer) {
	if asleep := &p.in.ring.control.asleep; asleep.Load() == 0 {
		asleep.Store(1)
	}
}

func (s *source) Poll() (busy bool, err error) {
	if s.polls++; s.polls%lookEvery == 0 && len(s.hot) < len(s.peers) {
		err = s.warmRinging()
	}
	for i := 0; i < len(s.hot); i++ {
		p := s.hot[i]
		if p.in.ring.empty() && !p.out.backlog.Load() && len(s.hot) <= alwaysHot {
			continue
		}
		cooling := p.attention.idle >= coldAfter && len(s.hot) > alwaysHot
		if cooling {
			askForDoorbell(p) // before the last look
		}
		before := p.in.ring.position
		records := p.receive(completion.PollBatch, turnBytes)
		wrote := p.out.backlog.Load() && p.out.serve()
		busy = busy || wrote || records == completion.PollBatch || p.in.ring.position-before >= maxRecord
		switch {
		case records > 0 || wrote:
			p.attention.idle = 0
		case cooling:
			last := len(s.hot) - 1
			p.attention.hot, s.hot[i], s.hot[last], s.hot = false, s.hot[last], nil, s.hot[:last]
			i--
		default:
			p.attention.idle++
		}
	}
	return busy, err
}

// warmRinging saves a spinner the wait for the reactor.
func (s *source) warmRinging() error {
	var ready [epoll.MaxReady]epoll.Ready
	n, err := s.doorbells.Poll(ready[:])
	for _, event := range ready[:n] {
		if p := s.peers[event.Token]; p != nil {
			s.warm(p)
		}
	}
	return err
}

func (s *source) Fail(err error) {
	for _, p := range s.peers {
		p.in.end(transport.Refused, err)
	}
}
