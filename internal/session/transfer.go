package session

import (
	"bytes"
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A Transfer is a block list on its way, and the message that follows it. The send lock guards it.
type Transfer struct {
	Future completion.Future

	remote       *Remote
	state        proto.Transfer
	notice       []byte             // nil for none
	cancelNotice context.CancelFunc // while that is being sent
	ended        bool
	changed      completion.Cond
}

// Transfer starts to read or write a list's blocks, or else refuses them all.
func (r *Remote) Transfer(ctx context.Context, op Op, list *proto.BlockList, notice []byte) (*Transfer, error) {
	if r.access == nil {
		return nil, errNoRemoteAccess
	}
	if err := r.sender.check(ctx, 0, len(notice)); err != nil {
		return nil, err
	}
	local, err := r.localView(&op)
	if err != nil {
		return nil, err
	}
	r.sender.memory.Register(local.Block)

	r.sender.mu.Lock()
	defer r.sender.pushAndUnlock(transport.Now)
	if _, err = r.target(&op, 0); err == nil {
		err = list.Check(len(local.Data), op.Remote.Size)
	}
	if err == nil && notice != nil {
		err = r.sender.closing.SendErr
	}
	if err != nil {
		local.Block.Unref()
		return nil, err
	}
	t := &Transfer{Future: r.sender.queue.Load().NewFuture(), remote: r, notice: bytes.Clone(notice)}
	t.state = proto.Transfer{Op: op.Op, Local: local, Grant: op.Remote.Grant, Offset: op.Remote.Offset, Ended: t.dataEnded}
	r.transfers.Start(&t.state, list)
	return t, nil
}

// dataEnded leaves the notice to a goroutine, since that may have to wait for credit.
func (t *Transfer) dataEnded(n int, err error) {
	if err != nil || t.notice == nil {
		t.end(n, err)
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	t.cancelNotice = cancel
	out := t.remote.sender
	t.remote.session.background.tasks.Go(func() {
		defer cancel()
		err := out.SendCopy(ctx, t.notice)
		out.mu.Lock()
		defer out.mu.Unlock()
		t.end(n, err)
	})
}

func (t *Transfer) end(n int, err error) {
	result := completion.Result{Bytes: n}
	if err != nil {
		result = completion.Result{Err: t.remote.session.config.Owner.OpError(TransferName(t.state.Op), err)}
	}
	t.Future.ResolveWith(result)
	t.ended = true
	t.changed.Broadcast()
}

// TransferName is what errors call a transfer.
func TransferName(op driver.Op) string { return op.String() + " blocks" }

// Cancel returns once the future is resolved. If ctx ends first, it cuts the connection off, and
// returns why when that has taken effect.
func (t *Transfer) Cancel(ctx context.Context) error {
	s, out := t.remote.session, t.remote.sender
	out.mu.Lock()
	t.remote.transfers.Stop(&t.state, context.Canceled)
	if t.cancelNotice != nil {
		t.cancelNotice()
	}
	return s.awaitOrCutOff(ctx, &t.changed, func() bool { return t.ended }, "finish a cancelled transfer")
}

// awaitOrCutOff is called with the send lock, and unlocks it. It returns once done is true, which the end
// of the connection must make it. It ends the connection itself when ctx ends, or after Config.Linger.
func (s *Session) awaitOrCutOff(ctx context.Context, changed *completion.Cond, done func() bool, what string) (err error) {
	out := &s.Sender
	bounded, cancel := context.WithTimeout(ctx, s.config.Linger)
	defer cancel()
	out.link.Push(transport.Now)
	for !done() && bounded.Err() == nil {
		_ = changed.Wait(bounded, out.queue.Load(), out.mu) // the loop looks at the context
	}
	finished, ended := done(), s.closing.Ended()
	out.mu.Unlock()
	if finished {
		return nil
	}
	if !ended {
		if err = s.lateError(what); ctx.Err() != nil {
			err = errors.Join(errors.New("the peer did not "+what+" in time"), ctx.Err())
		}
		s.Abort(err)
	}
	<-s.done
	return err
}
