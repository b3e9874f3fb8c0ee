package packet

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// packRingSize holds one poll's worth of full packs.
const packRingSize = 256 << 10

// Memory is a shard's private memory. It implements transport.Memory, and registers nothing.
type Memory struct {
	pool  *mem.Pool
	packs *mem.Ring // guarded by the poll lock
}

func newMemory() (*Memory, error) {
	packs, err := mem.NewRing(packRingSize, driver.AccessLocalWrite, nil)
	if err != nil {
		return nil, err
	}
	return &Memory{pool: mem.NewPool(mem.PoolConfig{Access: driver.AccessLocalWrite}), packs: packs}, nil
}

// Alloc implements transport.Memory.
func (m *Memory) Alloc(n int) (*mem.Block, error) { return m.pool.TryGet(n) }

// TakeIdle is Alloc, since a poller can afford to map memory that is not registered.
func (m *Memory) TakeIdle(n int) *mem.Block {
	block, _ := m.pool.TryGet(n) // the caller asks Alloc next, which gives the reason
	return block
}

// AllocPlain implements transport.Memory.
func (m *Memory) AllocPlain(n int) (*mem.Block, error) { return m.pool.TryGet(n) }

// Register does nothing.
func (m *Memory) Register(*mem.Block) {}

func (m *Memory) allocArrival(n int, pack bool) (*mem.Block, error) {
	if pack {
		if block := m.packs.Cut(n); block != nil {
			return block, nil
		}
	}
	return m.pool.TryGet(n)
}

func (m *Memory) close() error { return errors.Join(m.packs.Close(), m.pool.Close()) }
