//go:build linux

package ibverbs

// #include "abi.h"
import "C"

import "github.com/verbena-rdma/verbena/internal/driver"

// plainLimits recognise a plain request: a send, write or read on a connection, which check would
// pass, which any run can take, and which has no field for putSpecial to set.
type plainLimits struct {
	ops, inlineOps opSet
	sges, inline   int
}

func (q *qp) plainLimits() plainLimits {
	if q.typ == driver.UD {
		return plainLimits{}
	}
	ops := q.ops & (sendOps | writeOps | 1<<driver.OpRead)
	limits := plainLimits{ops: ops, inlineOps: ops & inlineOps, sges: q.caps.SendSGE, inline: q.caps.Inline}
	if q.builtOps != 0 {
		limits.sges = q.builtSGEs()
	}
	return limits
}

func (l *plainLimits) cover(wr *driver.SendWR) bool {
	if wr.Flags&driver.Inline != 0 {
		return l.inlineOps.has(wr.Op) && len(wr.SGEs) <= l.sges && len(wr.Data) <= l.inline
	}
	return l.ops.has(wr.Op) && len(wr.SGEs) <= l.sges
}

// builtSGEs is the most ranges that a request may have in the builders.
func (q *qp) builtSGEs() int {
	if q.device.attr.Quirks.Has(driver.QuirkBuildsOneRange) {
		return min(q.caps.SendSGE, 1)
	}
	return q.caps.SendSGE
}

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
