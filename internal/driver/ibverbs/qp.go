//go:build linux

package ibverbs

// #include "call.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// An opSet has the bit 1<<op for each operation in it.
type opSet uint32

const (
	sendOps    opSet = 1<<driver.OpSend | 1<<driver.OpSendImm
	writeOps   opSet = 1<<driver.OpWrite | 1<<driver.OpWriteImm
	atomicOps  opSet = 1<<driver.OpCompareSwap | 1<<driver.OpFetchAdd
	windowOps  opSet = 1<<driver.OpBind | 1<<driver.OpLocalInvalidate | 1<<driver.OpSendInvalidate
	builderOps opSet = 1<<driver.OpFlush | 1<<driver.OpAtomicWrite // these have no classic form
	inlineOps        = sendOps | writeOps | 1<<driver.OpSendInvalidate
)

func (s opSet) has(op driver.Op) bool { return s>>op&1 != 0 }

// operations gives what a queue pair can post, and which of that goes through the builders.
func operations(config driver.QPConfig, has driver.Capability) (all, built opSet) {
	include := func(condition bool, ops opSet) {
		if condition {
			all |= ops
		}
	}
	reliable := config.Type == driver.RC
	include(true, sendOps)
	include(config.Type != driver.UD, writeOps)
	include(config.Type != driver.UD && has.Has(driver.CapWindows), windowOps)
	include(reliable, 1<<driver.OpRead)
	include(reliable && has.Has(driver.CapAtomics), atomicOps)
	if !config.Extended {
		return all, 0
	}
	include(reliable && has.Has(driver.CapAtomicWrite), 1<<driver.OpAtomicWrite)
	include(reliable && has&(driver.CapFlushVisibility|driver.CapFlushPersistence) != 0, 1<<driver.OpFlush)
	if !reliable {
		// Providers disagree about the invalidation builders on UC. The bind must be declared, since
		// mlx5 sizes the send queue for the declared operations, however they are posted.
		return all, all &^ (1<<driver.OpLocalInvalidate | 1<<driver.OpSendInvalidate)
	}
	return all, all
}

// sendOpsFlags converts to IBV_QP_EX_WITH_*, in which each classic operation has the bit 1<<op.
func (s opSet) sendOpsFlags() C.uint64_t {
	flags := C.uint64_t(s &^ builderOps)
	if s.has(driver.OpFlush) {
		flags |= C.VB_QP_EX_WITH_FLUSH
	}
	if s.has(driver.OpAtomicWrite) {
		flags |= C.VB_QP_EX_WITH_ATOMIC_WRITE
	}
	return flags
}

type qp struct {
	object
	device         *device
	num            uint32
	typ            driver.QPType
	caps           driver.QPCaps
	sendCQ, recvCQ *cq
	shared         bool        // whether it receives from an SRQ
	builder        C.uintptr_t // its struct ibv_qp_ex, if it is extended
	ops, builtOps  opSet
	plain          plainLimits
	state          atomic.Uint32 // the last driver.QPState that Modify set

	send poster
	_    [64]byte // the two sides run on different processors
	recv recvQueue
}

func (p *pd) CreateQP(config driver.QPConfig) (driver.QP, error) {
	q, err := p.createQP(config, p.device.attr.Capabilities)
	if err != nil {
		return nil, fmt.Errorf("create %v queue pair: %w", config.Type, err)
	}
	return q, nil
}

func (p *pd) createQP(config driver.QPConfig, has driver.Capability) (*qp, error) {
	d := p.device
	q := &qp{device: d, typ: config.Type, shared: config.SRQ != nil}
	q.ops, q.builtOps = operations(config, has)
	var init C.struct_vb_qp_init_attr
	if err := q.configure(&init, config); err != nil {
		return nil, err
	}
	create, parent := d.lib.createQP, p.ptr
	if config.Extended {
		if !has.Has(driver.CapExtendedQP) {
			return nil, fmt.Errorf("the device has no extended queue pairs: %w", syscall.EOPNOTSUPP)
		}
		create, parent = d.extended.create_qp_ex, d.ptr
		init.comp_mask = C.VB_QP_INIT_ATTR_PD | C.VB_QP_INIT_ATTR_SEND_OPS_FLAGS
		init.pd, init.send_ops_flags = p.address(), q.builtOps.sendOpsFlags()
	}
	ptr, errno := C.vb_make_with(create, parent, unsafe.Pointer(&init))
	if ptr == nil {
		c := config.Caps
		wanted := queueBytes(c.SendDepth, 64+max(c.SendSGE*sgeSize, c.Inline)) + queueBytes(c.RecvDepth, c.RecvSGE*sgeSize)
		return nil, fmt.Errorf("sizes %+v: %w", c, blameMemlock(cause(errno), wanted))
	}
	q.object = newObject("queue pair", ptr, d.lib.destroyQP)
	q.num = uint32((*C.struct_vb_qp)(ptr).qp_num)
	q.caps = driver.QPCaps{
		SendDepth: int(init.cap.max_send_wr), RecvDepth: int(init.cap.max_recv_wr),
		SendSGE: int(init.cap.max_send_sge), RecvSGE: int(init.cap.max_recv_sge),
		Inline: int(init.cap.max_inline_data),
	}
	if d.attr.Quirks.Has(driver.QuirkNoInline) {
		q.caps.Inline = 0
	}
	q.sendCQ.users.Add(1)
	q.recvCQ.users.Add(1)
	q.openSend()
	q.recv.open(d, d.ops.post_recv, ptr, q.caps.RecvSGE)
	if config.Extended {
		if q.builder = address(C.vb_make(d.lib.qpToQPEx, ptr)); q.builder == 0 {
			_ = q.Close() // nothing can be using it yet
			return nil, fmt.Errorf("the provider has no builders: %w", syscall.EOPNOTSUPP)
		}
	}
	return q, nil
}

