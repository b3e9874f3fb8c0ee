package session

import (
	"fmt"
	"net"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Buffers allocates a connection's buffers. It keeps one small block to itself, which is all that a
// sender of short messages needs, since Send copies them.
type Buffers struct {
	memory transport.Memory
	cache  mem.Cache
	closed atomic.Bool
}

// Alloc returns a buffer of n bytes.
func (b *Buffers) Alloc(n int) (mem.Buffer, error) {
	if uint(n) <= mem.CacheSize {
		if block := b.cache.Get(n); block != nil {
			return block.Buffer(block.Bytes(), nil), nil
		}
	}
	if err := CheckSize(n); err != nil {
		return mem.Buffer{}, err
	}
	if b.closed.Load() {
		return mem.Buffer{}, net.ErrClosed
	}
	block, err := b.memory.Alloc(n)
	if err != nil {
		return mem.Buffer{}, err
	}
	if n <= mem.CacheSize {
		b.cache.Adopt(block)
	}
	return block.Buffer(block.Bytes(), nil), nil
}

// CheckSize refuses a size that no message can have.
func CheckSize(n int) error {
	switch {
	case n < 0:
		return fmt.Errorf("negative size %d", n)
	case n > wire.MaxMessage:
		return fmt.Errorf("%w: %d bytes is over the limit of %d", proto.ErrTooLarge, n, wire.MaxMessage)
	}
	return nil
}

// Idle counts the blocks that their pool takes to be in use, but that only wait here.
func (b *Buffers) Idle() int {
	if b.cache.Idle() {
		return 1
	}
	return 0
}

func (b *Buffers) close() {
	b.closed.Store(true)
	b.cache.Close()
}
