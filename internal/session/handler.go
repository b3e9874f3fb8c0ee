package session

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// handler keeps the methods of transport.Handler apart from those of a Session.
type handler Session

// Receive takes only the receive lock for as long as the frames are plain messages.
func (h *handler) Receive(frames []transport.Arrival) {
	s := (*Session)(h)
	in, out := &s.Receiver, &s.Sender
	in.mu.Lock()
	in.heard = true
	for ; len(frames) > 0 && isMessage(frames[0].Kind) && frames[0].Flags&wire.FlagStarved == 0; frames = frames[1:] {
		h.receive(&frames[0])
	}
	if len(frames) == 0 && !out.awaitsCredit.Load() {
		in.wake()
		in.mu.Unlock()
		return
	}
	in.mu.Unlock()

	s.lock()
	for i := range frames {
		h.receive(&frames[i])
	}
	s.react()
	in.mu.Unlock()
	out.wake()
	out.link.Push(transport.Soon)
	out.mu.Unlock()
}

func isMessage(kind wire.Kind) bool { return kind == wire.KindData || kind == wire.KindPack }

// receive takes the frame's block. A frame that breaks a rule ends the connection, and no later one counts.
func (h *handler) receive(f *transport.Arrival) {
	if h.Receiver.dropFrames {
		if f.Block != nil {
			f.Block.Unref()
		}
		return
	}
	err := h.Sender.credit.Return(f.Consumed)
	if err == nil && (isMessage(f.Kind) || f.Kind == wire.KindAnnounce) && h.closing.PeerFinished() {
		err = wire.Violation("it sent a message after its last")
	}
	if err == nil && f.Flags&wire.FlagStarved != 0 {
		h.growWindow(&f.Frame)
	}
	switch {
	case err == nil && f.Block != nil && f.Kind == wire.KindLoan:
		err = h.inbounds.ReceiveLoan(f)
	case err == nil && f.Block != nil:
		err = h.Receiver.add(f)
	case err == nil:
		err = h.receiveControl(&f.Frame)
	case f.Block != nil:
		f.Block.Unref()
	}
	if err != nil {
		h.Receiver.dropFrames = true
		(*Session)(h).Abort(err)
	}
}

// receiveControl runs under both locks.
func (h *handler) receiveControl(f *wire.Frame) error {
	switch {
	case f.Kind == wire.KindCredit:
		return h.Sender.credit.Resize(f.Length)
	case f.Kind == wire.KindFin || f.Kind == wire.KindFinAck:
		err := h.closing.Receive(f)
		if h.closing.PeerClosed() {
			h.inbounds.DropLazy()
		}
		(*Session)(h).failCalls()
		return err
	case f.Kind == wire.KindYield && h.config.Yield:
		h.config.Budgets.shrinkWindow(h.Receiver.inbox.Credit.Shrink(h.config.Window))
		h.parts.Link.Next(wire.KindYielded, 0)
		return nil
	case f.Kind == wire.KindYielded:
		return h.Sender.credit.Yielded()
	case h.config.Stream:
		return wire.Violation(fmt.Sprintf("frame of kind %d on a stream", f.Kind))
	case f.Kind >= wire.KindGrant && f.Kind <= wire.KindRevoked:
		h.Remote.arrivals.Broadcast()
		return h.Remote.grants.Receive(f)
	case f.Kind == wire.KindPull || f.Kind == wire.KindDone:
		return h.Sender.outbounds.Receive(f)
	}
	return h.inbounds.Receive(f)
}

// growWindow doubles the credit window for a sender that it holds up, under both locks.
func (h *handler) growWindow(f *wire.Frame) {
	inbox := &h.Receiver.inbox
	more := inbox.Credit.Window()
	// Only a message that is longer than the window waits for the reader's own memory.
	if f.Kind == wire.KindCredit && !h.config.Stream || h.Receiver.inPlace {
		return
	}
	if h.config.GrowWindow && proto.WindowLimits(inbox, f, h.parts.Limits) && h.config.Budgets.growWindow(more, h.parts.Limits.Growth) {
		inbox.Credit.Grow(more)
		h.parts.Link.Next(wire.KindCredit, 0)
	}
}

func (h *handler) Stamp() (consumed uint32, window int) { return h.Sender.stamp() }

func (h *handler) Progress() {
	h.Sender.progress()
	(*Session)(h).stopIfClosed()
}

func (h *handler) Completed(op *transport.Operation, err error) {
	if op.Message == 0 && err == nil {
		h.Remote.count(op)
	}
	switch {
	case op.Transfer != 0:
		h.Remote.transfers.Moved(op.Transfer, err)
	case !op.Future.IsZero():
		result := completion.Result{WC: driver.WC{Length: uint32(len(op.Local.Data))}, Value: op.Value}
		if err != nil {
			result = completion.Result{Err: h.config.Owner.OpError(op.Op.String(), err)}
		}
		op.Future.ResolveWith(result)
	case op.Message != 0 && (err == nil || errors.Is(err, transport.ErrUnreachable)):
		h.Receiver.mu.Lock()
		h.inbounds.Fetched(op.Message, err == nil)
		(*Session)(h).react()
		h.Receiver.mu.Unlock()
	}
}

func (h *handler) Moved(queue *completion.Queue) { h.queue.Store(queue) }

func (h *handler) Ended(cause error) (abandonErr error) {
	s := (*Session)(h)
	s.lock()
	for _, timer := range [...]*time.Timer{s.linger.timer, s.Sender.stuck.timer} {
		if timer != nil {
			timer.Stop()
		}
	}
	s.closing.End(cause, s.inbounds.DropFromFirstGap())
	s.failCalls()
	abandonErr = s.closing.UseErr
	s.reactAndUnlock()
	s.background.wait()
	return abandonErr
}

func (h *handler) Freed() {
	s := (*Session)(h)
	s.lock()
	s.Sender.outbounds.Abandon()
	s.Remote.grants.RevokeAll()
	s.config.Budgets.shrinkWindow(s.Receiver.inbox.Credit.Window() - s.config.Window)
	s.reactAndUnlock()
	if loss := s.Loss(); loss != nil {
		s.config.Owner.Lost(loss)
	}
	close(s.done)
	s.config.Owner.Freed()
}
