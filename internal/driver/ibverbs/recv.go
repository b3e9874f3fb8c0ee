//go:build linux

package ibverbs

/*
#cgo noescape vb_post
#cgo nocallback vb_post
#include "call.h"
#include "datapath.h"
*/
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

const recvWRSize = C.sizeof_struct_vb_recv_wr

func (r *recvQueue) open(d *device, post function, queue unsafe.Pointer, maxSGE int) {
	r.maxSGE = maxSGE
	r.poster.open(d, post, queue, recvWRSize+maxSGE*sgeSize)
}

func (r *recvQueue) post(wrs []driver.RecvWR) (int, error) {
	if len(wrs) == 0 {
		return 0, nil
	}
	list := r.scratch.reserve(len(wrs) * r.requestSize)
	count := putRecvs(list, wrs, r.maxSGE)
	if count > 0 {
		if result := C.vb_post(r.calls.counter(), r.function, r.queue, address(list)); result.error != 0 {
			return postFailure("post receive", result, count)
		}
	}
	if count < len(wrs) {
		return count, invalid("post receive: %d ranges exceed the limit of %d", len(wrs[count].SGEs), r.maxSGE)
	}
	return count, nil
}

// putRecvs lays out wrs at next, up to the first that has too many ranges, and counts them.
func putRecvs(next unsafe.Pointer, wrs []driver.RecvWR, maxSGE int) (count int) {
	raw := (*C.struct_vb_recv_wr)(next)
	for ; count < len(wrs) && len(wrs[count].SGEs) <= maxSGE; count++ {
		wr, sges := &wrs[count], unsafe.Add(next, recvWRSize)
		raw = (*C.struct_vb_recv_wr)(next)
		raw.wr_id, raw.sg_list, raw.num_sge = C.uint64_t(wr.ID), address(sges), C.int(len(wr.SGEs))
		next = putSGEs(sges, wr.SGEs)
		raw.next = address(next)
	}
	raw.next = 0
	return count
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
	s.recv.open(d, d.ops.post_srq_recv, ptr, int(init.attr.max_sge))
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
