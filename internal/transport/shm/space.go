//go:build linux

package shm

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/page"
)

// A budget bounds the arenas of a shard together.
type budget struct {
	limit int
	used  atomic.Int64
}

var errArenaFull = errors.New("no shared memory is left to lend")

// A space cuts an arena into the chunks of its pool. It implements mem.Source.
type space struct {
	mapping, data []byte
	budget        *budget

	mu        sync.Mutex
	free      []extent // in order, and none touches the next
	taken     int      // bytes
	abandoned bool
	keepPages bool
}

type extent struct{ start, end int }

func (s *space) offsetOf(part []byte) int { return int(mem.Addr(part) - mem.Addr(s.data)) }

// Take implements mem.Source.
func (s *space) Take(size int) ([]byte, error) {
	part := s.cut(size)
	if part == nil {
		return nil, errArenaFull
	}
	if size >= 1<<20 { // such a chunk is one block, which is about to be filled
		_ = page.Advise(part, unix.MADV_POPULATE_WRITE) // only saves page faults
	}
	return part, nil
}

func (s *space) cut(size int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.free, func(e extent) bool { return e.end-e.start >= size })
	if i < 0 || s.abandoned {
		return nil
	}
	if s.budget.used.Add(int64(size)) > int64(s.budget.limit) {
		s.budget.used.Add(int64(-size))
		return nil
	}
	part := s.data[s.free[i].start:][:size:size]
	if s.free[i].start += size; s.free[i].start == s.free[i].end {
		s.free = slices.Delete(s.free, i, i+1)
	}
	s.taken += size
	return part
}

// Give implements mem.Source.
func (s *space) Give(part []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.budget.used.Add(int64(-len(part)))
	if s.taken -= len(part); s.abandoned {
		defer s.unmapIfUnused()
	}
	if s.keepPages {
		return nil
	}
	given := extent{s.offsetOf(part), s.offsetOf(part) + len(part)}
	i, _ := slices.BinarySearchFunc(s.free, given.start, func(e extent, start int) int { return e.start - start })
	from, to := i, i
	if i > 0 && s.free[i-1].end == given.start {
		from, given.start = i-1, s.free[i-1].start
	}
	if i < len(s.free) && s.free[i].start == given.end {
		to, given.end = i+1, s.free[i].end
	}
	s.free = slices.Replace(s.free, from, to, given)
	return freePages(part)
}

// abandon has the last chunk that comes back unmap the arena. If the peer may still be reading loans, no
// more pages are freed. They go when both sides have unmapped the segment.
func (s *space) abandon(keepPages bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.abandoned, s.keepPages = true, keepPages
	s.unmapIfUnused()
}

func (s *space) unmapIfUnused() {
	if s.taken == 0 {
		unmap(s.mapping)
	}
}
