package session

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Sender turns messages into frames. A message of up to 256 bytes is copied into a pack, one of up
// to 64 KiB is a frame that points at the user's buffers, and a longer one goes by rendezvous,
// unless the link can take it as one frame.
type Sender struct {
	admission
	memory     transport.Memory
	lender     transport.Lender // may be nil
	longFrames bool
	limit      int // of a message's payload
	maxWindow  int // that the peer would grow its credit window to, if its link is like ours
	stream     bool
	recvCredit *proto.RecvCredit

	corks   atomic.Int32 // calls of Cork in progress
	holding atomic.Bool  // the link may be holding messages back

	// Guarded by the send lock.
	heard                        bool // from the peer's device, since the last tick
	messages, bytes, bytesCopied uint64
}

func (s *Sender) init(session *Session) {
	config, parts := &session.config, &session.parts
	s.mu, s.link, s.queue, s.closing = parts.SendLock, parts.Link, &session.queue, &session.closing
	s.memory, s.stream, s.recvCredit = parts.Memory, config.Stream, &session.Receiver.inbox.Credit
	s.limit, s.maxWindow = min(config.PeerMaxMessage, wire.MaxMessage), parts.Limits.Window
	s.lender, s.longFrames, s.stuck.enabled = parts.Lender, parts.Limits.LongFrames, config.Stream
	s.credit.Init(config.PeerWindow, config.Ours.Start)
	s.outbounds.Init(&session.peer)
}

// pushAndUnlock ends a call that may have queued frames, and sends them.
func (s *Sender) pushAndUnlock(urgency transport.Urgency) {
	poll := s.link.Push(urgency)
	s.mu.Unlock()
	if poll {
		if !s.holding.Load() {
			s.holding.Store(true)
		}
		s.queue.Load().Poll()
	}
}

// release sends what the link is holding back, for a reader that may be waiting for its answer.
func (s *Sender) release() {
	s.holding.Store(false)
	s.mu.Lock()
	s.link.Push(transport.Now)
	s.mu.Unlock()
}

// SendView is Send for one view and no header.
func (s *Sender) SendView(ctx context.Context, view mem.View) error {
	size := len(view.Data)
	if size > s.limit || ctx.Err() != nil || view.Block.Chunk().UserOwned() {
		return s.Send(ctx, nil, []mem.View{view})
	}
	if size > wire.MaxTiny {
		return s.sendLong(ctx, nil, []mem.View{view}, size)
	}
	s.mu.Lock()
	f, err := s.packFrame(ctx, 0, size)
	if err == nil {
		f.Body = append(wire.AppendRecordStart(f.Body, nil, size), view.Data...)
	}
	s.unlockUnlessCorked()
	view.Block.Unref()
	return err
}

// Send sends one message, and takes the references of its views whatever it returns.
func (s *Sender) Send(ctx context.Context, header []byte, views []mem.View) error {
	size := mem.TotalLen(views)
	err := s.check(ctx, len(header), size)
	for i := 0; i < len(views) && err == nil; i++ {
		err = views[i].Check()
	}
	if err == nil && size > wire.MaxTiny {
		return s.sendLong(ctx, header, views, size)
	}
	if err == nil {
		s.mu.Lock()
		err = s.pack(ctx, header, views, size)
		s.unlockUnlessCorked()
	}
	for i := range views {
		views[i].Block.Unref()
	}
	return err
}

func (s *Sender) unlockUnlessCorked() {
	if s.corks.Load() == 0 {
		s.pushAndUnlock(transport.Soon)
	} else {
		s.mu.Unlock()
	}
}

// SendCopy sends a copy of p.
func (s *Sender) SendCopy(ctx context.Context, p []byte) error {
	if err := s.check(ctx, 0, len(p)); err != nil {
		return err
	}
	if len(p) <= wire.MaxTiny {
		s.mu.Lock()
		defer s.pushAndUnlock(transport.Soon)
		return s.pack(ctx, nil, []mem.View{{Data: p}}, len(p))
	}
	block, err := s.memory.Alloc(len(p))
	if err != nil {
		return err
	}
	copy(block.Bytes(), p)
	views, lend := s.prepare([]mem.View{{Block: block, Data: block.Bytes()}}, len(p))
	s.mu.Lock()
	defer s.pushAndUnlock(transport.Soon)
	err = s.enqueue(ctx, nil, views, len(p), lend)
	if err == nil && !s.stream {
		s.bytesCopied += uint64(len(p))
	}
	return err
}

// SendBatch sends each buffer as a message, and returns how many were accepted. It takes them all.
func (s *Sender) SendBatch(ctx context.Context, messages []buffer.Buffer) (accepted int, err error) {
	var scratch [64]mem.View
	for len(messages) > 0 {
		views := scratch[:min(len(messages), len(scratch))]
		for i := range views {
			views[i] = mem.Buffer(messages[i]).Take("SendBatch")
			if size := len(views[i].Data); size > wire.MaxTiny && size <= s.limit && err == nil {
				s.prepare(views[i:i+1], size)
			}
		}
		messages = messages[len(views):]
		if err == nil {
			var n int
			n, err = s.sendEach(ctx, views)
			accepted += n
		}
		mem.UnrefAll(views)
	}
	return accepted, err
}

