//go:build linux

package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A request is an entry of a send queue, or a peer's read or atomic that awaits its answer.
type request struct {
	next     *request
	id       uint64
	op       driver.Op
	flags    driver.SendFlags
	status   driver.Status // of a failure found on this side
	executed bool          // a local operation must not be repeated when the queue goes back
	length   uint32
	sges     []driver.SGE
	data     []byte // a copy of the inline payload, kept in case it must be sent again
	extension

	psn    uint32 // of one that awaits its answer
	destQP uint32
	access driver.Access
	window *window
	region *region
	ah     *ah
}

func (d *Device) newRequest(wr *driver.SendWR) *request {
	r := d.requests.get()
	r.next, r.id, r.op, r.flags, r.status, r.executed = nil, wr.ID, wr.Op, wr.Flags, 0, false
	return r
}

func (d *Device) freeRequest(r *request) {
	if r.window != nil || r.ah != nil {
		r.window, r.region, r.ah = nil, nil, nil
	}
	d.requests.put(r)
}

func (q *qp) PostSend(wrs []driver.SendWR) (n int, err error) {
	d := q.dev
	if d.faults != nil {
		for i := range wrs {
			if wrs[i].Flags&driver.Inline == 0 {
				d.faults.showPost(wrs[i].Op, wrs[i].SGEs)
			}
		}
	}
	if err := d.begin(CallPostSend); err != nil {
		return 0, err
	}
	switch {
	case q.closed:
		err = errClosed
	case q.attr.State < driver.StateRTS, q.refusesLatePosts():
		err = invalid("cannot post a send in state %v", q.attr.State)
	default:
		n, err = q.enqueueAll(wrs)
		q.startSending()
	}
	d.finish(CallPostSend)
	return n, d.rejected(err)
}

// enqueueAll takes the requests before the first bad one; or, like ibv_wr_complete, none of them.
func (q *qp) enqueueAll(wrs []driver.SendWR) (n int, err error) {
	o := &q.out
	head, next, tail := o.head, o.next, o.tail
	for ; n < len(wrs); n++ {
		if err = q.enqueue(&wrs[n]); err != nil {
			break
		}
	}
	if err != nil && q.extended {
		if o.head, o.next, o.tail = head, next, tail; head != nil {
			tail.next = nil
		}
		o.slots.used -= n
		return 0, err
	}
	for i := range wrs[:n] {
		if wr := &wrs[i]; wr.Op == driver.OpBind {
			wr.Window.(*window).posted.Store(wr.RKey)
		}
	}
	return n, err
}

// startSending sends what it can of the queue, and arranges for the rest.
func (q *qp) startSending() {
	switch l := q.link; {
	case q.attr.State != driver.StateRTS:
		q.flushSends()
	case l == nil:
		q.sendDatagrams(nil)
	default:
		if q.schedule(l); l.transmit(postBytes) {
			for l.err != nil && l.transmit(postBytes) {
				continue // no poll visits an ended link
			}
			q.dev.kick()
		}
	}
}

func (q *qp) enqueue(wr *driver.SendWR) error {
	o := &q.out
	inline := wr.Flags&driver.Inline != 0
	switch {
	case !among(wr.Op, q.allowed):
		return fmt.Errorf("this %v queue pair cannot do %v: %w: %w", q.typ, wr.Op, syscall.EOPNOTSUPP, syscall.EINVAL)
	case inline && !among(wr.Op, opsPayload|1<<driver.OpAtomicWrite):
		return invalid("%v cannot be inline", wr.Op)
	case inline && len(wr.Data) > q.caps.Inline:
		return invalid("%d bytes inline, and the queue pair takes %d", len(wr.Data), q.caps.Inline)
	case !inline && len(wr.SGEs) > q.caps.SendSGE:
		return invalid("%d SGEs, and the queue pair takes %d", len(wr.SGEs), q.caps.SendSGE)
	case o.slots.used == q.caps.SendDepth:
		return fmt.Errorf("all %d slots of the send queue are taken: %w", q.caps.SendDepth, syscall.ENOMEM)
	}

	r := q.dev.newRequest(wr)
	var length uint64
	if inline {
		r.data = append(r.data[:0], wr.Data...)
		length = uint64(len(wr.Data))
		if q.dev.model.CorruptsInline {
			corrupt(r.data)
		}
	} else {
		r.sges = r.sges[:0]
		for _, sge := range wr.SGEs {
			r.sges = append(r.sges, sge)
			length += uint64(sge.Length)
		}
	}
	if r.length = uint32(length); length > uint64(q.dev.model.MaxMessage) {
		r.status = driver.StatusLocalLength
	}
	if wr.Op != driver.OpSend || q.typ == driver.UD {
		if err := q.describe(r, wr); err != nil {
			q.dev.freeRequest(r)
			return err
		}
	}

	if o.push(r); o.next == nil {
		o.next = r
	}
	return nil
}

// describe fills in and checks what a request needs beyond a plain send.
func (q *qp) describe(r *request, wr *driver.SendWR) error {
	d := q.dev
	r.extension = extension{imm: wr.Imm, key: wr.RKey, addr: wr.RemoteAddr, operand: wr.Operand, swap: wr.Swap}
	if !among(r.op, opsPayload|opsAnswered) {
		r.length = 0
	}
	switch {
	case q.typ == driver.UD:
		return q.describeDatagram(r, wr)
	case among(r.op, opsAnswered) && q.attr.MaxReadsOut == 0 && q.attr.State == driver.StateRTS:
		return invalid("%v would wait for ever on a queue pair whose MaxReadsOut is 0", r.op)
	case among(r.op, opsAtomic|1<<driver.OpAtomicWrite) && r.addr%8 != 0:
		return invalid("%v at %#x, which is not a multiple of 8", r.op, r.addr)
	case among(r.op, opsAtomic) && r.length != 8:
		return invalid("%v needs 8 bytes for its result, not %d", r.op, r.length)
	case r.op == driver.OpFlush:
		visibility := wr.Access == driver.AccessFlushVisibility && d.model.has(driver.CapFlushVisibility)
		persistence := wr.Access == driver.AccessFlushPersistence && d.model.has(driver.CapFlushPersistence)
		if !visibility && !persistence {
			return invalid("the device cannot flush with the rights %q", wr.Access)
		}
		r.imm, r.operand = uint32(wr.Access), wr.Length
	case r.op == driver.OpBind:
		w, _ := wr.Window.(*window)
		under, _ := wr.Region.(*region)
		if w == nil || under == nil || w.pd.dev != d || under.pd.dev != d {
			return invalid("a bind needs a window and a region of this context")
		}
		r.window, r.region, r.access, r.operand = w, under, wr.Access, wr.Length
	}
	return nil
}

// load sets the device's spans to n bytes of a request's payload, or marks the request as failed.
func (q *qp) load(r *request, offset, n uint32) bool {
	if r.flags&driver.Inline != 0 {
		q.dev.spans = append(q.dev.spans[:0], r.data[offset:offset+n])
	} else if !q.pd.gather(r.sges, offset, n, 0) {
		r.status = driver.StatusLocalProtection
		return false
	}
	return true
}
