package mem

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
)

// directIOAlign is the boundary that a user's buffer of that size or more starts on, for O_DIRECT.
const directIOAlign = 4 << 10

var errRingClosed = fmt.Errorf("buffer ring: %w", net.ErrClosed)

// A SharedRing is a Ring for users' buffers: its methods are safe from many goroutines, Get waits for
// room, and a block of 4 KiB or more starts on a 4 KiB boundary.
type SharedRing struct {
	mu      sync.Mutex // taken before the ring's own
	ring    *Ring
	waiters completion.WaitQueue
	waits   uint64
}

// NewSharedRing takes over a ring that has not been used.
func NewSharedRing(ring *Ring) *SharedRing {
	s := &SharedRing{ring: ring}
	ring.returns.notify = s.released
	return s
}

// TryGet returns a block of n bytes with one reference, or ErrExhausted if no gap fits or others are
// waiting.
func (s *SharedRing) TryGet(n int) (*Block, error) {
	s.mu.Lock()
	block, err := s.tryGet(n)
	s.mu.Unlock()
	return block, err
}

// Get is TryGet, but waits its turn in place of returning ErrExhausted. Meanwhile it drives the queue
// that the ring's memory was last posted to.
func (s *SharedRing) Get(ctx context.Context, n int) (*Block, error) {
	s.mu.Lock()
	block, err := s.tryGet(n)
	if err != nil && errors.Is(err, ErrExhausted) {
		s.waits++
		block, err = awaitBlock(ctx, &s.waiters, &s.mu, &s.ring.returns, s.ring.lastQueue.Load(),
			func() (*Block, error) { return s.take(n) })
	}
	s.mu.Unlock()
	return block, err
}

func (s *SharedRing) tryGet(n int) (*Block, error) {
	if size := len(s.ring.chunk.data); n < 0 || n > size {
		return nil, fmt.Errorf("a buffer of %d bytes is outside the ring's range of 0 to %d", n, size)
	}
	if !s.waiters.Empty() && !s.ring.closed {
		return nil, ErrExhausted
	}
	return s.take(n)
}

func (s *SharedRing) take(n int) (*Block, error) {
	if s.ring.closed {
		return nil, errRingClosed
	}
	align := ringAlign
	if n >= directIOAlign {
		align = directIOAlign
	}
	if block := s.ring.cut(n, align, true); block != nil {
		return block, nil
	}
	return nil, ErrExhausted
}

// released follows each release while the ring has waiters or is closed.
func (s *SharedRing) released() {
	s.mu.Lock()
	s.waiters.Wake()
	closed := s.ring.closed
	s.mu.Unlock()
	if closed {
		s.ring.released()
	}
}

// Stats takes a snapshot.
func (s *SharedRing) Stats() PoolStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.ring.Stats()
	stats.Waits = s.waits
	return stats
}

// Close is Ring.Close, and also fails those who wait.
func (s *SharedRing) Close() error {
	s.mu.Lock()
	s.ring.refuseCuts()
	s.waiters.Wake()
	s.mu.Unlock()
	return s.ring.unmapIfDone()
}
