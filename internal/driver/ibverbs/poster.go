//go:build linux

package ibverbs

/*
#include <stdlib.h>
#include "datapath.h"
*/
import "C"

import (
	"fmt"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A cSGE is laid out as a driver.SGE is.
type cSGE = C.struct_vb_sge

const sgeSize = C.sizeof_struct_vb_sge

// A scratch is C memory in which Go lays out a list of requests just as the provider reads them,
// each followed by its ranges. It grows to fit the largest batch so far. It is not cleared between
// lists, so whoever lays out a request sets every field that its operation uses.
type scratch struct {
	base unsafe.Pointer
	size int
}

// reserve returns size bytes, and room beyond them so that their end is a valid pointer.
func (s *scratch) reserve(size int) unsafe.Pointer {
	if size >= s.size {
		s.grow(size)
	}
	return s.base
}

func (s *scratch) grow(size int) {
	s.free()
	s.size = 2 * size
	s.base = C.malloc(C.size_t(s.size)) // never nil: like Go's allocator, it ends the program
}

func (s *scratch) free() {
	C.free(s.base)
	*s = scratch{}
}

func address(p unsafe.Pointer) C.uintptr_t { return C.uintptr_t(uintptr(p)) }

// putSGEs stores sges at to, and returns their end.
func putSGEs(to unsafe.Pointer, sges []driver.SGE) unsafe.Pointer {
	for i := range sges {
		*(*cSGE)(to) = *(*cSGE)(unsafe.Pointer(&sges[i]))
		to = unsafe.Add(to, sgeSize)
	}
	return to
}

// A poster is what it takes to hand lists of requests to one work queue.
type poster struct {
	function    function
	queue       C.uintptr_t
	scratch     scratch
	requestSize int // the most scratch that one request takes
	calls       callCount
}

func (p *poster) open(d *device, post function, queue unsafe.Pointer, requestSize int) {
	p.function, p.queue, p.requestSize = post, address(queue), requestSize
	d.calls.include(&p.calls)
}

func (p *poster) close(d *device) {
	p.scratch.free()
	d.calls.retire(&p.calls)
}

// postFailure reads the result of a list of count requests that failed: how many were taken, and why.
func postFailure(action string, result C.struct_vb_result, count int) (int, error) {
	var err error = syscall.Errno(result.error)
	if int(result.count) == count {
		err = fmt.Errorf("%w: %w", driver.ErrDoorbell, err)
	}
	return int(result.count), failed(action, err)
}
