package rpc

import (
	"context"
	"io"
)

const (
	// StreamWindow is how much a stream's sender may be ahead of its reader, in bytes. Each message
	// counts 512 more than its body and metadata.
	StreamWindow = 512 << 10

	messageOverhead = 512
	// creditBatch is how much a reader consumes before it tells the sender.
	creditBatch = StreamWindow / 4
	// longestOnCredit is the largest charge that is sure to get its credit. A longer message needs a permit.
	longestOnCredit = StreamWindow - creditBatch

	maxStreams = 1 << 20
)

func charge(f *frame) int { return sizeOf(f.body) + f.envelope.size() + messageOverhead }

// A Stream carries messages both ways between a caller and a handler, each whole and in order. One
// goroutine may send while another receives. The context of the call bounds every method.
type Stream struct {
	id     uint64
	ctx    context.Context
	out    streamSender
	in     streamReceiver
	cancel func(error)
}

// init takes the function that ends the stream from this side.
func (s *Stream) init(ctx context.Context, l *link, cancel func(error)) {
	s.ctx, s.cancel = ctx, cancel
	s.out.init(ctx, l, s.id, cancel)
	s.in.init(l, s.id)
}

// Send sends a message. It takes m.Body, whatever it returns.
//
// A message that the reader has no room for stays on this side until it has, and the next Send waits
// for that. So a stream that is not read stalls only itself. If such a message then proves too large
// for the peer, the stream fails. On the caller's side Send returns io.EOF once the handler has
// returned, and Recv then says how.
func (s *Stream) Send(m Message) error {
	if err := m.check(); err != nil {
		release(m.Body)
		return err
	}
	if err := s.ctx.Err(); err != nil {
		s.out.stop(err)
	}
	return s.out.send(m)
}

// CloseSend ends the messages that this side sends: the peer's Recv returns io.EOF after the last of
// them. Receiving goes on. It does not wait for the reader, and is safe to call twice.
func (s *Stream) CloseSend() { s.out.close() }

// Recv returns the next message, whose Body the caller releases or sends. After the last one it returns
// io.EOF, if the peer has called CloseSend or the handler has returned nil. Otherwise its errors are
// those of Client.Call.
func (s *Stream) Recv() (Message, error) {
	if err := s.ctx.Err(); err != nil {
		s.in.discard(err)
	}
	return s.in.recv(s.ctx)
}

// Close ends the handler's context, unless it has returned, and drops the messages that this side has
// not sent or received. If the handler calls it, the caller still gets the handler's error. It does
// not wait, and is safe to call twice.
func (s *Stream) Close() { s.cancel(context.Canceled) }

// abort fails both directions, and drops the messages that were not received.
func (s *Stream) abort(err error) {
	s.out.stop(err)
	s.in.discard(err)
}

// receive handles the frames that either end of a stream may send.
func (s *Stream) receive(f *frame) (kept bool, err error) {
	switch f.kind {
	case kindData:
		return s.in.add(f)
	case kindFin:
		s.in.finish(io.EOF)
	case kindAsk:
		s.in.ask()
	case kindCredit:
		err = s.out.addCredit(f.value)
	case kindPermit:
		s.out.permit()
	default:
		err = outOfTurn(f)
	}
	return false, err
}

// A wakeup wakes one waiter, now or when it comes.
type wakeup chan struct{}

func (w wakeup) send() {
	select {
	case w <- struct{}{}:
	default:
	}
}
