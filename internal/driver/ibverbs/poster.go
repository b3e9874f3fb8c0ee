//go:build linux

package ibverbs

/*
#cgo noescape vb_post
#cgo nocallback vb_post
#include <stdlib.h>
#include "datapath.h"
*/
import "C"

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const sgeSize = C.sizeof_struct_vb_sge

// A scratch is C memory in which Go lays out a list of requests just as the provider reads them.
// It grows to fit the largest batch so far.
type scratch struct {
	base unsafe.Pointer
	size int
}

// zeroed returns size cleared bytes, and room beyond them so that their end is a valid pointer.
func (s *scratch) zeroed(size int) unsafe.Pointer {
	if size >= s.size {
		s.free()
		s.size = 2 * size
		s.base = C.malloc(C.size_t(s.size)) // never nil: like Go's allocator, it ends the program
	}
	clear(unsafe.Slice((*byte)(s.base), size))
	return s.base
}

func (s *scratch) free() {
	C.free(s.base)
	*s = scratch{}
}

func address(p unsafe.Pointer) C.uintptr_t { return C.uintptr_t(uintptr(p)) }

// putSGEs stores sges at to, and returns their end.
func putSGEs(to unsafe.Pointer, sges []driver.SGE) unsafe.Pointer {
	for _, sge := range sges {
		raw := (*C.struct_vb_sge)(to)
		raw.addr, raw.length, raw.lkey = C.uint64_t(sge.Addr), C.uint32_t(sge.Length), C.uint32_t(sge.LKey)
		to = unsafe.Add(to, sgeSize)
	}
	return to
}

// A poster hands the lists in its scratch to one work queue.
type poster struct {
	function function
	queue    C.uintptr_t
	scratch  scratch
	calls    atomic.Uint64
}

func (p *poster) open(d *device, post function, queue unsafe.Pointer) {
	p.function, p.queue = post, address(queue)
	d.count(&p.calls)
}

func (p *poster) close(d *device) {
	p.scratch.free()
	d.retire(&p.calls)
}

func (p *poster) postList(count int, size C.size_t) (int, error) {
	p.calls.Add(1)
	result := C.vb_post(p.function, p.queue, address(p.scratch.base), C.int(count), size)
	switch {
	case result.error == 0:
		return count, nil
	case int(result.count) == count:
		return count, doorbellError(result.error)
	}
	return int(result.count), syscall.Errno(result.error)
}

func doorbellError(errno C.int) error {
	return fmt.Errorf("%w: %w", driver.ErrDoorbell, syscall.Errno(errno))
}
