package rpc

import (
	"cmp"
	"context"
	"errors"
	"runtime/debug"
	"runtime/pprof"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/mem"
)

var errFailed = errors.New("the handler failed")

// A call is a request, or a stream, on the server.
type call struct {
	peer    *peer
	method  *method
	arrived time.Duration
	body    buffer.Buffer
	size    int
	slot    uint16
	request Request
	context callContext
	stream  *Stream // nil for a request

	// The server's lock guards these.
	abandoned bool
	withdraw  context.CancelFunc // gives up on a bulk reply that is on its way; the slot is free meanwhile
	place     node[*call]
}

// A result is what a handler left. Its Header lies in the worker's own memory.
type result struct {
	Message
	status  status
	code    uint32
	text    string
	details string
}

// run calls the handler, and releases the request. The reply's header is copied to scratch.
// Whatever the handler did to the buffers shows here, where it fails this call alone.
func (c *call) run(scratch *[MaxHeaderSize]byte) (r result, headerSize int) {
	returned := false
	defer func() {
		if !returned {
			c.logPanic(recover())
			release(r.Body)
			r, headerSize = result{status: statusPanic}, 0
		}
		c.finish(r.status == statusOK)
		if mem.Buffer(c.body).Live() {
			c.body.Release()
		}
	}()
	var reply Message
	err := c.context.Err()
	if err == nil {
		pprof.SetGoroutineLabels(c.method.labels)
		reply, err = c.method.call(&c.context, &c.request)
	}
	r.Body = claim(reply.Body)
	r.fill(&c.context, &reply, err)
	if r.status == statusOK {
		headerSize = copy(scratch[:], reply.Header)
	} else {
		release(r.Body)
		r.Body = buffer.Buffer{}
	}
	returned = true
	return r, headerSize
}

// runStream calls the handler, and waits until the messages that it has sent have left.
func (c *call) runStream() (r result) {
	pprof.SetGoroutineLabels(c.method.labels)
	stream := c.stream
	stopWatching := c.context.AfterFunc(func() { stream.abort(c.context.Err()) })
	returned := false
	defer func() {
		if !returned {
			c.logPanic(recover())
			r = result{status: statusPanic}
			_ = stream.out.drain()
		}
		stopWatching()
		stream.abort(context.Canceled)
		c.finish(r.status == statusOK)
	}()
	trailer, err := c.method.stream(&c.context, &c.request, stream)
	stream.in.discard(context.Canceled)
	if stream.out.busy() { // its caller may read that message only once its own Send has returned
		stream.out.link.signal(&c.context, header{kind: kindReset, status: statusCancelled, stream: stream.id})
	}
	if unsent := stream.out.drain(); errors.Is(unsent, channel.ErrTooLarge) {
		r.status, r.text = statusTooLarge, unsent.Error()
	} else {
		r.fill(&c.context, &Message{Metadata: trailer}, cmp.Or(err, unsent))
	}
	returned = true
	return r
}

func (c *call) logPanic(value any) {
	c.peer.server.config.Logger.Error("verbena: rpc handler panicked", "method", c.method.name,
		"remote", c.request.Conn.RemoteAddr(), "panic", value, "stack", string(debug.Stack()))
}

// finish ends the context, and counts the call. If it failed after its context had ended, that is why.
func (c *call) finish(succeeded bool) {
	var err error
	if !succeeded {
		err = cmp.Or(c.context.Err(), errFailed)
	}
	c.context.end()
	c.method.meter.end(clock()-c.arrived, err)
}

// claim swaps a body for a handle that its sender has no copy of, and so cannot end before it is
// sent. It panics if the sender has ended it already.
func claim(body buffer.Buffer) buffer.Buffer {
	if body.IsZero() {
		return body
	}
	own := body.Retain()
	body.Release()
	return own
}

// fill takes a handler's results, but for the header and the body.
func (r *result) fill(ctx context.Context, reply *Message, err error) {
	tooLarge := reply.Metadata.check()
	switch {
	case err == nil:
		tooLarge = reply.check()
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		r.status = statusExpired
		return
	default:
		r.text, r.status = err.Error(), statusFailed
		if coded, ok := errors.AsType[*Error](err); ok {
			r.code, r.details = coded.Code, coded.Details
			tooLarge = cmp.Or(tooLarge, checkSize("an error's details", len(r.details), MaxMetadataSize))
		}
	}
	if tooLarge != nil {
		r.status, r.text, r.details = statusTooLarge, tooLarge.Error(), ""
		return
	}
	r.Metadata = reply.Metadata
}
