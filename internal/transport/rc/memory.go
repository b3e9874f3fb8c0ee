package rc

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// memory is a device context's protection domain, and the pools and rings that serve it. It
// implements transport.Memory.
type memory struct {
	domain *mem.Domain
	// strict has the same protection domain, and never relaxes ordering. It is domain itself if that does not either.
	strict *mem.Domain
	budget *mem.Budget
	limit  int
	// headroom is the part of the budget that is kept for new links.
	headroom int
	pins     bool // the device pins what is registered, as the soft device does not
	pinned   *mem.Pool
	plain    *mem.Pool // the shard's
	misses   atomic.Uint64
	closer   deferredCloser

	// arrivals takes short messages out of their receive slots. The poll lock guards it.
	arrivals *mem.Ring
	staging  staging

	trimEvery uint32
	tidyings  atomic.Uint32
}

func (t *Transport) limitFor(kind wire.Transport) int {
	if kind == wire.RDMA {
		return t.pinnedLimit
	}
	return cmp.Or(t.config.MaxPinned, defaultSoftPinned)
}

// explainPinning names the limit behind an exhausted budget.
func (t *Transport) explainPinning(kind wire.Transport, err error) error {
	switch {
	case !errors.Is(err, mem.ErrExhausted):
		return err
	case kind == wire.RDMA && t.pinnedLimit < cmp.Or(t.config.MaxPinned, defaultPinned):
		return &driver.MemlockError{Limit: t.memlock, Wanted: MinPinned}
	}
	return fmt.Errorf("%w within Config.MaxPinned of %d bytes", err, t.limitFor(kind))
}

func newMemory(c *deviceContext) (*memory, error) {
	t := c.shard.owner
	pd, err := c.allocPD()
	if err != nil {
		return nil, err
	}
	m := &memory{budget: t.pinned, limit: c.sizes.pinned, pins: c.transport == wire.RDMA, plain: c.shard.plain, trimEvery: 1}
	m.closer.report, m.headroom = t.config.Report, min(m.limit/headroomShare, maxHeadroom)
	if !m.pins {
		m.budget = mem.NewBudget(math.MaxInt)
	}
	// No region has remote rights: a peer gets in only through a memory window.
	var access driver.Access
	if c.attr.Capabilities.Has(driver.CapWindows) {
		access = driver.AccessWindowBind
	}
	m.domain = mem.NewPrivateDomain(pd, access, m.budget)
	m.strict = m.domain
	pool := mem.PoolConfig{Limit: max(m.limit, MinPinned), Access: driver.AccessLocalWrite, Domain: m.domain, Headroom: m.headroom}
	if c.sizes.fast {
		pool.Arenas, pool.Node, m.trimEvery = true, mem.DeviceNode(c.name), slowTrim
		if !t.lockLimited && !t.config.StrictOrdering { // memory under a writable grant is then registered twice
			m.strict = mem.NewPrivateDomain(pd, access, m.budget)
			m.domain.RelaxOrdering()
		}
	}
	m.pinned = mem.NewPool(pool)
	if m.arrivals, err = mem.NewRing(receiveRingSize, driver.AccessLocalWrite, nil); err == nil {
		err = m.staging.init(m.pinned, pool.Node, c.sizes.stagingSlots, m.domain)
	}
	if err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

// pooled reports whether n bytes may come from the pinned pool, which must serve others too.
func (m *memory) pooled(n int) bool { return n <= max(m.limit/4, slotSize) }

// Alloc returns pinned memory if the budget allows, and otherwise plain memory.
func (m *memory) Alloc(n int) (*mem.Block, error) {
	if m.pooled(n) {
		if block, err := m.pinned.TryGet(n); err == nil {
			return block, nil
		}
		m.misses.Add(1)
	}
	return m.plain.TryGet(n)
}

// TakeIdle returns only pinned memory.
func (m *memory) TakeIdle(n int) *mem.Block {
	if !m.pooled(n) {
		return nil
	}
	return m.pinned.TakeIdle(n)
}

// AllocPlain takes from the shard's pool.
func (m *memory) AllocPlain(n int) (*mem.Block, error) { return m.plain.TryGet(n) }

// Register leaves unregistered what would take over half the budget or any of its headroom, or is refused.
// That is then copied, or pinned an extent at a time.
func (m *memory) Register(block *mem.Block) { m.registerIn(m.domain, block) }

func (m *memory) registerIn(domain *mem.Domain, block *mem.Block) {
	chunk := block.Chunk()
	if _, ok := chunk.LKey(domain); ok {
		return
	}
	if !m.pins || chunk.UserOwned() || len(block.Bytes()) <= m.limit/2 && m.budget.Check(chunk.Len()+m.headroom) == nil {
		_, _ = chunk.Register(domain)
	}
}

// copyOut moves data out of its receive slot, under the poll lock. Only the pool aligns it to 4 KiB.
func (m *memory) copyOut(data []byte, aligned bool) (block *mem.Block, err error) {
	if !aligned {
		block = m.arrivals.Cut(len(data))
	}
	if block == nil {
		if block, err = m.plain.TryGet(len(data)); err != nil {
			return nil, err
		}
	}
	copy(block.Bytes(), data)
	return block, nil
}

// registerAlone makes a region for one use. If partial, that is as much of the start of data as the
// memlock limit allows, within reason.
func (m *memory) registerAlone(pd driver.PD, data []byte, access driver.Access, partial bool) (*mem.Pinned, error) {
	m.closer.flush() // the regions that wait there count against the limit
	n := len(data)
	if partial {
		n = min(n, maxExtentPin)
	}
	for {
		region, err := m.domain.Pin(pd, data[:n], access)
		if err == nil || !partial || n/4 < minExtentPin {
			return region, err
		}
		n /= 4
	}
}

func (m *memory) trim(now bool) error {
	m.budget.Relax()
	if m.tidyings.Add(1)%m.trimEvery != 0 && !now {
		return nil
	}
	return m.pinned.Trim()
}

// usage is called under the poll lock, or after close.
func (m *memory) usage() transport.Usage {
	u := transport.Usage{Registered: m.domain.Registered()}
	if m.strict != m.domain {
		u.Registered += m.strict.Registered()
	}
	u.AddPool(m.pinned.Stats())
	u.AddPool(m.arrivals.Stats())
	m.staging.addUsage(&u)
	return u
}

// close leaves mapped the blocks that are still held.
func (m *memory) close() error {
	m.closer.wait()
	return errors.Join(closeRing(m.arrivals), m.staging.close(), m.pinned.Close(), m.strict.Close(), m.domain.Close(), m.domain.PD().Close())
}
