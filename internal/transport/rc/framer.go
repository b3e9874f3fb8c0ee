package rc

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A framer turns a chain of requests into work requests, and posts them. A short frame goes inline.
// Any other is gathered from the user's buffers, and from staging memory that holds its header and
// trailer. The send lock guards it.
type framer struct {
	qp             driver.QP
	id, peerID     uint32
	inline, maxSGE int
	domain         *mem.Domain
	shared         *sendResources
	poll           *completion.Queue

	nextFrame uint32
	ringBytes int        // of the staging ring that requests in flight hold
	staging   *mem.Block // for the chain that is being posted
	wrs       []driver.SendWR

	doorbells, bytesCopied uint64
}

// stage finds the memory for a chain of up to n requests from first, and returns how many it covers.
// It returns 0 if there is no memory even for the first.
func (f *framer) stage(first *request, n int, mayUseRing bool) int {
	var last *request // that needs staging
	total, count, before := 0, 0, 0
	for r := first; count < n; r = r.next {
		size := f.plan(r)
		if total+size > slotSize {
			break
		}
		if total == 0 {
			before = count
		}
		if count++; size > 0 {
			total, last = total+size, r
		}
	}
	if last == nil {
		return count
	}
	// A link has at most one long frame's worth of the ring, so that a dead peer does not hold up others.
	block, fromRing := f.shared.stage(total, mayUseRing && f.ringBytes+total <= slotSize)
	switch {
	case block != nil:
	case before == 0 && last != first:
		return f.stage(first, 1, mayUseRing)
	default:
		return before
	}
	f.staging, last.staging = block, block
	if fromRing {
		last.stagedRing = total
		f.ringBytes += total
	}
	return count
}

// plan points the device at a frame's views, if it can reach them all, and returns how many of the
// frame's bytes need staging.
func (f *framer) plan(r *request) int {
	if r.op != driver.OpSend {
		return 0
	}
	r.sges, r.copies, r.staged = r.sges[:0], false, len(r.Body)+r.Kind.Overhead()
	if len(r.Views) == 0 && r.staged <= f.inline {
		r.staged = 0
		return 0
	}
	for i := range r.Views {
		view := &r.Views[i]
		if len(view.Data) == 0 {
			continue // some devices read a length of 0 as 2 GiB
		}
		chunk := view.Block.Chunk()
		lkey, ok := chunk.LKey(f.domain)
		if !ok || len(r.sges)+1 == f.maxSGE {
			r.sges, r.copies = r.sges[:0], true
			r.staged += mem.TotalLen(r.Views)
			break
		}
		chunk.PostedTo(f.poll)
		r.sges = append(r.sges, driver.SGE{Addr: mem.Addr(view.Data), Length: uint32(len(view.Data)), LKey: lkey})
	}
	return r.staged
}

// unstage frees the staging memory of a chain that has completed.
func (f *framer) unstage(r *request) {
	r.staging.Unref()
	f.ringBytes -= r.stagedRing
	r.staging, r.stagedRing = nil, 0
}

// describe finishes the n requests that stage covered. The result is valid until the next call.
func (f *framer) describe(first *request, n int, consumed uint32, flags wire.Flags, window int) []driver.SendWR {
	if n > len(f.wrs) {
		f.wrs = make([]driver.SendWR, min(2*n-1, maxChain))
	}
	var room []byte
	var lkey uint32
	if f.staging != nil {
		room = f.staging.Bytes()
		lkey, _ = f.staging.Chunk().LKey(f.domain)
		f.staging = nil
	}
	r := first
	for i := range f.wrs[:n] {
		wr := &f.wrs[i]
		wr.ID, wr.Op, wr.Flags = requestID(r.op, f.id, uint32(r.Ticket)), r.op, 0
		if r.op != driver.OpSend {
			describeOther(r, wr)
			r = r.next
			continue
		}
		if r.Fence {
			wr.Flags = driver.Fence
		}
		if r.Kind == wire.KindCredit {
			r.Control = wire.Control{Length: uint64(window)}
		}
		trailer := wire.Trailer{Consumed: consumed, Conn: f.peerID, Sequence: f.nextFrame, Flags: r.Flags | flags, Kind: r.Kind}
		f.nextFrame++
		flags = 0
		if r.staged == 0 {
			r.Body = wire.AppendEnd(r.Body, r.HeaderLen, &r.Control, trailer)
			wr.Flags, wr.Data, wr.SGEs = wr.Flags|driver.Inline, r.Body, nil
		} else {
			f.fillStaging(r, room[:0], trailer)
			r.sges = append(r.sges, driver.SGE{Addr: mem.Addr(room), Length: uint32(r.staged), LKey: lkey})
			wr.Data, wr.SGEs, room = nil, r.sges, room[r.staged:]
		}
		r = r.next
	}
	return f.wrs[:n]
}

func (f *framer) fillStaging(r *request, into []byte, trailer wire.Trailer) {
	if r.copies {
		for _, view := range r.Views {
			into = append(into, view.Data...)
		}
		f.bytesCopied += uint64(len(into))
		mem.UnrefAll(r.Views)
		clear(r.Views)
		r.Views = r.Views[:0]
	}
	if len(r.Body) > 0 {
		into = append(into, r.Body...)
	}
	wire.AppendEnd(into, r.HeaderLen, &r.Control, trailer)
}

func describeOther(r *request, wr *driver.SendWR) {
	wr.Data, wr.SGEs = nil, r.sges
	if r.op == driver.OpBind {
		r.window.describeBind(wr)
		return
	}
	wr.RemoteAddr, wr.RKey, wr.Operand, wr.Swap = r.remoteAddr, r.remoteKey, r.operation.Operand, r.operation.Swap
}

func (f *framer) post(wrs []driver.SendWR) error {
	f.doorbells++
	if _, err := f.qp.PostSend(wrs); err != nil {
		return fmt.Errorf("post to the send queue: %w", err)
	}
	return nil
}
