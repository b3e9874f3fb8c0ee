package transporttest

import (
	"bytes"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Send waits for room, and sends a data frame that may be held back. It takes the views.
func (e *End) Send(views ...mem.View) {
	e.t.Helper()
	e.Await("room", e.Link.Room)
	e.Push(transport.Soon, func() { e.queue(wire.KindData, nil, views...) })
}

func (e *End) queue(kind wire.Kind, header []byte, views ...mem.View) *transport.Frame {
	f := e.Link.Next(kind, mem.TotalLen(views))
	f.Views, f.Body, f.HeaderLen = append(f.Views, views...), append(f.Body, header...), len(header)
	return f
}

// SendTiny adds a message to the last pack, or else to a new one, which may be held back.
func (e *End) SendTiny(payload []byte) {
	e.t.Helper()
	e.Await("room", e.Link.Room)
	e.Push(transport.Soon, func() { e.queueTiny(payload) })
}

func (e *End) queueTiny(payload []byte) {
	size := wire.RecordSize(0, len(payload))
	f := e.Link.Last()
	if f == nil || f.Kind != wire.KindPack || len(f.Body)+size > wire.MaxPayload {
		f = e.Link.Next(wire.KindPack, size)
	}
	f.Body = append(wire.AppendRecordStart(f.Body, nil, len(payload)), payload...)
}

// Flush sends a credit frame, and waits until the peer's device has it.
func (e *End) Flush() {
	e.t.Helper()
	var ticket transport.Ticket
	e.Push(transport.Now, func() { ticket = e.queueMarker() })
	e.Await("the peer's device", func() bool { return e.Link.Reached(ticket) })
}

func (e *End) queueMarker() transport.Ticket {
	f := e.Link.Next(wire.KindCredit, 0)
	f.Confirm = true
	return f.Ticket
}

// NextFrame waits for the oldest frame that the test has not seen.
func (e *End) NextFrame() (f Frame) {
	e.t.Helper()
	r := &e.record
	e.Await("a frame", func() bool { return len(r.frames) > 0 })
	e.Locked(func() { f, r.frames = r.frames[0], r.frames[1:] })
	return f
}

// NextMessage returns the payload of the next data frame or record of a pack. It skips other frames.
func (e *End) NextMessage() []byte {
	e.t.Helper()
	for len(e.pack) == 0 {
		switch f := e.NextFrame(); f.Kind {
		case wire.KindData:
			return f.Payload
		case wire.KindPack:
			e.pack = f.Payload
		default:
		}
	}
	_, payload, rest, ok := wire.NextRecord(e.pack)
	require.True(e.t, ok, "a malformed pack")
	e.pack = rest
	return payload
}

// Expect checks that the next message is Pattern(n, size).
func (e *End) Expect(n, size int) {
	e.t.Helper()
	got := e.NextMessage()
	require.True(e.t, bytes.Equal(Pattern(n, size), got), "message %d of %d bytes arrived as %d others", n, size, len(got))
}

// KeepBlocks has the handler keep the blocks of messages, as a slow reader would. The payloads that
// NextFrame returns then lie in those blocks.
func (e *End) KeepBlocks() { e.Locked(func() { e.record.keepBlocks = true }) }

// ReleaseBlocks ends KeepBlocks.
func (e *End) ReleaseBlocks() {
	e.Locked(func() {
		for _, block := range e.record.kept {
			block.Unref()
		}
		e.record.kept, e.record.keepBlocks = nil, false
	})
}
