package fake

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Memory implements transport.Memory with a pool that is registered nowhere.
type Memory struct {
	*mem.Pool
	// Refusal, if set, is what Alloc returns.
	Refusal error
}

// NewMemory returns memory that the caller closes.
func NewMemory() *Memory {
	return &Memory{Pool: mem.NewPool(mem.PoolConfig{Access: driver.AccessLocalWrite})}
}

// Alloc implements transport.Memory.
func (m *Memory) Alloc(n int) (*mem.Block, error) {
	if m.Refusal != nil {
		return nil, m.Refusal
	}
	return m.TryGet(n)
}

// AllocPlain implements transport.Memory.
func (m *Memory) AllocPlain(n int) (*mem.Block, error) { return m.TryGet(n) }

// Register implements transport.Memory.
func (m *Memory) Register(*mem.Block) {}

// View returns a copy of data, with one reference. It panics if the system has no memory.
func (m *Memory) View(data []byte) mem.View {
	block, err := m.TryGet(len(data))
	if err != nil {
		panic(err)
	}
	copy(block.Bytes(), data)
	return mem.View{Block: block, Data: block.Bytes()}
}

// Arrival is f as a link would hand it to its handler.
func (m *Memory) Arrival(f wire.Frame) transport.Arrival {
	if f.Kind != wire.KindData && f.Kind != wire.KindPack {
		return transport.Arrival{Frame: f}
	}
	view, size := m.View(slices.Concat(f.Payload, f.Header)), len(f.Payload)
	f.Payload, f.Header = view.Data[:size], view.Data[size:]
	return transport.Arrival{Frame: f, Block: view.Block}
}
