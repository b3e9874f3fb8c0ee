package packet

import (
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// remote implements transport.Remote with requests that the peer's poller carries out. Nothing needs
// a pin. The send lock guards it.
type remote struct {
	outbox  *Outbox
	exposed map[uint32]*exposure
	spare   *exposure
	// Grants count their keys up and messages down, so that traffic cannot bring a grant's key round.
	lastGrant, lastOffer uint32
}

// An exposure is memory that the peer may reach.
type exposure struct {
	key         uint32
	view        mem.View
	rights      driver.Access
	invalidated func()
	next        *exposure
}

func (e *exposure) Key() uint32       { return e.key }
func (e *exposure) Route() wire.Route { return wire.Route{} }

func (r *remote) Abilities() transport.Abilities {
	return transport.Abilities{Reads: true, Atomics: true, ReadOnly: true, AnySize: true}
}

func (r *remote) Slicing() transport.Slicing { return transport.SlicingFor(depth) }

func (r *remote) CanOffer(mem.View) bool { return true }

// A pin holds nothing but its length.
type pin int

func (p pin) Len() int { return int(p) }
func (p pin) Close()   {}

func (r *remote) Pin(view mem.View, _ transport.Use) (transport.Pin, error) {
	return pin(len(view.Data)), nil
}

func (r *remote) Expose(view mem.View, use transport.Use, _ transport.Pin) transport.Exposure {
	e := r.spare
	if e == nil {
		e = new(exposure)
	}
	r.spare = e.next
	*e = exposure{key: r.newKey(use), view: view, rights: use.Rights}
	if r.exposed == nil {
		r.exposed = map[uint32]*exposure{}
	}
	r.exposed[e.key] = e
	view.Block.Ref(1)
	view.Block.Chunk().PostedTo(r.outbox.link.shard.Queue)
	return e
}

func (r *remote) newKey(use transport.Use) (key uint32) {
	const offerBit = 1 << 31
	for key == 0 || r.exposed[key] != nil {
		if use.Partial {
			r.lastOffer--
			key = r.lastOffer | offerBit
		} else {
			r.lastGrant++
			key = r.lastGrant &^ offerBit
		}
	}
	return key
}

// Invalidate takes the rights away at once. The memory is held until the answers before it have left.
func (r *remote) Invalidate(exposed transport.Exposure, done func()) {
	e, _ := exposed.(*exposure)
	e.rights, e.invalidated = 0, done
	r.outbox.enqueue(kindInvalidate).exposure = e
}

func (r *remote) close(e *exposure) {
	done := e.invalidated
	delete(r.exposed, e.key)
	e.view.Block.Unref()
	*e = exposure{next: r.spare}
	r.spare = e
	if done != nil {
		done()
	}
}

func (r *remote) closeAll() {
	for _, e := range r.exposed {
		e.view.Block.Unref()
	}
	r.exposed, r.spare = nil, nil
}

// Post makes a request of each block. They are answered in order, so the last one completes the operation.
func (r *remote) Post(op transport.Operation, _ transport.Pin) bool {
	if op.Blocks == nil {
		r.request(&op, op.Local, op.Addr).operation = op
		return true
	}
	var last *Packet
	for _, b := range op.Blocks {
		last = r.request(&op, mem.View{Block: op.Local.Block, Data: op.Local.Data[b.Local:][:b.Len]}, op.Addr+uint64(b.Remote))
		last.operation.Op = op.Op
	}
	last.operation = op
	return true
}

func (r *remote) request(op *transport.Operation, local mem.View, addr uint64) *Packet {
	p := r.outbox.enqueue(kindRead)
	p.local, p.Control = local, wire.Control{Key: op.Key, Addr: addr, Offset: op.Operand, Length: op.Swap}
	switch op.Op {
	case driver.OpWrite:
		local.Block.Ref(1)
		p.Kind, p.Views = kindWrite, append(p.Views, local)
	case driver.OpFetchAdd:
		p.Kind = kindFetchAdd
	case driver.OpCompareSwap:
		p.Kind = kindCompareSwap
	default:
		p.Control.Length = uint64(len(local.Data))
	}
	local.Block.Chunk().PostedTo(r.outbox.link.shard.Queue)
	return p
}

func (r *remote) Abandon(err error) {
	o := r.outbox
	for _, p := range [...]*Packet{o.awaiting.first, o.waiting.first} {
		for ; p != nil; p = p.next {
			if op := &p.operation; !op.Future.IsZero() {
				o.link.handler.Completed(op, err)
				op.Future = completion.Future{}
			}
		}
	}
}

// open returns, with a reference, the n bytes that a request names, if its key has the right to them.
func (r *remote) open(c *wire.Control, n uint64, right driver.Access) (view mem.View, ok bool) {
	e := r.exposed[c.Key]
	if e == nil || e.rights&right == 0 {
		return mem.View{}, false
	}
	offset, size := c.Addr-mem.Addr(e.view.Data), uint64(len(e.view.Data))
	if offset > size || n > size-offset {
		return mem.View{}, false
	}
	e.view.Block.Ref(1)
	return mem.View{Block: e.view.Block, Data: e.view.Data[offset:][:n]}, true
}

// serve carries out a read or an atomic operation and queues its answer, unless it must be refused.
func (r *remote) serve(h *head) (ok bool) {
	if h.Kind == kindRead {
		view, ok := r.open(&h.Control, h.Length, driver.AccessRemoteRead)
		if ok {
			p := r.outbox.enqueue(kindAnswer)
			p.Views = append(p.Views, view)
		}
		return ok
	}
	const wordSize = 8
	view, ok := r.open(&h.Control, wordSize, driver.AccessRemoteAtomic)
	if !ok {
		return false
	}
	defer view.Block.Unref()
	var found uint64
	if h.Addr%wordSize != 0 || mem.Guard(func() { found = apply(h, (*uint64)(unsafe.Pointer(&view.Data[0]))) }) != nil {
		return false
	}
	r.outbox.enqueue(kindAnswer).Control.Offset = found
	return true
}

// apply does an atomic operation, and returns what it found.
func apply(h *head, word *uint64) uint64 {
	if h.Kind == kindFetchAdd {
		return atomic.AddUint64(word, h.Offset) - h.Offset
	}
	for {
		found := atomic.LoadUint64(word)
		if found != h.Offset || atomic.CompareAndSwapUint64(word, found, h.Length) {
			return found
		}
	}
}
