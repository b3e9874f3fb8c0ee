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
	filler        wire.Kind // of a frame that is sent only for its completion
}

// Abilities implements transport.Remote.
func (a *remoteAccess) Abilities() transport.Abilities { return a.abilities }

// Slicing implements transport.Remote.
func (a *remoteAccess) Slicing() transport.Slicing { return transport.SlicingFor(int(a.queue.depth)) }

// CanOffer refuses read-only memory on a NIC: the kernel pins a region that allows windows for writing.
func (a *remoteAccess) CanOffer(view mem.View) bool {
	return a.abilities.Windows == nil && (writable(view) || a.abilities.ReadOnly) && a.windows.offers < maxOffers
}

func writable(view mem.View) bool { return view.Block.Chunk().Access()&driver.AccessLocalWrite != 0 }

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
	w.region = shared
	if pinned && p.region != nil {
		w.region, w.own = p.region.MR, p.region
	}
	a.windows.bind(w, view, use)
	view.Block.Chunk().PostedTo(a.queue.poll)
	if q := a.queue; a.bindsMustLead && q.queued != q.retired {
		q.Next(a.filler, 0).Confirm = true // the bind waits for its completion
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
	local := op.Local
	p, _ := prepared.(*pin)
	if p != nil && p.bounce != nil {
		local = mem.View{Block: p.bounce, Data: p.bounce.Bytes()}
	}
	lkey, usable := local.Block.Chunk().LKey(a.memory.domain)
	if p != nil && p.region != nil {
		lkey, usable = p.region.MR.LKey(), true
	}
	if !usable && len(local.Data) > 0 {
		return false
	}
	op.Local.Block.Chunk().PostedTo(a.queue.poll)
	var last *request
	for _, b := range op.Blocks {
		last = a.request(&op, local.Data[b.Local:][:b.Len], lkey, b.Remote)
	}
	for offset := 0; op.Blocks == nil && (last == nil || offset < len(local.Data)); offset += maxRequest {
		last = a.request(&op, local.Data[offset:min(len(local.Data), offset+maxRequest)], lkey, offset)
		last.Confirm = true // on a slow link, these completions show that the peer is alive
	}
	last.Confirm, last.operation, last.pin = true, op, p
	return true
}

func (a *remoteAccess) request(op *transport.Operation, local []byte, lkey uint32, offset int) *request {
	r := a.queue.enqueueOther(op.Op)
	if len(local) > 0 {
		r.sges = append(r.sges, driver.SGE{Addr: mem.Addr(local), Length: uint32(len(local)), LKey: lkey})
	}
	r.Confirm, r.remoteAddr, r.remoteKey = false, op.Addr+uint64(offset), op.Key
	return r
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
	if p := r.pin; p != nil {
		if p.bounce != nil && op.Op == driver.OpRead && err == nil {
			err = mem.Guard(func() { copyBack(op, p.bounce.Bytes()) })
		}
		p.Close()
	}
	if op.Op == driver.OpFetchAdd || op.Op == driver.OpCompareSwap {
		op.Value = binary.NativeEndian.Uint64(op.Local.Data)
	}
	if op.Transfer != 0 && err == nil {
		a.queue.poll.SliceMoved()
	}
	op.Local.Block.Unref()
	a.queue.handler.Completed(op, err)
	op.Local, op.Blocks, op.Future, r.pin = mem.View{}, nil, completion.Future{}, nil
}

// copyBack leaves alone the bytes between an operation's blocks, which others may have written meanwhile.
func copyBack(op *transport.Operation, bounce []byte) {
	if op.Blocks == nil {
		copy(op.Local.Data, bounce)
	}
	for _, b := range op.Blocks {
		copy(op.Local.Data[b.Local:][:b.Len], bounce[b.Local:])
	}
}

// Abandon implements transport.Remote.
func (a *remoteAccess) Abandon(err error) {
	a.abandon(err, func(op *transport.Operation) bool { return !op.Future.IsZero() })
}

// abandon reports the chosen operations as failed, and leaves them their memory.
func (a *remoteAccess) abandon(err error, chosen func(*transport.Operation) bool) {
	for _, r := range [...]*request{a.queue.inFlight.head, a.queue.waiting.head} {
		for ; r != nil; r = r.next {
			if op := &r.operation; chosen(op) {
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
