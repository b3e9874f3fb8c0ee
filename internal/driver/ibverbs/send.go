//go:build linux

package ibverbs

/*
#cgo noescape vb_post_send
#cgo nocallback vb_post_send
#cgo noescape vb_post_extended
#cgo nocallback vb_post_extended
#include "datapath.h"
*/
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const sendWRSize = C.sizeof_struct_vb_send_wr

func (q *qp) openSend() {
	q.plain = q.plainLimits()
	payload := max(q.caps.SendSGE*sgeSize, sgeSize+wholeWords(q.caps.Inline))
	q.send.open(q.device, q.device.ops.post_send, q.ptr, sendWRSize+payload)
}

func wholeWords(size int) int { return (size + 7) &^ 7 }

func (q *qp) PostSend(wrs []driver.SendWR) (posted int, err error) {
	// Soft-RoCE would queue the requests and then fail the doorbell.
	if state := driver.QPState(q.state.Load()); state < driver.StateRTS {
		return 0, invalid("post send: the queue pair is in %v", state)
	}
	for posted < len(wrs) && err == nil {
		var n int
		n, err = q.postRun(wrs[posted:])
		posted += n
	}
	return posted, err
}

// A run is a list of requests that one call into C can post. A batch is one run, unless it binds
// a window twice, or mixes requests that need the builders with those that cannot use them.
type run struct {
	// C may not be given a list that points into Go's memory, but an argument may. So the first
	// inline payload goes as one, and C completes its range. Later ones are copied to the scratch.
	lent    *C.uint8_t
	lentSGE C.uintptr_t

	classic, needsBuilders, binds bool
}

// postRun posts the longest run that wrs starts with. It fails if the first request is invalid.
func (q *qp) postRun(wrs []driver.SendWR) (n int, err error) {
	list := q.send.scratch.reserve(len(wrs) * q.send.requestSize)
	r := run{classic: q.builtOps == 0}
	last, next := list, list
	for ; n < len(wrs); n++ {
		wr := &wrs[n]
		if q.plain.cover(wr) {
			last, next = next, r.put(next, wr)
			continue
		}
		refusal := q.check(wr)
		if refusal != nil && n == 0 {
			return 0, fmt.Errorf("post %v: %w", wr.Op, refusal)
		}
		if refusal != nil || !q.admit(&r, wr, wrs[:n]) {
			break
		}
		last, next = next, r.put(next, wr)
		q.putSpecial((*C.struct_vb_send_wr)(last), wr)
	}
	(*C.struct_vb_send_wr)(last).next = 0

	var result C.struct_vb_result
	if r.classic {
		result = C.vb_post_send(q.send.calls.counter(), q.send.function, q.send.queue, address(list), r.lentSGE, r.lent)
	} else if errno := C.vb_post_extended(q.send.calls.counter(), q.builder, address(list), r.lentSGE, r.lent); errno != 0 {
		result = q.builderFailure(errno, n)
	}
	if result.error != 0 {
		n, err = postFailure("post send", result, n)
	}
	if r.binds {
		rekey(wrs[:n])
	}
	return n, err
}

// admit reports whether wr can follow the requests before it in r, and notes what it needs if so.
func (q *qp) admit(r *run, wr *driver.SendWR, before []driver.SendWR) bool {
	classic := r.classic || !q.builtOps.has(wr.Op) || len(wr.SGEs) > q.builtSGEs()
	needsBuilders := r.needsBuilders || builderOps.has(wr.Op)
	if classic && needsBuilders || wr.Op == driver.OpBind && binds(before, wr.Window) {
		return false
	}
	r.classic, r.needsBuilders, r.binds = classic, needsBuilders, r.binds || wr.Op == driver.OpBind
	return true
}

func binds(wrs []driver.SendWR, w driver.Window) bool {
	for i := range wrs {
		if wrs[i].Op == driver.OpBind && wrs[i].Window == w {
			return true
		}
	}
	return false
}

// rekey tells the windows of the binds that were posted.
func rekey(posted []driver.SendWR) {
	for i := range posted {
		if wr := &posted[i]; wr.Op == driver.OpBind {
			wr.Window.(*window).rekey(wr.RKey)
		}
	}
}

