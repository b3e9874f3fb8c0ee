// Package hooks lets this module's tests, and package verbenatest, replace what an endpoint runs on.
package hooks

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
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
	// SoftDevice has the soft device carry shm and tcp, as it does for a peer of version 1.
	SoftDevice bool
	// WrapHandler stands between each link and its session.
	WrapHandler func(transport.Parts, transport.Handler) transport.Handler
	// Host is added to the host's identity, so that endpoints seem to be on different hosts.
	Host string
	// Start is where frame numbers and credit begin, in place of a random number.
	Start uint32
	// MaxVersion is the newest version of the protocol that the endpoint speaks.
	MaxVersion wire.Version
}

// NeedsSoftDevice reports whether shm and tcp must run on that device for the replacements to take effect.
func (s *Set) NeedsSoftDevice() bool { return s.SoftDevice || s.Faults != nil || s.WrapPD != nil }

// A Slot keeps a Set in the struct that embeds it, and adds nothing to that struct's API.
type Slot struct{ set Set }

func (s *Slot) slot() *Slot { return s }

// Of returns the Set in a struct that embeds a Slot.
func Of(owner interface{ slot() *Slot }) *Set { return &owner.slot().set }
