// Package hooks lets this module's tests, and package verbenatest, replace what an endpoint runs on.
package hooks

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Set holds replacements. Each zero field leaves the real thing.
type Set struct {
	// Faults acts on the devices under the shm and tcp transports.
	Faults *soft.Faults
	// RDMA stands in for libibverbs.
	RDMA driver.Driver
	// WrapPD stands between the endpoint and each protection domain, on any transport.
	WrapPD func(driver.PD) driver.PD
	// Host is added to the host's identity, so that endpoints seem to be on different hosts.
	Host string
	// Start is where frame numbers and credit begin, in place of a random number.
	Start uint32
	// MaxVersion is the newest version of the protocol that the endpoint speaks.
	MaxVersion wire.Version
}

// A Slot keeps a Set in the struct that embeds it, and adds nothing to that struct's API.
type Slot struct{ set Set }

func (s *Slot) slot() *Slot { return s }

// Of returns the Set in a struct that embeds a Slot.
func Of(owner interface{ slot() *Slot }) *Set { return &owner.slot().set }
