package mem

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// An owner takes back a block whose last reference has gone.
type owner interface{ reclaim(*Block) }

// A Chunk is the unit of mapping and of registration.
type Chunk struct {
	data   []byte
	access driver.Access
	owner  owner
	// borrowed memory is the user's. It is outside any budget, and a refusal to register it is
	// remembered, since trying again could take seconds.
	borrowed bool

	registrations atomic.Pointer[[]Registration] // replaced, never changed, under mu
	mu            sync.Mutex
	retired       bool

	// Guarded by the pool's lock.
	class   int
	inUse   int
	touched bool
}

// A Registration is a chunk's memory region in one domain.
type Registration struct {
	MR     driver.MR
	LKey   uint32
	domain *Domain
	err    error
}

// Access is the rights that the chunk is registered with.
func (c *Chunk) Access() driver.Access { return c.access }

func (c *Chunk) current() []Registration {
	if list := c.registrations.Load(); list != nil {
		return *list
	}
	return nil
}

// Registered returns the chunk's region in domain, if it has one already.
func (c *Chunk) Registered(domain *Domain) (Registration, bool) {
	registration := c.lookup(domain)
	if registration == nil || registration.err != nil {
		return Registration{}, false
	}
	return *registration, true
}

func (c *Chunk) lookup(domain *Domain) *Registration {
	list := c.current()
	for i := range list {
		if list[i].domain == domain {
			return &list[i]
		}
	}
	return nil
}

// Register returns the chunk's region in domain. The first call for a domain pins the memory.
func (c *Chunk) Register(domain *Domain) (Registration, error) {
	if registration := c.lookup(domain); registration != nil {
		return *registration, registration.err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if registration := c.lookup(domain); registration != nil {
		return *registration, registration.err
	}
	if c.retired {
		return Registration{}, errRetired
	}
	registration := Registration{domain: domain}
	if registration.MR, registration.err = domain.register(c); registration.err == nil {
		registration.LKey = registration.MR.LKey()
	}
	if registration.err == nil || c.borrowed {
		list := append(slices.Clone(c.current()), registration)
		c.registrations.Store(&list)
	}
	return registration, registration.err
}

// deregister ends the chunk's region in one domain or, with nil, in every domain and for good.
func (c *Chunk) deregister(domain *Domain) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retired = c.retired || domain == nil
	var kept []Registration
	var failures error
	for _, registration := range c.current() {
		if domain != nil && registration.domain != domain {
			kept = append(kept, registration)
		} else if registration.err != nil {
			continue
		} else if err := registration.domain.deregister(c, registration.MR); err != nil {
			kept = append(kept, registration)
			failures = errors.Join(failures, err)
		}
	}
	c.registrations.Store(&kept)
	return failures
}

// destroy gives a pool's chunk back to the system. Memory that a device would not let go of
// stays mapped, so that its address cannot be reused.
func (c *Chunk) destroy() error {
	if err := c.deregister(nil); err != nil {
		return err
	}
	return unmap(c.data)
}

// Borrowed reports whether the chunk is the user's own memory.
func (c *Chunk) Borrowed() bool { return c.borrowed }
