//go:build linux

package ibverbs

// #include "call.h"
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A recvQueue is the receive side of a queue pair, or a shared receive queue.
type recvQueue struct {
	poster
	maxSGE int
}

func (r *recvQueue) post(wrs []driver.RecvWR) (int, error) {
	var refusal error
	sges := 0
	for i := range wrs {
		if n := len(wrs[i].SGEs); n > r.maxSGE {
			wrs, refusal = wrs[:i], invalid("post receive: %d ranges exceed the limit of %d", n, r.maxSGE)
			break
		}
		sges += len(wrs[i].SGEs)
	}
	if len(wrs) == 0 {
		return 0, refusal
	}
	const size = C.sizeof_struct_vb_recv_wr
	next := r.scratch.zeroed(len(wrs)*size + sges*sgeSize)
	extra := unsafe.Add(next, len(wrs)*size)
	var raw *C.struct_vb_recv_wr
	for i := range wrs {
		raw, next = (*C.struct_vb_recv_wr)(next), unsafe.Add(next, size)
		raw.wr_id, raw.next = C.uint64_t(wrs[i].ID), address(next)
		raw.sg_list, raw.num_sge = address(extra), C.int(len(wrs[i].SGEs))
		extra = putSGEs(extra, wrs[i].SGEs)
	}
	raw.next = 0
	if n, err := r.postList(len(wrs), size); err != nil {
		return n, failed("post receive", err)
	}
	return len(wrs), refusal
}

type srq struct {
	object
	device *device
	depth  int
	recv   recvQueue
}

func (p *pd) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	const action = "create shared receive queue"
	d := p.device
	if d.attr.MaxSRQDepth == 0 {
		return nil, failed(action, syscall.EOPNOTSUPP)
	}
	err := checkBounds(
		bound{"depth", config.Depth, 1, d.attr.MaxSRQDepth},
		bound{"MaxSGE", config.MaxSGE, 0, d.attr.MaxSRQSGE})
	if err != nil {
		return nil, failed(action, err)
	}
	var init C.struct_vb_srq_init_attr
	init.srq_context = C.uintptr_t(config.Tag)
	init.attr.max_wr, init.attr.max_sge = C.uint32_t(config.Depth), C.uint32_t(max(config.MaxSGE, 1))
	ptr, errno := C.vb_make_with(d.lib.createSRQ, p.ptr, unsafe.Pointer(&init))
	if ptr == nil {
		return nil, failed(action, blameMemlock(cause(errno), queueBytes(config.Depth, (config.MaxSGE+1)*sgeSize)))
	}
	s := &srq{object: newObject("shared receive queue", ptr, d.lib.destroySRQ), device: d, depth: int(init.attr.max_wr)}
	s.recv.maxSGE = int(init.attr.max_sge)
	s.recv.open(d, d.ops.post_srq_recv, ptr)
	return s, nil
}

func (s *srq) Depth() int { return s.depth }

func (s *srq) PostRecv(wrs []driver.RecvWR) (int, error) { return s.recv.post(wrs) }

func (s *srq) SetLimit(limit int) error {
	const action = "set the limit of a shared receive queue"
	if err := checkBounds(bound{"limit", limit, 0, s.depth}); err != nil {
		return failed(action, err)
	}
	attr := C.struct_vb_srq_attr{srq_limit: C.uint32_t(limit)}
	result, errno := C.vb_modify(s.device.lib.modifySRQ, s.ptr, unsafe.Pointer(&attr), C.VB_SRQ_LIMIT)
	return failed(action, resultError(result, errno))
}

func (s *srq) Close() error {
	if err := s.object.Close(); err != nil {
		return err
	}
	s.recv.close(s.device)
	return nil
}
