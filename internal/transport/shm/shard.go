//go:build linux

package shm

import (
	"cmp"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Shard serves the links of one reactor.
type Shard struct {
	packet.Shard
	config   packet.Config
	budget   budget
	source   source
	disposal disposal
	peers    directory
}

// Open returns a shard with no peers. MaxLent bounds the memory of its arenas, and is zero for the default.
func Open(config packet.Config, policy Policy, maxLent int) (*Shard, error) {
	doorbells, err := epoll.New()
	if err != nil {
		return nil, err
	}
	s := &Shard{config: config}
	s.budget.limit = cmp.Or(maxLent, arenaSpan)
	s.source = source{shard: s, doorbells: doorbells, peers: map[uint64]*peer{}}
	s.peers = directory{
		shard: s, reception: reception{policy: policy, disposal: &s.disposal},
		all: map[*peer]struct{}{}, servers: map[place]*peer{}, clients: map[uint64]*peer{}, refusals: map[uint64]error{},
	}
	if err := s.Open(config, &s.source); err != nil {
		return nil, errors.Join(err, doorbells.Close())
	}
	return s, nil
}

// Listen returns what a server's hello says for clients to find the shard.
func (s *Shard) Listen() (meeting []byte, err error) {
	at, err := s.peers.listen()
	return at[:], err
}

// Dial returns the client's end of a link, from the server's meeting and nonce. The caller must call Start.
func (s *Shard) Dial(meeting, nonce []byte, stream bool) (*Link, error) {
	if len(meeting) != placeSize {
		return nil, wire.Violation("its hello does not say where to share memory")
	}
	return s.peers.dial(place(meeting), nonce, stream)
}

// Accept returns the server's end of a link, from the client's Join and our nonce. The caller must call Start.
func (s *Shard) Accept(join *wire.Join, nonce []byte, stream bool) (*Link, error) {
	return s.peers.accept(join, nonce, stream)
}

// Tidy gives back what has been idle for a while. Call it every second or two.
func (s *Shard) Tidy() {
	s.peers.tidy(time.Now())
	s.Shard.Tidy()
}

// AddStats adds the shard's work and memory. It also works after Close.
func (s *Shard) AddStats(counters *transport.Counters, usage *transport.Usage) {
	s.Shard.AddStats(counters, usage)
	s.peers.addStats(counters, usage)
}

// Close waits until every link has been torn down, and frees the rest.
func (s *Shard) Close() error {
	err := s.Shard.Close()
	s.peers.close()
	s.disposal.wait()
	return errors.Join(err, s.source.doorbells.Close())
}
