package session

import (
	"context"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// sendLong sends a message that is too long for a pack.
func (s *Sender) sendLong(ctx context.Context, header []byte, views []mem.View, size int) error {
	views, lend := s.prepare(views, size)
	s.mu.Lock()
	err := s.enqueue(ctx, header, views, size, lend)
	s.pushAndUnlock(transport.Soon)
	return err
}

// SendUnordered sends a lazy message that others may overtake. It takes the view, whatever it returns.
func (s *Sender) SendUnordered(ctx context.Context, header []byte, view mem.View) error {
	size, views := len(view.Data), []mem.View{view}
	if size <= wire.MaxPayload || s.check(ctx, len(header), size) != nil || view.Check() != nil {
		return s.Send(ctx, header, views)
	}
	views, lend := s.prepare(views, size)
	s.mu.Lock()
	defer s.pushAndUnlock(transport.Soon)
	if err := s.admitLong(ctx, views); err != nil {
		return err
	}
	return s.sendLazy(ctx, header, views, size, wire.FlagAhead, lend)
}

// admitLong waits until a frame of its own may be queued for a message. It releases the views on an error.
func (s *Sender) admitLong(ctx context.Context, views []mem.View) (err error) {
	if !s.admits() || !s.hasRoom() {
		if err = s.awaitTurn(ctx, 0); err != nil {
			mem.UnrefAll(views)
		}
	}
	return err
}

// prepare does the slow work for such a message, before the send lock is taken.
// It registers the views, or else leaves one that can be lent in the first one's place.
func (s *Sender) prepare(views []mem.View, size int) (_ []mem.View, lend bool) {
	if s.lender != nil && (len(views) == 1 && s.lender.Lends(views[0]) || s.gather(views, size)) {
		return views[:1], true
	}
	for i := range views {
		s.memory.Register(views[i].Block)
	}
	return views, false
}

// gather copies views into memory that can be lent. That is one copy, where the link would make two.
func (s *Sender) gather(views []mem.View, size int) bool {
	block := s.lender.AllocLendable(size)
	if block == nil {
		return false
	}
	err := mem.Guard(func() {
		into := block.Bytes()
		for i := range views {
			into = into[copy(into, views[i].Data):]
		}
	})
	if err != nil {
		block.Unref()
		return false
	}
	mem.UnrefAll(views)
	views[0] = mem.View{Block: block, Data: block.Bytes()}
	return true
}

// enqueue queues such a message. It takes the views, even on an error.
func (s *Sender) enqueue(ctx context.Context, header []byte, views []mem.View, size int, lend bool) error {
	if err := s.admitLong(ctx, views); err != nil {
		return err
	}
	switch {
	case size > max(wire.MaxPayload, s.credit.Window()):
		s.starved = size <= s.maxWindow // a larger window would make such messages eager
		return s.sendLazy(ctx, header, views, size, s.starvation(), lend)
	case size > wire.MaxPayload && !lend && !s.longFrames:
		s.outbounds.Announce(header, views, size, s.starvation(), nil)
	default:
		f := s.link.Next(wire.KindData, size)
		f.Flags, f.Lend = s.starvation(), lend
		f.Views, f.Body, f.HeaderLen = append(f.Views, views...), append(f.Body, header...), len(header)
	}
	s.count(wire.Charge(len(header), size), size)
	return nil
}

// A lazySend is what the sender of a lazy message waits on.
type lazySend struct {
	verdict proto.Verdict
	settled completion.Cond
}

var spareLazySends = sync.Pool{New: func() any { return new(lazySend) }}

// sendLazy waits until the peer has fetched the message, or withdraws it when ctx ends.
func (s *Sender) sendLazy(ctx context.Context, header []byte, views []mem.View, size int, flags wire.Flags, lend bool) error {
	lazy, _ := spareLazySends.Get().(*lazySend)
	defer spareLazySends.Put(lazy)
	lazy.verdict = proto.Verdict{Signal: &lazy.settled}
	if lend {
		flags |= wire.FlagLent
	}
	s.outbounds.Announce(header, views, size, flags, &lazy.verdict)
	s.credit.Spend(wire.LazyCharge)
	s.link.Push(transport.Now)
	for !lazy.verdict.Settled {
		if err := lazy.settled.Wait(ctx, s.queue.Load(), s.mu); err != nil && !lazy.verdict.Settled {
			s.outbounds.Withdraw(&lazy.verdict, err)
		}
	}
	if lazy.verdict.Err == nil {
		s.count(0, size)
	}
	return lazy.verdict.Err
}
