//go:build linux

package ibverbs

/*
#cgo noescape vb_post_extended
#cgo nocallback vb_post_extended
#include "datapath.h"
*/
import "C"

import (
	"fmt"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const sendWRSize = C.sizeof_struct_vb_send_wr

func (q *qp) PostSend(wrs []driver.SendWR) (posted int, err error) {
	// Soft-RoCE would queue the requests and then fail the doorbell.
	if state := driver.QPState(q.state.Load()); state < driver.StateRTS {
		return 0, invalid("post send: the queue pair is in %v", state)
	}
	for posted < len(wrs) {
		r, err := q.nextRun(wrs[posted:])
		if err != nil {
			return posted, fmt.Errorf("post %v: %w", wrs[posted].Op, err)
		}
		n, err := q.postRun(r)
		if posted += n; err != nil {
			return posted, failed("post send", err)
		}
	}
	return posted, nil
}

// A run is a list of requests that one call into C can post. A batch is one run, unless it binds
// a window twice, or mixes requests that need the builders with those that cannot use them.
type run struct {
	wrs     []driver.SendWR
	extra   int // bytes of scratch for their ranges and inline data
	binds   bool
	classic bool
}

// nextRun takes the longest run that wrs starts with. It fails if the first request is invalid.
func (q *qp) nextRun(wrs []driver.SendWR) (r run, err error) {
	needsBuilders := false
	for i := range wrs {
		wr := &wrs[i]
		if err := q.check(wr); err != nil {
			if i == 0 {
				return r, err
			}
			break
		}
		// Before rdma-core 64, Soft-RoCE's builder gets the length of a list of ranges wrong.
		classic := r.classic || !q.builtOps.has(wr.Op) || len(wr.SGEs) > 1 && q.device.softRoCE()
		needsBuilders = needsBuilders || builderOps.has(wr.Op)
		if classic && needsBuilders || wr.Op == driver.OpBind && binds(r.wrs, wr.Window) {
			break
		}
		r.wrs, r.classic, r.binds = wrs[:i+1], classic, r.binds || wr.Op == driver.OpBind
		if wr.Flags&driver.Inline != 0 {
			r.extra += inlineSize(wr.Data)
		} else {
			r.extra += len(wr.SGEs) * sgeSize
		}
	}
	return r, nil
}

func binds(wrs []driver.SendWR, w driver.Window) bool {
	for i := range wrs {
		if wrs[i].Op == driver.OpBind && wrs[i].Window == w {
			return true
		}
	}
	return false
}

func inlineSize(data []byte) int { return sgeSize + (len(data)+7)&^7 }

// check refuses what would crash a provider, or what one posting path would refuse and the other
// let through to fail the queue pair.
func (q *qp) check(wr *driver.SendWR) error {
	inline := wr.Flags&driver.Inline != 0
	switch {
	case !q.ops.has(wr.Op):
		return invalid("this %v queue pair lacks the operation", q.typ)
	case inline && !inlineOps.has(wr.Op):
		return invalid("only sends and writes can be inline")
	case inline && len(wr.Data) > q.caps.Inline:
		return invalid("%d inline bytes exceed the limit of %d", len(wr.Data), q.caps.Inline)
	case len(wr.SGEs) > q.caps.SendSGE:
		return invalid("%d ranges exceed the limit of %d", len(wr.SGEs), q.caps.SendSGE)
	case q.typ == driver.UD:
		if handle, ok := wr.AH.(*ah); !ok || handle.ptr == nil {
			return invalid("a datagram needs an open address handle")
		}
	case inlineOps.has(wr.Op):
	case builderOps.has(wr.Op) && len(wr.SGEs) != 0:
		return invalid("the operation takes no local range")
	case (atomicOps | 1<<driver.OpAtomicWrite).has(wr.Op) && wr.RemoteAddr%8 != 0:
		return invalid("address %#x is not a multiple of 8", wr.RemoteAddr)
	case atomicOps.has(wr.Op) && (len(wr.SGEs) != 1 || wr.SGEs[0].Length != 8):
		return invalid("the old value needs one range of 8 bytes")
	case wr.Op == driver.OpFlush && flushType(wr.Access) == 0:
		return invalid("a flush is for visibility or for persistence, not for %v", wr.Access)
	case wr.Op == driver.OpBind:
		w, isWindow := wr.Window.(*window)
		region, isRegion := wr.Region.(*mr)
		if !isWindow || !isRegion || w.ptr == nil || region.ptr == nil {
			return invalid("a bind needs an open window and an open region")
		}
	}
	return nil
}

func flushType(access driver.Access) C.uint {
	switch access {
	case driver.AccessFlushVisibility:
		return C.VB_FLUSH_GLOBAL
	case driver.AccessFlushPersistence:
		return C.VB_FLUSH_PERSISTENT
	}
	return 0
}

func (q *qp) postRun(r run) (n int, err error) {
	next := q.send.scratch.zeroed(len(r.wrs)*sendWRSize + r.extra)
	extra := unsafe.Add(next, len(r.wrs)*sendWRSize)
	var raw *C.struct_vb_send_wr
	for i := range r.wrs {
		raw, next = (*C.struct_vb_send_wr)(next), unsafe.Add(next, sendWRSize)
		raw.next = address(next)
		q.putOperation(raw, &r.wrs[i])
		extra = putPayload(raw, &r.wrs[i], extra)
	}
	raw.next = 0
	if r.classic {
		n, err = q.send.postList(len(r.wrs), sendWRSize)
	} else {
		n, err = q.postBuilt(len(r.wrs))
	}
	for i := 0; r.binds && i < n; i++ {
		if wr := &r.wrs[i]; wr.Op == driver.OpBind {
			wr.Window.(*window).rekey(wr.RKey)
		}
	}
	return n, err
}

func (q *qp) postBuilt(count int) (int, error) {
	q.send.calls.Add(1)
	switch errno := C.vb_post_extended(q.builder, address(q.send.scratch.base)); {
	case errno == 0:
		return count, nil
	case errno == C.ENOSPC: // Soft-RoCE's word for a full queue, on this path alone
		return 0, syscall.ENOMEM
	case q.device.softRoCE(): // check has ruled out its other refusals
		return count, doorbellError(errno)
	default:
		return 0, syscall.Errno(errno)
	}
}

func (q *qp) putOperation(raw *C.struct_vb_send_wr, wr *driver.SendWR) {
	raw.wr_id, raw.opcode, raw.send_flags = C.uint64_t(wr.ID), C.int(wr.Op), C.uint(wr.Flags)
	target, bind := unsafe.Pointer(&raw.wr), &raw.bind_mw.bind_info
	switch {
	case q.typ == driver.UD:
		ud := (*C.struct_vb_wr_ud)(target)
		ud.ah, ud.remote_qpn, ud.remote_qkey = wr.AH.(*ah).address(), C.uint32_t(wr.DestQP), C.uint32_t(wr.QKey)
	case (atomicOps | 1<<driver.OpAtomicWrite).has(wr.Op):
		atomic := (*C.struct_vb_wr_atomic)(target)
		atomic.remote_addr, atomic.rkey = C.uint64_t(wr.RemoteAddr), C.uint32_t(wr.RKey)
		atomic.compare_add, atomic.swap = C.uint64_t(wr.Operand), C.uint64_t(wr.Swap)
	default:
		rdma := (*C.struct_vb_wr_rdma)(target)
		rdma.remote_addr, rdma.rkey = C.uint64_t(wr.RemoteAddr), C.uint32_t(wr.RKey)
	}
	switch wr.Op {
	case driver.OpSendImm, driver.OpWriteImm:
		raw.imm_data = C.uint32_t(swap32(wr.Imm))
	case driver.OpSendInvalidate, driver.OpLocalInvalidate:
		raw.imm_data = C.uint32_t(wr.RKey)
	case driver.OpFlush:
		bind.length, bind.mw_access_flags = C.uint64_t(wr.Length), flushType(wr.Access)
	case driver.OpBind:
		raw.bind_mw.mw, raw.bind_mw.rkey = wr.Window.(*window).address(), C.uint32_t(wr.RKey)
		bind.mr, bind.addr = wr.Region.(*mr).address(), C.uint64_t(wr.RemoteAddr)
		bind.length, bind.mw_access_flags = C.uint64_t(wr.Length), C.uint(wr.Access)
	}
}

// putPayload stores the request's ranges at extra, and returns their end. Inline data is copied
// there too, because C may not be given a list that points into Go's memory.
func putPayload(raw *C.struct_vb_send_wr, wr *driver.SendWR, extra unsafe.Pointer) unsafe.Pointer {
	raw.sg_list = address(extra)
	if wr.Flags&driver.Inline == 0 {
		raw.num_sge = C.int(len(wr.SGEs))
		return putSGEs(extra, wr.SGEs)
	}
	sge, data := (*C.struct_vb_sge)(extra), unsafe.Add(extra, sgeSize)
	raw.num_sge, sge.addr, sge.length = 1, C.uint64_t(uintptr(data)), C.uint32_t(len(wr.Data))
	copy(unsafe.Slice((*byte)(data), len(wr.Data)), wr.Data)
	return unsafe.Add(extra, inlineSize(wr.Data))
}
