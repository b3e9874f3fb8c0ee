package rc

import (
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A framer turns a chain of requests into work requests. It chooses each frame's
// layout, and stages the bytes that are neither inline nor in the user's buffers. The send lock guards it.
type framer struct {
	qp             driver.QP
	id, peerID     uint32
	inline, maxSGE int
	bare           bool // frames may go without a trailer
	domain         *mem.Domain
	stagingArea    *staging
	poll           *completion.Queue

	nextFrame  uint32
	consumed   uint32 // the credit to return, and the credit window, for the chain that is being posted
	window     int
	reported   uint32 // the credit that the last trailer returned
	share      int    // of staging memory, that requests in flight hold
	staging    []byte // what is left of the chain's block
	stagingKey uint32
	wrs        []driver.SendWR

	bytesCopied uint64
}

// stage finds the memory for a chain of up to n requests from first, and returns how many it covers.
// It returns 0 if there is no memory even for the first.
func (f *framer) stage(first *request, n int, admitted bool) int {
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
	block, share := f.stagingArea.take(total, f.share, admitted)
	switch {
	case block != nil:
	case before == 0 && last != first:
		return f.stage(first, 1, admitted)
	default:
		return before
	}
	f.staging, last.staging = block.Bytes(), block
	f.stagingKey, _ = block.Chunk().LKey(f.domain)
	last.share = share
	f.share += share
	return count
}

// plan chooses a frame's layout, and returns how many of its bytes need staging.
func (f *framer) plan(r *request) int {
	if r.op != driver.OpSend {
		return 0
	}
	staged := len(r.Body) + r.Kind.Overhead()
	if len(r.Views) == 0 && staged <= f.inline {
		r.layout = inline
		return 0
	}
	sges := r.sges[:0]
	r.layout = gathered
	for i := range r.Views {
		view := &r.Views[i]
		if len(view.Data) == 0 {
			continue // some devices read a length of 0 as 2 GiB
		}
		chunk := view.Block.Chunk()
		lkey, ok := chunk.LKey(f.domain)
		if !ok || len(sges)+1 == f.maxSGE {
			r.layout, sges, staged = copied, sges[:0], staged+mem.TotalLen(r.Views)
			break
		}
		chunk.PostedTo(f.poll)
		sges = append(sges, driver.SGE{Addr: mem.Addr(view.Data), Length: uint32(len(view.Data)), LKey: lkey})
	}
	if f.bare && r.Kind == wire.KindData && staged == wire.TrailerSize && len(sges) > 0 && r.Flags == 0 && f.consumed == f.reported {
		r.layout, staged = bare, 0
	}
	r.sges, r.staged = sges, staged
	return staged
}

// unstage frees the staging memory of a chain that has completed.
func (f *framer) unstage(r *request) {
	r.staging.Unref()
	f.share -= r.share
	r.staging, r.share = nil, 0
}

// describe finishes the n requests that stage covered. The result is valid until the next call.
func (f *framer) describe(first *request, n int) []driver.SendWR {
	wrs := f.workRequests(n)
	r := first
	for i := range wrs {
		wr := &wrs[i]
		wr.ID, wr.Op, wr.Flags = requestID(r.op, f.id, uint32(r.Ticket)), r.op, 0
		switch {
		case r.op != driver.OpSend:
			describeOther(r, wr)
		case r.layout == bare:
			wr.Op, wr.Imm, wr.SGEs = driver.OpSendImm, uint32(wire.NewBareTag(f.peerID, f.nextFrame)), r.sges
			f.nextFrame++
		case r.layout == inline:
			f.describeInline(r, wr)
		default:
			f.describeStaged(r, wr)
		}
		if r.Fence {
			wr.Flags |= driver.Fence
		}
		r = r.next
	}
	return wrs
}

func (f *framer) workRequests(n int) []driver.SendWR {
	if n > len(f.wrs) {
		f.wrs = make([]driver.SendWR, min(2*n-1, maxChain))
	}
	return f.wrs[:n]
}

// appendEnd appends what follows a frame's header.
func (f *framer) appendEnd(to []byte, r *request) []byte {
	if r.Kind == wire.KindCredit {
		r.Control = wire.Control{Length: uint64(f.window)}
	}
	trailer := wire.Trailer{Consumed: f.consumed, Conn: f.peerID, Sequence: f.nextFrame, Flags: r.Flags, Kind: r.Kind}
	f.nextFrame++
	f.reported = f.consumed
	return wire.AppendEnd(to, r.HeaderLen, &r.Control, trailer)
}

func (f *framer) describeInline(r *request, wr *driver.SendWR) {
	r.Body = f.appendEnd(r.Body, r)
	wr.Flags, wr.Data, wr.SGEs = driver.Inline, r.Body, nil
}

func (f *framer) describeStaged(r *request, wr *driver.SendWR) {
	into := f.staging[:0]
	if r.layout == copied {
		for _, view := range r.Views {
			into = append(into, view.Data...)
		}
		f.bytesCopied += uint64(len(into))
		mem.UnrefAll(r.Views)
		r.dropViews()
	}
	if len(r.Body) > 0 {
		into = append(into, r.Body...)
	}
	f.appendEnd(into, r)
	r.sges = append(r.sges, driver.SGE{Addr: mem.Addr(f.staging), Length: uint32(r.staged), LKey: f.stagingKey})
	wr.SGEs, f.staging = r.sges, f.staging[r.staged:]
}

func describeOther(r *request, wr *driver.SendWR) {
	wr.SGEs = r.sges
	if r.op == driver.OpBind {
		r.window.describeBind(wr)
		return
	}
	wr.RemoteAddr, wr.RKey, wr.Operand, wr.Swap = r.remoteAddr, r.remoteKey, r.operation.Operand, r.operation.Swap
}
