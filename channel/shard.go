package channel

import (
	"errors"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/transport/shm"
	"github.com/verbena-rdma/verbena/internal/transport/tcp"
	"github.com/verbena-rdma/verbena/reactor"
)

// A shard is a reactor, and each transport's part that it serves.
type shard struct {
	settings *settings
	native   packet.Config
	rc       *rc.Shard

	// A native transport is opened when a connection first needs it.
	mu     sync.Mutex
	shm    *shm.Shard
	tcp    *tcp.Shard
	opened []nativeShard
}

// A nativeShard is what the shm and tcp transports have in common.
type nativeShard interface {
	CatchUp()
	Tidy()
	AddStats(*transport.Counters, *transport.Usage)
	Close() error
}

func (ep *Endpoint) newShard() (*shard, error) {
	r, err := reactor.New()
	if err != nil {
		return nil, err
	}
	native := packet.Config{Reactor: r, Waiting: ep.settings.waiting(), Report: ep.failures.add}
	return &shard{settings: ep.settings, native: native, rc: ep.rc.NewShard(r)}, nil
}

func (s *shard) openSHM() (_ *shm.Shard, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shm == nil {
		if s.shm, err = shm.Open(s.native, s.settings.sharing, s.settings.MaxPinned); err == nil {
			s.opened = append(s.opened, s.shm)
		}
	}
	return s.shm, err
}

func (s *shard) openTCP() (_ *tcp.Shard, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tcp == nil {
		if s.tcp, err = tcp.Open(s.native); err == nil {
			s.opened = append(s.opened, s.tcp)
		}
	}
	return s.tcp, err
}

func (s *shard) natives() []nativeShard {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.opened)
}

// catchUp delivers what has been left waiting, before a timer judges a peer silent.
func (s *shard) catchUp() {
	s.rc.CatchUp()
	for _, native := range s.natives() {
		native.CatchUp()
	}
}

// tidy gives back what has been idle since its last call.
func (s *shard) tidy() {
	s.rc.Tidy()
	for _, native := range s.natives() {
		native.Tidy()
	}
}

// close is called once every link has been aborted.
func (s *shard) close() error {
	err := s.rc.Close()
	for _, native := range s.natives() {
		err = errors.Join(err, native.Close())
	}
	return errors.Join(err, s.native.Reactor.Close())
}
