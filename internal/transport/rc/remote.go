package rc

import (
	"encoding/binary"
	"errors"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// remoteAccess implements transport.Remote with one-sided operations and type 2 memory windows. The
// send lock guards it.
type remoteAccess struct {
	queue         *sendQueue
	memory        *memory
	windows       windowSet
	abilities     transport.Abilities
	exactRegions  bool
	bindsMustLead bool
}

// Abilities implements transport.Remote.
func (a *remoteAccess) Abilities() transport.Abilities { return a.abilities }

// CanOffer refuses read-only memory on a NIC: the kernel pins a region that allows windows for writing.
func (a *remoteAccess) CanOffer(view mem.View) bool {
	return a.abilities.Windows == nil && (writable(view) || !a.memory.pins) && a.windows.offers < maxOffers
}

func writable(view mem.View) bool { return view.Block.Chunk().Access()&driver.AccessLocalWrite != 0 }

// sharedRegion returns the region that view's chunk already has, if a window with these rights may
// go over it. A peer's writes to a region with relaxed ordering could overtake each other.
func (a *remoteAccess) sharedRegion(view mem.View, rights driver.Access) driver.MR {
	chunk := view.Block.Chunk()
	registration, ok := chunk.Registered(a.memory.domain)
	if !ok || a.exactRegions || !writable(view) || chunk.Relaxed(a.memory.domain) && rights != driver.AccessRemoteRead {
		return nil
	}
	return registration.MR
}

// A pin holds what one use of some memory lacked.
type pin struct {
	n      int
	region driver.MR // nil if the chunk's own will do
	window *window   // nil for the local side of an operation
	closer *deferredCloser
}

func (p *pin) Len() int { return p.n }

func (p *pin) Close() {
	if p.region != nil {
		p.closer.add(p.region)
	}
	if p.window != nil {
		p.closer.add(&p.window.handle)
	}
}

// Pin implements transport.Remote.
func (a *remoteAccess) Pin(view mem.View, use transport.Use) (_ transport.Pin, err error) {
	p := &pin{n: len(view.Data), closer: &a.memory.closer}
	if !use.Partial && (use.Rights == 0 || !a.exactRegions) {
		a.memory.Register(view.Block)
	}
	_, usable := view.Block.Chunk().LKey(a.memory.domain)
	access := view.Block.Chunk().Access() & driver.AccessLocalWrite
	if use.Rights != 0 {
		usable, access = a.sharedRegion(view, use.Rights) != nil, driver.AccessWindowBind
		if use.Rights != driver.AccessRemoteRead {
			access |= driver.AccessLocalWrite
		}
		if p.window, err = a.getWindow(use, usable); err != nil {
			return nil, err
		}
	}
	if !usable {
		if p.region, p.n, err = a.memory.registerAlone(view.Data, access, use.Partial); err != nil {
			p.Close()
			return nil, err
		}
	}
	return p, nil
}

// getWindow makes a new window if the lack of one is all that called for a pin. One may have become
// spare since, but then the link would stay one short.
func (a *remoteAccess) getWindow(use transport.Use, lacked bool) (*window, error) {
	if !lacked || !use.Partial {
		a.queue.mu.Lock()
		w := a.windows.takeSpare(use)
		a.queue.mu.Unlock()
		if w != nil {
			return w, nil
		}
	}
	return newWindow(a.memory.domain.PD())
}

// Expose queues the bind of a window.
func (a *remoteAccess) Expose(view mem.View, use transport.Use, prepared transport.Pin) transport.Exposure {
	var w *window
	shared := a.sharedRegion(view, use.Rights)
	p, pinned := prepared.(*pin)
	if pinned {
		w = p.window
	} else if shared != nil {
		w = a.windows.takeSpare(use)
	}
	if w == nil {
		return nil
	}
	w.region, w.ownsRegion = shared, false
	if pinned && p.region != nil {
		w.region, w.ownsRegion = p.region, true
	}
	a.windows.bind(w, view, use)
	view.Block.Chunk().PostedTo(a.queue.poll)
	if q := a.queue; a.bindsMustLead && q.queued != q.retired {
		q.Next(wire.KindCredit, 0).Confirm = true // the bind waits for its completion
	}
	a.queue.enqueueOther(driver.OpBind).window = w
	return w
}

// Invalidate queues the invalidation of a window.
func (a *remoteAccess) Invalidate(e transport.Exposure, done func()) {
	w, _ := e.(*window)
	w.invalidated = done
	r := a.queue.enqueueOther(driver.OpLocalInvalidate)
	r.window, r.remoteKey = w, w.key
}

// Post cuts an operation into requests that every device can take. They complete in order, so the last
// one's completion is that of them all.
func (a *remoteAccess) Post(op transport.Operation, prepared transport.Pin) bool {
	chunk := op.Local.Block.Chunk()
	lkey, usable := chunk.LKey(a.memory.domain)
	var region driver.MR
	if p, ok := prepared.(*pin); ok && p.region != nil {
		region, lkey, usable = p.region, p.region.LKey(), true
	}
	if !usable && len(op.Local.Data) > 0 {
		return false
	}
	chunk.PostedTo(a.queue.poll)
	for rest, addr := op.Local.Data, op.Addr; ; {
		part := rest[:min(len(rest), maxRequest)]
		r := a.queue.enqueueOther(op.Op)
		if len(part) > 0 {
			r.sges = append(r.sges, driver.SGE{Addr: mem.Addr(part), Length: uint32(len(part)), LKey: lkey})
		}
		r.remoteAddr, r.remoteKey = addr, op.Key
		if rest, addr = rest[len(part):], addr+uint64(len(part)); len(rest) == 0 {
			r.operation, r.region = op, region
			return true
		}
	}
}

// finish ends a request that is not a frame. An operation's memory is given back first, so that
// whoever learns of the outcome finds it free.
func (a *remoteAccess) finish(r *request, err error) {
	if r.op == driver.OpLocalInvalidate && err == nil {
		a.windows.unbind(r.window)
	}
	r.window = nil
	op := &r.operation
	if op.Local.Block == nil {
		return
	}
	if r.region != nil {
		a.memory.closer.add(r.region)
	}
	op.Length = len(op.Local.Data)
	if op.Op == driver.OpFetchAdd || op.Op == driver.OpCompareSwap {
		op.Value = binary.NativeEndian.Uint64(op.Local.Data)
	}
	op.Local.Block.Unref()
	a.queue.handler.Completed(op, err)
	op.Local, op.Future, r.region = mem.View{}, completion.Future{}, nil
}

// Abandon implements transport.Remote.
func (a *remoteAccess) Abandon(err error) {
	for _, r := range [...]*request{a.queue.inFlight.head, a.queue.waiting.head} {
		for ; r != nil; r = r.next {
			if op := &r.operation; !op.Future.IsZero() {
				a.queue.handler.Completed(op, err)
				op.Future = completion.Future{}
			}
		}
	}
}

func (a *remoteAccess) closeSpareWindows() { a.windows.closeSpare() }

// closeWindows frees every window, as a queue pair cannot be destroyed while one is bound to it. It
// is called without the send lock, once the link has ended.
func (a *remoteAccess) closeWindows() error {
	a.queue.mu.Lock()
	a.windows.closeSpare()
	bound := a.windows.bound
	a.windows.bound = nil
	a.queue.mu.Unlock()
	a.memory.closer.flush()
	var failures error
	for _, w := range bound {
		failures = errors.Join(failures, w.close())
	}
	return failures
}
