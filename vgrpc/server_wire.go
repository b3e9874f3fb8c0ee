package vgrpc

import (
	"io"
	"sync"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/rpc"
)

// A serverWire is what a handler's messages travel on: an rpc call, or an rpc stream. Its errors are
// statuses, but for io.EOF.
type serverWire interface {
	// receive unmarshals the next message, and gives its size.
	receive(c *codec, message any) (size int, err error)
	// sendHeader is called at most once, and before send.
	sendHeader(rpc.Metadata) error
	// send takes body.
	send(body buffer.Buffer) error
	// Close fails the messages that are left, and wakes a handler that waits.
	Close()
}

// A unaryWire has the request, and gathers the reply.
type unaryWire struct {
	mu       sync.Mutex // for a goroutine that outlives its handler
	request  []byte
	received bool
	header   rpc.Metadata
	reply    buffer.Buffer
	closed   bool
}

func (w *unaryWire) receive(c *codec, message any) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.received || w.closed {
		return 0, io.EOF
	}
	w.received = true
	return len(w.request), c.unmarshal(w.request, message)
}

func (w *unaryWire) sendHeader(header rpc.Metadata) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.header = header
	return nil
}

func (w *unaryWire) send(body buffer.Buffer) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.reply.IsZero() || w.closed {
		body.Release()
		return errSecondResponse
	}
	w.reply = body
	return nil
}

// finish gives the results of the rpc handler.
func (w *unaryWire) finish(trailer rpc.Metadata, err error) (rpc.Message, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	reply := rpc.Message{Body: w.reply, Metadata: trailer}
	w.reply = buffer.Buffer{}
	if len(w.header) > 0 {
		reply.Metadata = append(append(trailer, rpc.Field{Key: headerKey}), w.header...)
	}
	if tooLarge := checkMetadataSize(reply.Metadata); tooLarge != nil {
		reply.Metadata, err = nil, tooLarge
	}
	st := handlerStatus(err)
	if st.Err() == nil && reply.Body.IsZero() {
		st = handlerStatus(errNoResponse)
	}
	return reply, encodeStatus(st)
}

// Close also releases a reply that finish has not taken.
func (w *unaryWire) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	if !w.reply.IsZero() {
		w.reply.Release()
		w.reply = buffer.Buffer{}
	}
}

// A streamWire sends the header as a first message, which has only metadata.
type streamWire struct{ *rpc.Stream }

func (w streamWire) receive(c *codec, message any) (int, error) {
	m, err := w.Recv()
	if err == io.EOF { //nolint:errorlint // it is never wrapped
		return 0, err
	} else if err != nil {
		return 0, statusOf(err)
	}
	defer m.Body.Release()
	return m.Body.Len(), c.unmarshal(m.Body.Bytes(), message)
}

func (w streamWire) sendHeader(header rpc.Metadata) error {
	return statusOf(w.Send(rpc.Message{Metadata: header}))
}

func (w streamWire) send(body buffer.Buffer) error { return statusOf(w.Send(rpc.Message{Body: body})) }