// sendEach clears the block of each view whose reference it takes.
func (s *Sender) sendEach(ctx context.Context, views []mem.View) (n int, err error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	s.mu.Lock()
	defer s.pushAndUnlock(transport.Soon)
	for i := range views {
		if err := views[i].Check(); err != nil {
			return i, err
		}
		switch size := len(views[i].Data); {
		case size > s.limit:
			err = s.tooLarge(0, size)
		case size <= wire.MaxTiny:
			err = s.pack(ctx, nil, views[i:i+1], size)
		default:
			err = s.enqueue(ctx, nil, views[i:i+1], size, s.lender != nil && s.lender.Lends(views[i]))
			views[i].Block = nil
		}
		if err != nil {
			return i, err
		}
	}
	return len(views), nil
}

// Cork keeps packs from being pushed by Send while send runs.
func (s *Sender) Cork(send func()) {
	s.corks.Add(1)
	defer func() {
		s.mu.Lock()
		s.corks.Add(-1)
		s.pushAndUnlock(transport.Soon)
	}()
	send()
}

func (s *Sender) check(ctx context.Context, headerLen, size int) error {
	if headerLen > wire.MaxHeader || size > s.limit {
		return s.tooLarge(headerLen, size)
	}
	return ctx.Err()
}

func (s *Sender) tooLarge(headerLen, size int) error {
	if headerLen > wire.MaxHeader {
		return fmt.Errorf("%w: a header of %d bytes is over the limit of %d", proto.ErrTooLarge, headerLen, wire.MaxHeader)
	}
	return fmt.Errorf("%w: %d bytes is over the peer's limit of %d", proto.ErrTooLarge, size, s.limit)
}

// packFrame admits and charges a tiny message, and returns the pack to append its record to.
func (s *Sender) packFrame(ctx context.Context, headerLen, size int) (*transport.Frame, error) {
	record := wire.RecordSize(headerLen, size)
	f := s.openPack(record)
	if !s.admits() || f == nil && !s.hasRoom() {
		if err := s.awaitTurn(ctx, record); err != nil {
			return nil, err
		}
		f = s.openPack(record)
	}
	if f == nil {
		f = s.link.Next(wire.KindPack, record)
		f.Flags = s.starvation()
	}
	s.count(wire.Charge(headerLen, size), size)
	return f, nil
}

// pack copies a tiny message. The views stay the caller's.
func (s *Sender) pack(ctx context.Context, header []byte, views []mem.View, size int) error {
	f, err := s.packFrame(ctx, len(header), size)
	if err != nil {
		return err
	}
	body := wire.AppendRecordStart(f.Body, header, size)
	for i := range views {
		body = append(body, views[i].Data...)
	}
	f.Body = body
	return nil
}

func (s *Sender) count(charge uint32, size int) {
	s.credit.Spend(charge)
	s.messages++
	s.bytes += uint64(size)
}

// Flush waits until the peer's device has all that was queued before the call.
func (s *Sender) Flush(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.awaitRoom(ctx); err != nil {
		return err
	}
	marker, lastLarge := s.mark(), s.outbounds.LastID()
	s.link.Push(transport.Now)
	flushed := func() bool { return s.link.Reached(marker) && !s.outbounds.SendingUpTo(lastLarge) }
	err := s.flushes.Await(ctx, s.queue.Load(), s.mu, func() bool { return flushed() || s.closing.UseErr != nil })
	if err != nil || flushed() {
		return err
	}
	return s.closing.UseErr
}

// mark queues a frame whose completion shows that the path works, and that all before it has reached
// the peer's device.
func (s *Sender) mark() transport.Ticket {
	f := s.link.Next(wire.KindCredit, 0)
	f.Confirm = true
	return f.Ticket
}

// Window is the peer's credit window.
func (s *Sender) Window() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.credit.Window()
}

// Settled reports whether the peer's application has said that it received every message.
func (s *Sender) Settled() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.credit.Settled()
}

// stamp implements transport.Handler's Stamp.
func (s *Sender) stamp() (consumed uint32, window int) {
	s.credit.Leaving()
	return s.recvCredit.Consumed(), s.recvCredit.Window()
}

// returnCredit queues a credit frame, unless other frames have lately carried the count. A credit
// frame takes no credit, so an idle pair falls silent.
func (s *Sender) returnCredit() {
	owed := int(s.recvCredit.Consumed() - s.link.Stats().Reported)
	if owed >= s.recvCredit.Window()/8 && !s.closing.PeerFinished() && !s.closing.Ended() {
		s.link.Next(wire.KindCredit, 0)
	}
}

// progress implements transport.Handler's Progress.
func (s *Sender) progress() {
	s.heard = true
	s.wake()
}

// wake is called when credit, room or a peer's Done may have come.
func (s *Sender) wake() {
	s.admission.wake()
	s.flushes.Wake()
}

// wakeAll is called when sending has ended.
func (s *Sender) wakeAll() {
	s.forMessages.waiters.Wake()
	s.forRequests.waiters.Wake()
	s.flushes.Wake()
}
