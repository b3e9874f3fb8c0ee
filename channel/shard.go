package channel

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

// A shard is one reactor with the devices and memory of its connections.
type shard struct {
	ep      *Endpoint
	index   int
	reactor *reactor.Reactor
	// plain holds what needs no registration, and what the pinned pools have no room for.
	plain  *mem.Pool
	survey survey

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
	return &shard{ep: ep, index: index, reactor: r, plain: plain, cards: map[*card]struct{}{}}, nil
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

// A survey is the latest listing of RDMA addresses.
type survey struct {
	mu        sync.Mutex
	started   time.Time
	selectors []fabric.Selector
	local     netip.Addr
	found     []fabric.Candidate
	err       error
}

// candidates lists the RDMA addresses that could serve a socket whose address is local. The list is
// never older than the call, but a burst of handshakes shares one, so the caller must not change it.
func (s *shard) candidates(selectors []fabric.Selector, local netip.Addr) ([]fabric.Candidate, error) {
	asked, last := time.Now(), &s.survey
	last.mu.Lock()
	defer last.mu.Unlock()
	if !last.started.After(asked) || last.local != local || !slices.Equal(last.selectors, selectors) {
		last.started, last.selectors, last.local = time.Now(), selectors, local
		last.found, last.err = s.listCandidates(selectors, local)
	}
	return last.found, last.err
}

func (s *shard) listCandidates(selectors []fabric.Selector, local netip.Addr) ([]fabric.Candidate, error) {
	present, err := s.driverFor(RDMA).List()
	if err == nil && len(present) == 0 {
		err = driver.ErrNoDevice
	}
	if err != nil {
		return nil, diagnose.Explain(err)
	}
	if present, err = fabric.Select(present, selectors); err != nil {
		return nil, diagnose.Explain(err)
	}
	var all []fabric.Candidate
	var failures error
	for _, name := range present {
		found, err := s.candidatesOf(name, selectors, local)
		all = append(all, found...)
		if err != nil {
			failures = errors.Join(failures, diagnose.Explain(err))
		}
	}
	if len(all) == 0 {
		return nil, failures
	}
	return fabric.Best(all, wire.MaxCandidates), nil
}

func (s *shard) candidatesOf(name string, selectors []fabric.Selector, local netip.Addr) ([]fabric.Candidate, error) {
	c, err := s.acquire(RDMA, name)
	if err != nil {
		return nil, err
	}
	defer c.release()
	return fabric.Candidates(c.device, selectors, local)
}

// checkRDMA says why the best RDMA device cannot carry a connection.
func (s *shard) checkRDMA() error {
	candidates, err := s.candidates(s.ep.settings.selectors, netip.Addr{})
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