// builderFailure describes the builders' error as vb_post would.
func (q *qp) builderFailure(errno C.int, count int) C.struct_vb_result {
	switch {
	case errno == C.ENOSPC: // Soft-RoCE's word for a full queue, on this path alone
		return C.struct_vb_result{error: C.ENOMEM}
	case q.device.attr.Quirks.Has(driver.QuirkBuildersFailLate): // check has ruled out all its refusals but the doorbell's
		return C.struct_vb_result{count: C.int(count), error: errno}
	}
	return C.struct_vb_result{error: errno}
}

// put stores wr at to, with its payload and the fields of a plain request, and returns their end.
func (r *run) put(to unsafe.Pointer, wr *driver.SendWR) (end unsafe.Pointer) {
	raw, payload := (*C.struct_vb_send_wr)(to), unsafe.Add(to, sendWRSize)
	raw.wr_id, raw.opcode, raw.send_flags = C.uint64_t(wr.ID), C.int(wr.Op), C.uint(wr.Flags)
	raw.imm_data, raw.sg_list = C.uint32_t(swap32(wr.Imm)), address(payload)
	rdma := (*C.struct_vb_wr_rdma)(unsafe.Pointer(&raw.wr))
	rdma.remote_addr, rdma.rkey = C.uint64_t(wr.RemoteAddr), C.uint32_t(wr.RKey)
	switch {
	case wr.Flags&driver.Inline == 0:
		raw.num_sge = C.int(len(wr.SGEs))
		end = putSGEs(payload, wr.SGEs)
	case len(wr.Data) == 0: // even a queue pair with no inline bytes takes it, so the flag must not pass
		raw.send_flags &^= C.VB_SEND_INLINE
		raw.num_sge, end = 0, payload
	default:
		raw.num_sge = 1
		end = r.putInline(payload, wr.Data)
	}
	raw.next = address(end)
	return end
}

// putInline stores the range for data at to, and returns the end of what it stored.
func (r *run) putInline(to unsafe.Pointer, data []byte) unsafe.Pointer {
	end := unsafe.Add(to, sgeSize)
	*(*cSGE)(to) = cSGE{addr: C.uint64_t(uintptr(end)), length: C.uint32_t(len(data))}
	if r.lent == nil {
		r.lent, r.lentSGE = (*C.uint8_t)(&data[0]), address(to)
		return end
	}
	copy(unsafe.Slice((*byte)(end), len(data)), data)
	return unsafe.Add(end, wholeWords(len(data)))
}

// putSpecial sets the fields that a plain request lacks, or uses for something else.
func (q *qp) putSpecial(raw *C.struct_vb_send_wr, wr *driver.SendWR) {
	target, bind := unsafe.Pointer(&raw.wr), &raw.bind_mw.bind_info
	if q.typ == driver.UD {
		ud := (*C.struct_vb_wr_ud)(target)
		ud.ah, ud.remote_qpn, ud.remote_qkey = wr.AH.(*ah).address(), C.uint32_t(wr.DestQP), C.uint32_t(wr.QKey)
	}
	switch wr.Op {
	case driver.OpCompareSwap, driver.OpFetchAdd, driver.OpAtomicWrite:
		atomic := (*C.struct_vb_wr_atomic)(target)
		atomic.remote_addr, atomic.rkey = C.uint64_t(wr.RemoteAddr), C.uint32_t(wr.RKey)
		atomic.compare_add, atomic.swap = C.uint64_t(wr.Operand), C.uint64_t(wr.Swap)
	case driver.OpSendInvalidate, driver.OpLocalInvalidate:
		raw.imm_data = C.uint32_t(wr.RKey)
	case driver.OpFlush:
		bind.length, bind.mw_access_flags = C.uint64_t(wr.Length), flushType(wr.Access)
	case driver.OpBind:
		raw.imm_data = 0 // Soft-RoCE refuses a bind that has one
		raw.bind_mw.mw, raw.bind_mw.rkey = wr.Window.(*window).address(), C.uint32_t(wr.RKey)
		bind.mr, bind.addr = wr.Region.(*mr).address(), C.uint64_t(wr.RemoteAddr)
		bind.length, bind.mw_access_flags = C.uint64_t(wr.Length), C.uint(wr.Access)
	}
}
