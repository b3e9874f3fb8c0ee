package channel

import (
	"context"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// Recv returns the next message, which the caller releases or sends. A payload of 4 KiB or more
// is aligned to 4 KiB. Messages that had arrived when the peer closed or vanished are still returned;
// after them comes io.EOF if the peer ended cleanly, and otherwise the cause. If ctx ends first,
// no message is lost.
func (c *Conn) Recv(ctx context.Context) (buffer.Buffer, error) {
	m, err := c.session.Receiver.Recv(ctx)
	return buffer.Buffer(m), c.opError("recv", err)
}

// RecvInto is Recv into the caller's own memory, such as part of a region. It takes into, whatever it returns,
// and the message is a new handle to the start of that memory.
//
// A message that is longer than both 64 KiB and the credit window moves straight there, unless it is lent on
// SHM. Any other is copied, so the window stops growing at the first call. If the message is longer than into,
// it stays for the next call, and the error matches io.ErrShortBuffer. If ctx ends while a message is moving,
// that holds the memory until it has been received and released.
func (c *Conn) RecvInto(ctx context.Context, into buffer.Buffer) (buffer.Buffer, error) {
	m, err := c.session.RecvInto(ctx, mem.Buffer(into).Take("RecvInto"))
	return buffer.Buffer(m), c.opError("recv", err)
}

// RecvBatch waits for a message as Recv does, and then fills messages with as many as have
// arrived. It returns at least one or an error, unless messages is empty.
func (c *Conn) RecvBatch(ctx context.Context, messages []buffer.Buffer) (int, error) {
	if len(messages) == 0 {
		return 0, nil
	}
	n, err := c.session.Receiver.RecvBatch(ctx, messages)
	return n, c.opError("recv", err)
}

// TryRecv is Recv without waiting: it is not ok, with no error, if no message is ready. It looks at the
// device once, so a loop that calls it needs nothing else to make progress.
func (c *Conn) TryRecv() (m buffer.Buffer, ok bool, err error) {
	b, ok, err := c.session.Receiver.TryRecv()
	return buffer.Buffer(b), ok, c.opError("recv", err)
}

// OnReadable has callback called whenever TryRecv has a message, and once more when it has an
// error, so that a connection needs no goroutine while it is idle. Calls for one connection never
// overlap, and one follows at once if the last left messages unread. A local Close causes that last
// call too, and does not wait for it.
//
// The executor, such as an ants pool, runs the calls. If it is nil or refuses one, the call gets a
// goroutine of its own. A nil callback ends the calls.
//
// A call may find nothing: the first TryRecv of a long message only asks for it, and another call follows
// when it has arrived. Each call is submitted from a short-lived goroutine, so Submit may block.
func (c *Conn) OnReadable(executor cq.Executor, callback func()) {
	c.session.Receiver.OnReadable(executor, callback)
}
