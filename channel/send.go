package channel

import (
	"context"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// Send sends the bytes of b as one message. It takes b, whatever it returns, unlike the Send of package qp. The
// caller must not touch those bytes again. Any buffer of the endpoint will do, also one just received.
//
// Send waits while the peer has a credit window of messages that it has not received. It returns once the
// message is accepted; a clean Close shows that it arrived, unless the peer closed too. A message
// longer than both the Window and 64 KiB also waits for the peer's Recv; one of up to 64 KiB never does.
// If Send returns the context's error, nothing is delivered and the connection stays usable.
func (c *Conn) Send(ctx context.Context, b buffer.Buffer) error {
	return c.opError("send", c.session.Sender.SendView(ctx, mem.Buffer(b).Take("Send")))
}

// SendMessage is Send for a header of up to MaxHeaderSize bytes, which is copied, and any number
// of buffers. The peer receives their bytes as one payload, and the header apart, as its Header.
func (c *Conn) SendMessage(ctx context.Context, header []byte, payload ...buffer.Buffer) error {
	views := make([]mem.View, 0, 8)
	for _, b := range payload {
		views = append(views, mem.Buffer(b).Take("SendMessage"))
	}
	return c.opError("send", c.session.Sender.Send(ctx, header, views))
}

// SendUnordered is SendMessage for a long payload that must not hold up other goroutines' messages.
// Those that are sent during the call may be received first, and wait for at most 1 MiB of it on each
// rail. If the payload is over 64 KiB, the call waits until the peer has asked for it and has it all.
//
// Unordered messages move one at a time, and a second one holds up those behind it until the first has
// arrived. So does one that the peer receives with RecvInto, or if the peer is too old to know of them.
func (c *Conn) SendUnordered(ctx context.Context, header []byte, payload buffer.Buffer) error {
	return c.opError("send", c.session.Sender.SendUnordered(ctx, header, mem.Buffer(payload).Take("SendUnordered")))
}

// SendBytes is Send for a copy of p.
func (c *Conn) SendBytes(ctx context.Context, p []byte) error {
	return c.opError("send", c.session.Sender.SendCopy(ctx, p))
}

// SendBatch sends each buffer as a message, with as few doorbells as it can, and returns how many
// were accepted. It takes them all, whatever it returns. Other goroutines' messages may come between.
func (c *Conn) SendBatch(ctx context.Context, messages []buffer.Buffer) (int, error) {
	n, err := c.session.Sender.SendBatch(ctx, messages)
	return n, c.opError("send", err)
}

// Cork calls send. Until that returns, messages of up to 256 bytes from Send and SendMessage, by
// any goroutine, may be held back to travel together. They leave when it returns, or earlier with
// any other work of the connection. So send must not wait for the peer to answer them.
func (c *Conn) Cork(send func()) { c.session.Sender.Cork(send) }

// Window is the peer's credit window at the moment: how many bytes may be sent before it receives them. It grows
// and shrinks with the traffic, but is never less than the peer's Config.Window, or 256 KiB by default.
func (c *Conn) Window() int { return c.session.Sender.Window() }

// Flush waits until the peer's device has every message that was accepted, and every one-sided
// operation that was posted, before the call. It is never needed to get a message sent.
func (c *Conn) Flush(ctx context.Context) error {
	return c.opError("flush", c.session.Sender.Flush(ctx))
}
