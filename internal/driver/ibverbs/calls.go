//go:build linux

package ibverbs

// #include <stdint.h>
import "C"

import (
	"sync"
	"sync/atomic"
	"unsafe"
)

// A callCount counts one object's crossings into C. The C functions add to it, since Go has no
// atomic store without a locked instruction.
type callCount struct{ n atomic.Uint64 }

func (c *callCount) counter() *C.uint64_t { return (*C.uint64_t)(unsafe.Pointer(&c.n)) }

// A callTotal adds up the counts of a device's objects, open and closed.
type callTotal struct {
	mu      sync.Mutex
	open    map[*callCount]struct{}
	retired uint64
}

func (t *callTotal) include(c *callCount) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open == nil {
		t.open = map[*callCount]struct{}{}
	}
	t.open[c] = struct{}{}
}

func (t *callTotal) retire(c *callCount) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retired += c.n.Load()
	delete(t.open, c)
}

func (t *callTotal) sum() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	total := t.retired
	for c := range t.open {
		total += c.n.Load()
	}
	return total
}
