package rc

import (
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// staging is the registered memory for the parts of frames that are neither inline nor in the user's
// buffers. A link has at most slotSize bytes of it in flight, so that a dead peer holds up nobody else.
type staging struct {
	pool *mem.Pool // lends what it has idle, beyond that share

	mu   sync.Mutex
	ring *mem.Ring
	// reserve is cut only into whole slots, so that short blocks which a dead peer holds cannot
	// fragment it. It lets any frame leave in the end, however little memory can be pinned.
	reserve *mem.Ring
}

func (s *staging) init(pool *mem.Pool, node mem.Node, slots int, domain *mem.Domain) (err error) {
	s.pool = pool
	if s.ring, err = mem.NewRingOn(node, slots/2*slotSize, driver.AccessLocalWrite, domain); err == nil {
		s.reserve, err = mem.NewRingOn(node, slots*slotSize, driver.AccessLocalWrite, domain)
	}
	return err
}

// take returns n bytes or nil, and how much of the link's share they take, of which it has held.
// A link that is not admitted leaves the ring and the reserve to those who wait for them.
func (s *staging) take(n, held int, admitted bool) (block *mem.Block, share int) {
	if admitted && held+n <= slotSize {
		s.mu.Lock()
		block = s.ring.Cut(n)
		s.mu.Unlock()
		if block != nil {
			return block, n
		}
	}
	if block = s.pool.TakeIdle(n); block != nil || held > 0 {
		return block, 0
	}
	if admitted {
		s.mu.Lock()
		block = s.reserve.Search(slotSize)
		s.mu.Unlock()
		if block != nil {
			return block, slotSize
		}
	}
	block, _ = s.pool.TryGet(n) // a system call is better than waiting for other links' peers
	return block, 0
}

func (s *staging) addUsage(u *transport.Usage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	u.AddPool(s.ring.Stats())
	u.AddPool(s.reserve.Stats())
}

func (s *staging) close() error { return errors.Join(closeRing(s.ring), closeRing(s.reserve)) }

// closeRing allows for a set-up that failed before the ring was made.
func closeRing(ring *mem.Ring) error {
	if ring == nil {
		return nil
	}
	return ring.Close()
}
