package mem

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errRetired = fmt.Errorf("register memory: its pool, ring, region or device is closed: %w", net.ErrClosed)

// A Domain is a protection domain with the chunks that are registered in it.
type Domain struct {
	pd         driver.PD
	access     driver.Access
	private    bool
	relaxed    bool
	budget     *Budget
	registered atomic.Int64

	mu     sync.RWMutex // held for reading round a registration, so that Close waits for it
	closed bool
	chunks sync.Map // of *Chunk, as keys
}

// NewDomain wraps pd, which stays the caller's. Every registration of writable memory gets the
// rights in access besides its own. Budget may be nil.
func NewDomain(pd driver.PD, access driver.Access, budget *Budget) *Domain {
	return &Domain{pd: pd, access: access, budget: budget}
}

// NewPrivateDomain is NewDomain for regions that no peer may reach by their own keys, whatever
// rights their memory has in other domains.
func NewPrivateDomain(pd driver.PD, access driver.Access, budget *Budget) *Domain {
	return &Domain{pd: pd, access: access, budget: budget, private: true}
}

// RelaxOrdering makes the domain register memory with relaxed ordering: a completion still shows that all
// data has landed, but two writes to the same bytes may land in either order. Call it before the domain is used.
func (d *Domain) RelaxOrdering() { d.relaxed = true }

// PD is the protection domain.
func (d *Domain) PD() driver.PD { return d.pd }

// Registered is the number of bytes registered.
func (d *Domain) Registered() int64 { return d.registered.Load() }

func (d *Domain) register(c *Chunk) (driver.MR, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.closed {
		return nil, errRetired
	}
	budget := d.budgetFor(c)
	if err := budget.take(len(c.data)); err != nil {
		return nil, err
	}
	access := c.access
	if d.private {
		access &= driver.AccessLocalWrite
	}
	if access&driver.AccessLocalWrite != 0 {
		access |= d.access
	}
	if d.relaxed {
		access |= driver.AccessRelaxedOrdering
	}
	mr, err := d.pd.Register(c.data, access)
	if err != nil {
		budget.refused(len(c.data), err)
		return nil, err
	}
	d.chunks.Store(c, struct{}{})
	d.registered.Add(int64(len(c.data)))
	return mr, nil
}

func (d *Domain) deregister(c *Chunk, mr driver.MR) error {
	if err := mr.Close(); err != nil {
		return fmt.Errorf("deregister %d bytes: %w", len(c.data), err)
	}
	d.chunks.Delete(c)
	d.registered.Add(-int64(len(c.data)))
	d.budgetFor(c).give(len(c.data))
	return nil
}

func (d *Domain) budgetFor(c *Chunk) *Budget {
	if c.UserOwned() {
		return nil
	}
	return d.budget
}

// Close deregisters every chunk, and refuses more. No request may still name one. Their memory
// stays mapped.
func (d *Domain) Close() error {
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	var failures error
	for key := range d.chunks.Range {
		if c, ok := key.(*Chunk); ok {
			failures = errors.Join(failures, c.deregister(d))
		}
	}
	return failures
}
