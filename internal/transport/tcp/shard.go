//go:build linux

package tcp

import (
	"errors"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
)

// readyPerPoll is how many sockets one poll serves. Epoll takes them in turn.
const readyPerPoll = 16

// A Shard serves the links of one reactor.
type Shard struct {
	packet.Shard
	sockets *epoll.Set
	// gate holds only sockets, and reports it once for each arming. So a poller that leaves the queue
	// unarmed is not joined by the reactor.
	gate      *epoll.Set
	lastToken atomic.Uint64

	// Guarded by the poll lock.
	links  map[uint64]*Link // that have a socket to read
	reader reader
}

// Open returns a shard with no links.
func Open(config packet.Config) (_ *Shard, err error) {
	s := &Shard{links: map[uint64]*Link{}}
	s.reader.parser = &s.Parser
	defer func() {
		if err != nil {
			err = errors.Join(err, s.closeDescriptors())
		}
	}()
	if s.sockets, err = epoll.New(); err != nil {
		return nil, err
	}
	if s.gate, err = epoll.New(); err != nil {
		return nil, err
	}
	if err := s.gate.Add(s.sockets.FD(), epoll.OneShot, 0); err != nil {
		return nil, err
	}
	if err := s.Open(config, (*source)(s)); err != nil {
		return nil, err
	}
	return s, nil
}

// Close waits until every link has been torn down, and frees the rest.
func (s *Shard) Close() error { return errors.Join(s.Shard.Close(), s.closeDescriptors()) }

func (s *Shard) closeDescriptors() (err error) {
	for _, set := range [...]*epoll.Set{s.gate, s.sockets} {
		if set != nil {
			err = errors.Join(err, set.Close())
		}
	}
	return err
}

// source keeps the methods of packet.Source apart from those of a Shard.
type source Shard

func (s *source) FD() int { return s.gate.FD() }

func (s *source) Events() (bool, error) {
	var ready [1]epoll.Ready
	n, err := s.gate.Poll(ready[:])
	return n > 0, err
}

func (s *source) Arm() error { return s.gate.Modify(s.sockets.FD(), epoll.Readable|epoll.OneShot, 0) }

func (s *source) Poll() (busy bool, err error) {
	var ready [readyPerPoll]epoll.Ready
	n, err := s.sockets.Poll(ready[:])
	for _, event := range ready[:n] {
		if l := s.links[event.Token]; l != nil {
			busy = l.serve(event.Events) || busy
		}
	}
	return busy || n == len(ready), err
}

func (s *source) Fail(err error) {
	for _, l := range s.links {
		l.Abort(transport.Refused, err)
	}
}
