package mem

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// A lastQueue is the completion queue that some memory was last posted to. Whoever waits for that
// memory drives the queue, since its completions are what releases the memory.
type lastQueue = atomic.Pointer[completion.Queue]

// A Chunk is the unit of mapping and of registration.
type Chunk struct {
	// Released blocks go to region if the memory is the user's, to borrower if it is a peer's, and
	// otherwise to returns.
	region    *Region
	borrower  *Borrower
	returns   *returnStack
	lastQueue *lastQueue // of the region, pool or ring

	registrations atomic.Pointer[registrationList] // replaced, never changed, under mu
	access        driver.Access
	data          []byte
	mapping       []byte // that data lies in, unless it is from source
	source        Source

	mu      sync.Mutex
	retired bool

	// Guarded by the pool's lock.
	class   int
	inUse   int
	touched bool
}

// A Registration is a chunk's memory region in one domain.
type Registration struct {
	MR   driver.MR
	LKey uint32
}

// A registrationList has an entry for each domain, with the earliest first.
type registrationList struct {
	Registration
	domain *Domain
	// refusal is remembered for the user's memory alone, where trying again could take seconds.
	refusal error
	rest    *registrationList
}

// with returns a copy of the list that ends with entry.
func (l *registrationList) with(entry registrationList) *registrationList {
	if l == nil {
		entry.rest = nil
		return &entry
	}
	first := *l
	first.rest = l.rest.with(entry)
	return &first
}

// mapMemory gives a new chunk size bytes, and registers them if domain is not nil.
func (c *Chunk) mapMemory(size int, node Node, domain *Domain) (err error) {
	if c.data, c.mapping, err = mapAnonymous(size, node); err != nil {
		return fmt.Errorf("map %d bytes: %w", size, err)
	}
	if domain != nil {
		if _, err := c.Register(domain); err != nil {
			return errors.Join(err, unmap(c.mapping))
		}
	}
	return nil
}

// Access is the rights that the chunk is registered with.
func (c *Chunk) Access() driver.Access { return c.access }

// From reports whether the chunk belongs to a pool with this source.
func (c *Chunk) From(source Source) bool { return c.source == source }

// UserOwned reports whether the chunk is the user's own memory, which is outside any budget.
func (c *Chunk) UserOwned() bool { return c.region != nil }

// UserManaged is UserOwned, or else reports whether the chunk is from a pool or a ring that the user has made.
func (c *Chunk) UserManaged() bool {
	first := c.registrations.Load()
	return c.region != nil || first != nil && !first.domain.private
}

// Len is the chunk's size in bytes.
func (c *Chunk) Len() int { return len(c.data) }

// Refusal says why the user's memory could not be registered in domain, if that was tried and failed.
func (c *Chunk) Refusal(domain *Domain) error {
	if entry := c.lookup(domain); entry != nil {
		return entry.refusal
	}
	return nil
}

// PostedTo records that a request for the chunk's memory will complete on q. Those who wait for the
// chunk's region, pool or ring then drive q. It writes nothing unless the queue has changed.
func (c *Chunk) PostedTo(q *completion.Queue) {
	if c.lastQueue.Load() != q {
		c.lastQueue.Store(q)
	}
}

// LKey returns the local key of the chunk's region in domain, if it has one already.
func (c *Chunk) LKey(domain *Domain) (uint32, bool) {
	if entry := c.lookup(domain); entry != nil {
		return entry.LKey, entry.refusal == nil
	}
	return 0, false
}

// Registered returns the chunk's region in domain, if it has one already.
func (c *Chunk) Registered(domain *Domain) (Registration, bool) {
	if entry := c.lookup(domain); entry != nil {
		return entry.Registration, entry.refusal == nil
	}
	return Registration{}, false
}

func (c *Chunk) lookup(domain *Domain) *registrationList {
	entry := c.registrations.Load()
	for entry != nil && entry.domain != domain {
		entry = entry.rest
	}
	return entry
}

// Register returns the chunk's region in domain. The first call for a domain pins the memory.
func (c *Chunk) Register(domain *Domain) (Registration, error) {
	if entry := c.lookup(domain); entry != nil {
		return entry.Registration, entry.refusal
	}
	if c.borrower != nil {
		return Registration{}, errPeersMemory
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry := c.lookup(domain); entry != nil {
		return entry.Registration, entry.refusal
	}
	if c.retired {
		return Registration{}, errRetired
	}
	entry := registrationList{domain: domain}
	if entry.MR, entry.refusal = domain.register(c); entry.refusal == nil {
		entry.LKey = entry.MR.LKey()
	}
	if entry.refusal == nil || c.UserOwned() {
		c.registrations.Store(c.registrations.Load().with(entry))
	}
	return entry.Registration, entry.refusal
}

// deregister ends the chunk's region in one domain or, with nil, in every domain and for good.
func (c *Chunk) deregister(domain *Domain) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retired = c.retired || domain == nil
	var kept *registrationList
	var failures error
	for entry := c.registrations.Load(); entry != nil; entry = entry.rest {
		if domain != nil && entry.domain != domain {
			kept = kept.with(*entry)
		} else if entry.refusal != nil {
			continue
		} else if err := entry.domain.deregister(c, entry.MR); err != nil {
			kept = kept.with(*entry)
			failures = errors.Join(failures, err)
		}
	}
	c.registrations.Store(kept)
	return failures
}

// destroy gives the chunk of a pool or ring back to the system. Memory that a device would not let
// go of stays mapped, so that its address cannot be reused.
func (c *Chunk) destroy() error {
	if err := c.deregister(nil); err != nil {
		return err
	}
	if c.source != nil {
		return c.source.Give(c.data)
	}
	return unmap(c.mapping)
}