// configure checks config, and copies it to init and to the queue pair.
func (q *qp) configure(init *C.struct_vb_qp_init_attr, config driver.QPConfig) error {
	d, caps := q.device, config.Caps
	if config.Type < driver.RC || config.Type > driver.UD {
		return invalid("the type must be RC, UC or UD")
	}
	if err := d.attr.CheckQP(config); err != nil {
		return err
	}
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	if q.sendCQ == nil || q.recvCQ == nil || q.sendCQ.device != d || q.recvCQ.device != d {
		return invalid("it needs completion queues of its own context")
	}
	if q.shared {
		shared, ok := config.SRQ.(*srq)
		if !ok || shared.device != d {
			return invalid("the shared receive queue belongs to another context")
		}
		init.srq, caps.RecvDepth, caps.RecvSGE = shared.address(), 0, 0
	}
	init.qp_type, init.send_cq, init.recv_cq = C.int(config.Type), q.sendCQ.address(), q.recvCQ.address()
	init.cap = C.struct_vb_qp_cap{
		max_send_wr: C.uint32_t(caps.SendDepth), max_recv_wr: C.uint32_t(caps.RecvDepth),
		// Inline data is posted as one range.
		max_send_sge: C.uint32_t(max(caps.SendSGE, 1)), max_recv_sge: C.uint32_t(caps.RecvSGE),
		max_inline_data: C.uint32_t(caps.Inline),
	}
	return checkBounds(
		bound{"SendDepth", caps.SendDepth, 0, d.attr.MaxQPDepth},
		bound{"RecvDepth", caps.RecvDepth, 0, d.attr.MaxQPDepth},
		bound{"SendSGE", caps.SendSGE, 0, d.attr.MaxSGE},
		bound{"RecvSGE", caps.RecvSGE, 0, d.attr.MaxSGE},
		bound{"Inline", caps.Inline, 0, math.MaxInt32})
}

func (q *qp) Num() uint32 { return q.num }

func (q *qp) Caps() driver.QPCaps { return q.caps }

func (q *qp) Extended() bool { return q.builder != 0 }

func (q *qp) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	var raw C.struct_vb_qp_attr
	if err := cmp.Or(q.device.attr.CheckModify(attr, mask), setQPAttr(&raw, attr, mask)); err != nil {
		return failed("modify queue pair", err)
	}
	result, errno := C.vb_modify(q.device.lib.modifyQP, q.ptr, unsafe.Pointer(&raw), C.int(mask))
	if result != 0 {
		return q.explain(resultError(result, errno), attr.State, mask)
	}
	if mask&driver.AttrState != 0 {
		q.state.Store(uint32(attr.State))
	}
	return nil
}

// explain replaces the kernel's bare EINVAL if the state or the choice of attributes was at fault.
func (q *qp) explain(err error, to driver.QPState, mask driver.QPMask) error {
	if now, queryErr := q.Query(); queryErr == nil && errors.Is(err, syscall.EINVAL) {
		if mask&driver.AttrState == 0 {
			to = now.State
		}
		if reason := driver.CheckTransition(q.typ, now.State, to, mask); reason != nil {
			return reason
		}
	}
	return failed("modify queue pair", err)
}

func (q *qp) Query() (driver.QPAttr, error) {
	const all = driver.AttrState | driver.AttrAccess | driver.AttrPKeyIndex | driver.AttrPort |
		driver.AttrQKey | driver.AttrPath | driver.AttrMTU | driver.AttrTimeout | driver.AttrRetries |
		driver.AttrRNRRetries | driver.AttrRecvPSN | driver.AttrMaxReadsOut | driver.AttrMinRNRTimer |
		driver.AttrSendPSN | driver.AttrMaxReadsIn | driver.AttrDestQP
	var raw C.struct_vb_qp_attr
	var init C.struct_vb_qp_init_attr
	result, errno := C.vb_query_qp(q.device.lib.queryQP, q.ptr, &raw, C.int(all), &init)
	return goQPAttr(&raw), failed("query queue pair", resultError(result, errno))
}

func (q *qp) PostRecv(wrs []driver.RecvWR) (int, error) {
	switch {
	case q.shared:
		return 0, invalid("post receive: the queue pair uses a shared receive queue")
	case driver.QPState(q.state.Load()) == driver.StateReset:
		return 0, invalid("post receive: the queue pair is in %v", driver.StateReset)
	}
	return q.recv.post(wrs)
}

func (q *qp) AttachMulticast(group driver.GID, lid uint16) error {
	return failed("attach to multicast group "+group.String(), q.multicast(q.device.lib.attachMcast, group, lid))
}

func (q *qp) DetachMulticast(group driver.GID, lid uint16) error {
	return failed("detach from multicast group "+group.String(), q.multicast(q.device.lib.detachMcast, group, lid))
}

func (q *qp) multicast(change function, group driver.GID, lid uint16) error {
	gid := cGID(group)
	result, errno := C.vb_multicast(change, q.ptr, &gid, C.uint16_t(lid))
	return resultError(result, errno)
}

func (q *qp) Close() error {
	if err := q.object.Close(); err != nil {
		return err
	}
	q.send.close(q.device)
	q.recv.close(q.device)
	q.sendCQ.users.Add(-1)
	q.recvCQ.users.Add(-1)
	return nil
}
