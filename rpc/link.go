package rpc

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

const (
	// batchSize is how many messages are received at once. With more, all of a client's calls
	// would travel as one batch, and each side would idle while the other works.
	batchSize = 16
	// smallBody is the longest body that does not wait its turn as bulk.
	smallBody = 32 << 10
	// sliceSize is the most bulk that a small frame waits behind.
	sliceSize = 1 << 20
)

// A frame is one message of the protocol.
type frame struct {
	header
	envelope envelope
	body     buffer.Buffer // which may be zero when it is sent
	deadline time.Time     // of a request or an open, by this host's clock
	history  *history      // of the slot, when a request is sent
}

func (f *frame) message() Message {
	return Message{Header: f.user, Body: f.body, Metadata: f.envelope.metadata}
}

// A link carries frames on a connection, and keeps bulk from holding up the small ones. Many goroutines
// may send, and one receives. Frames that one goroutine sends arrive in order.
type link struct {
	conn     *channel.Conn
	extended atomic.Bool // the peer knows every kind and flag

	bulkTurn  chan struct{} // holds a token while bulk is being sent
	unflushed int           // bytes of bulk that may still be on their way; the token guards it

	// These belong to the receiving goroutine.
	head      *frame    // the last kindHead, until its body arrives
	histories []history // by slot
}

func newLink(conn *channel.Conn) *link { return &link{conn: conn, bulkTurn: make(chan struct{}, 1)} }

// isBulk reports whether sending a body may take long, and lets other frames pass meanwhile.
func (l *link) isBulk(size int) bool { return size > smallBody && l.extended.Load() }

// send takes the frame's body. If it fails, the peer has not got the frame.
func (l *link) send(ctx context.Context, f *frame) error {
	if l.isBulk(sizeOf(f.body)) {
		return l.sendBulk(ctx, f)
	}
	return l.sendWhole(ctx, f)
}

// signal sends a frame that is only a header. It fails only if ctx or the connection has ended, which
// whoever needs to know learns by other means.
func (l *link) signal(ctx context.Context, h header) { _ = l.sendWhole(ctx, &frame{header: h}) }

func (l *link) sendWhole(ctx context.Context, f *frame) error {
	h, e := f.header, &f.envelope
	if h.kind == kindRequest && len(e.method) <= MaxMethodSize {
		h.method, e = []byte(e.method), &envelope{metadata: e.metadata}
	}
	if !f.deadline.IsZero() {
		h.value = uint64(max(time.Until(f.deadline), 1))
	}
	payload := make([]buffer.Buffer, 0, 2)
	if !f.body.IsZero() {
		payload = append(payload, f.body)
	}
	if !e.empty() {
		var known history
		if f.history != nil {
			known = *f.history
		}
		encoded, err := l.conn.Alloc(ctx, e.encodedSize(known))
		if err != nil {
			release(f.body)
			return err
		}
		e.appendTo(encoded.Bytes()[:0], known)
		h.flags |= flagEnvelope
		payload = append(payload, encoded)
	}
	var scratch [channel.MaxHeaderSize]byte
	err := l.conn.SendMessage(ctx, h.appendTo(scratch[:0]), payload...)
	if err == nil && f.history != nil && !e.empty() {
		f.history.note(e)
	}
	return err
}

// sendBulk sends one body at a time, in the order of the calls.
func (l *link) sendBulk(ctx context.Context, f *frame) error {
	select {
	case l.bulkTurn <- struct{}{}:
		defer func() { <-l.bulkTurn }()
	case <-ctx.Done():
		f.body.Release()
		return ctx.Err()
	}
	h, size := f.header, f.body.Len()
	err := l.makeRoom(ctx, size)
	// The deadline must not count from the body's arrival, and a body that travels alone is not copied.
	if err == nil && (!f.envelope.empty() || !f.deadline.IsZero()) {
		h.flags |= flagHeaded
		err = l.sendWhole(ctx, &frame{header: header{kind: kindHead}, envelope: f.envelope, deadline: f.deadline})
	}
	if err != nil {
		f.body.Release()
		return err
	}
	var scratch [channel.MaxHeaderSize]byte
	if size > sliceSize {
		return l.conn.SendUnordered(ctx, h.appendTo(scratch[:0]), f.body)
	}
	l.unflushed += size
	return l.conn.SendMessage(ctx, h.appendTo(scratch[:0]), f.body)
}

// makeRoom waits until a body can follow earlier ones with no more than a slice on its way.
func (l *link) makeRoom(ctx context.Context, size int) error {
	if l.unflushed == 0 || l.unflushed+size <= sliceSize {
		return nil
	}
	err := l.conn.Flush(ctx)
	if err == nil {
		l.unflushed = 0
	}
	return err
}

// receive makes f of a message that has arrived, and the message is then its body. The caller ignores a
// frame of kindHead.
func (l *link) receive(m buffer.Buffer, now time.Time, f *frame) error {
	*f = frame{body: m}
	if err := f.parse(m.Header()); err != nil {
		return err
	}
	if f.flags&flagExtended != 0 && !l.extended.Load() {
		l.extended.Store(true)
	}
	if f.value != 0 && (f.kind == kindRequest || f.kind == kindOpen || f.kind == kindHead) {
		f.deadline = now.Add(time.Duration(min(f.value, math.MaxInt64)))
	}
	if f.flags&flagEnvelope != 0 {
		if err := l.openEnvelope(f); err != nil {
			return err
		}
	}
	switch {
	case f.kind == kindHead:
		l.head = &frame{envelope: f.envelope, deadline: f.deadline} // the last one's body may have been withdrawn
	case f.flags&flagHeaded == 0:
	case l.head == nil:
		return violation("its message of kind %d has no head", f.kind)
	default:
		f.envelope, f.deadline, l.head = l.head.envelope, l.head.deadline, nil
	}
	return nil
}

func (l *link) openEnvelope(f *frame) error {
	var unused history
	known := &unused
	if f.kind == kindRequest {
		for int(f.slot) >= len(l.histories) {
			l.histories = append(l.histories, nil)
		}
		known = &l.histories[f.slot]
	}
	size, err := f.envelope.cutFrom(f.body.Bytes(), *known)
	if err != nil {
		return err
	}
	f.body.Truncate(size)
	if f.kind == kindRequest {
		known.note(&f.envelope)
	}
	return nil
}
