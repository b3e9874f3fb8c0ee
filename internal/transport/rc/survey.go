package rc

import (
	"errors"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Candidates lists the RDMA addresses that could serve a socket whose own address is local. It first
// handles the async events that the reactor has not reached, so that a handshake right after an
// address has changed does not get the list from before.
func (s *Shard) Candidates(selectors []fabric.Selector, local netip.Addr) ([]fabric.Candidate, error) {
	for c := range s.workingContexts {
		if c.transport == wire.RDMA {
			c.events.Read()
		}
	}
	return s.survey.Candidates(selectors, local)
}

// InvalidateCandidates has the next call of Candidates query the devices again.
func (s *Shard) InvalidateCandidates() { s.survey.Invalidate() }

// CheckNIC says why no RDMA device can carry a connection.
func (s *Shard) CheckNIC(selectors []fabric.Selector) error {
	candidates, err := s.Candidates(selectors, netip.Addr{})
	tried := map[string]bool{}
	for _, candidate := range candidates {
		if tried[candidate.Device] {
			continue
		}
		refusal := s.initNIC(candidate)
		if refusal == nil {
			return nil
		}
		tried[candidate.Device], err = true, errors.Join(err, refusal)
	}
	return err
}

func (s *Shard) initNIC(address fabric.Candidate) error {
	c, err := s.acquire(wire.RDMA, address.Device)
	if err != nil {
		return err
	}
	defer c.release()
	return c.init(address)
}

// nics lends a shard's RDMA devices to its survey.
type nics struct{ shard *Shard }

func (n nics) List() ([]string, error) { return n.shard.owner.driverFor(wire.RDMA).List() }

func (n nics) Borrow(name string) (driver.Device, func(), error) {
	c, err := n.shard.acquire(wire.RDMA, name)
	if err != nil {
		return nil, nil, err
	}
	return c.device, c.release, nil
}
