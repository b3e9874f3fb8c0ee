package session

import (
	"context"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
)

// RecvInto returns the next message at the start of into, whose reference it takes whatever it returns. A
// lazy message is read straight there, and any other is copied.
func (s *Session) RecvInto(ctx context.Context, into mem.View) (mem.Buffer, error) {
	defer into.Block.Unref()
	if err := checkWritable(into); err != nil {
		return mem.Buffer{}, err
	}
	r := &s.Receiver
	r.sender.memory.Register(into.Block)
	for {
		if err := ctx.Err(); err != nil {
			return mem.Buffer{}, err
		}
		r.mu.Lock()
		r.inPlace = true
		err := r.await(ctx, false)
		if err == nil && r.inbox.FrontSize() > len(into.Data) {
			err = fmt.Errorf("the message has %d bytes, and the buffer %d: %w", r.inbox.FrontSize(), len(into.Data), io.ErrShortBuffer)
		}
		if err == nil && r.inbox.Ready() {
			m := r.take()
			r.bytesCopied += uint64(len(m.Bytes()))
			r.unlock()
			return moveInto(into, m), nil
		}
		r.mu.Unlock()
		if err != nil {
			return mem.Buffer{}, err
		}
		if m, err := s.claim(ctx, into); err != nil || !m.IsZero() {
			return m, err
		}
	}
}

// moveInto releases m. An earlier call that gave up may have left it in the very same memory.
func moveInto(into mem.View, m mem.Buffer) mem.Buffer {
	defer m.Release()
	into.Block.Ref(1)
	return into.Block.Buffer(into.Data[:copy(into.Data, m.Bytes())], append([]byte(nil), m.Header()...))
}

// claim fetches the first message, if it still waits for a reader. It returns no message and no error if the
// caller has to look again.
func (s *Session) claim(ctx context.Context, into mem.View) (m mem.Buffer, err error) {
	r := &s.Receiver
	var settled completion.Cond
	claim := proto.Claim{Signal: &settled}
	s.lock()
	fits := r.inbox.AwaitsReader() && r.inbox.FrontSize() <= len(into.Data)
	claimed := fits && s.inbounds.AskInto(into, &claim)
	if fits && !claimed {
		s.inbounds.Ask()
	}
	s.reactAndUnlock()
	if !claimed {
		return mem.Buffer{}, nil
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	for !claim.Settled && err == nil {
		err = settled.Wait(ctx, r.queue.Load(), &r.mu)
	}
	if claim.LetGo(); claim.Message.IsZero() {
		return mem.Buffer{}, err
	}
	r.messages++
	r.bytes += uint64(len(claim.Message.Bytes()))
	return claim.Message, nil
}
