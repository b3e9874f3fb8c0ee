package channel

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/reactor"
)

// A shard is one reactor with the devices and memory of its connections.
type shard struct {
	ep      *Endpoint
	index   int
	reactor *reactor.Reactor
	// plain holds what needs no registration, and what the pinned pools have no room for.
	plain  *mem.Pool
	survey *fabric.Survey

	mu      sync.Mutex // may be held across calls into a driver, so never taken by the reactor
	cards   map[*card]struct{}
	past    DeviceStats // of the cards that were closed
	orphans []*mem.Pool // theirs too, while the user holds buffers from them
}

func newShard(ep *Endpoint, index int) (*shard, error) {
	r, err := reactor.New()
	if err != nil {
		return nil, err
	}
	plain := mem.NewPool(mem.PoolConfig{Access: driver.AccessLocalWrite})
	s := &shard{ep: ep, index: index, reactor: r, plain: plain, cards: map[*card]struct{}{}}
	s.survey = fabric.NewSurvey(rdmaDevices{s}, diagnose.Explain)
	return s, nil
}

func (s *shard) driverFor(transport Transport) driver.Driver {
	hooks := &s.ep.settings.hooks
	switch {
	case transport != RDMA:
		return soft.Driver{Options: soft.Options{NoListen: transport == TCP, Faults: hooks.Faults}}
	case hooks.RDMA != nil:
		return hooks.RDMA
	}
	return ibverbs.Driver{}
}

// acquire returns a working card, which the caller releases. One that has failed is replaced.
func (s *shard) acquire(transport Transport, name string) (*card, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.cards {
		if c.transport == transport && c.name == name && c.failure() == nil {
			c.users.Add(1)
			return c, nil
		}
	}
	s.reapLocked() // their pinned memory may be needed
	c, err := openCard(s, transport, name)
	if err != nil {
		return nil, err
	}
	s.cards[c] = struct{}{}
	c.users.Add(1)
	return c, nil
}

// reap closes the cards that have failed and that nothing uses any more.
func (s *shard) reap() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reapLocked()
}

func (s *shard) reapLocked() {
	for c := range s.cards {
		if c.failure() != nil && c.users.Load() == 0 {
			if err := s.closeCard(c); err != nil {
				s.ep.settings.Logger.Warn("verbena: a failed device did not close", "device", c.name, "error", err)
			}
		}
	}
}

func (s *shard) closeCard(c *card) error {
	delete(s.cards, c)
	s.past.add(c.counters())
	err := c.close()
	if c.pinned != nil {
		s.orphans = append(s.orphans, c.pinned)
	}
	s.orphans = slices.DeleteFunc(s.orphans, func(p *mem.Pool) bool { return p.Stats().Mapped == 0 })
	return err
}

// eachCard calls visit with each card that is in working order, which stays open meanwhile.
func (s *shard) eachCard(visit func(*card)) {
	s.mu.Lock()
	cards := slices.Collect(maps.Keys(s.cards))
	for _, c := range cards {
		c.users.Add(1)
	}
	s.mu.Unlock()
	for _, c := range cards {
		if c.ready.Load() && c.failure() == nil {
			visit(c)
		}
		c.release()
	}
}

// checkRDMA says why the best RDMA device cannot carry a connection.
func (s *shard) checkRDMA() error {
	candidates, err := s.survey.Candidates(s.ep.settings.selectors, netip.Addr{})
	if err != nil {
		return err
	}
	c, err := s.acquire(RDMA, candidates[0].Device)
	if err != nil {
		return err
	}
	defer c.release()
	return c.equip()
}

func (s *shard) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	for c := range s.cards {
		err = errors.Join(err, s.closeCard(c))
	}
	return errors.Join(err, s.plain.Close(), s.reactor.Close())
}
