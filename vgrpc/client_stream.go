package vgrpc

import (
	"context"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// A clientStream is a grpc.ClientStream. The server's first message, if there is any, is the header.
type clientStream struct {
	stream     *rpc.ClientStream
	ctx        context.Context // which ends with the stream
	cancel     context.CancelFunc
	headerOnce sync.Once
	finishOnce sync.Once
	sentLast   bool  // only the sending goroutine uses it
	err        error // what it has finished with, which is io.EOF if it has succeeded

	mu       sync.Mutex // guards the call's header and trailer, and the rest
	call     clientCall
	received bool // a first message
	finished bool
}

func (s *clientStream) open() error {
	c := &s.call
	fields, err := c.requestFields(nil)
	if err != nil {
		return err
	}
	if s.stream, err = c.route.session.Open(c.ctx, c.method, fields); err != nil {
		return c.statusOf(err)
	}
	s.ctx, s.cancel = context.WithCancel(peer.NewContext(c.ctx, c.route.peer))
	unwatch := context.AfterFunc(c.caller.balancer.open, func() { _ = s.finish(errClientClosed) })
	context.AfterFunc(s.ctx, func() {
		unwatch()
		_ = s.finish(statusOf(s.ctx.Err()))
	})
	return nil
}

func (s *clientStream) Context() context.Context { return s.ctx }

// Header returns nil if the stream has ended without one. RecvMsg then says why.
func (s *clientStream) Header() (metadata.MD, error) {
	s.headerOnce.Do(s.receiveHeader)
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.call.gotHeader {
		return nil, nil
	}
	return toMD(s.call.header), nil
}

func (s *clientStream) receiveHeader() {
	m, err := s.receive()
	if err != nil {
		return
	}
	m.Body.Release()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.finished {
		s.call.noteHeader(m.Metadata)
	}
}

func (s *clientStream) Trailer() metadata.MD {
	s.mu.Lock()
	defer s.mu.Unlock()
	return toMD(s.call.trailer)
}

// SendMsg returns io.EOF if the stream has ended. RecvMsg then says why.
func (s *clientStream) SendMsg(message any) error {
	c := &s.call
	if s.sentLast {
		return s.refuse(status.Error(codes.Internal, "SendMsg called after CloseSend"))
	}
	body, err := c.options.codec.marshal(c.route.session.Conn(), message)
	if _, ended := errors.AsType[*unsentError](err); err != nil && !ended {
		return s.refuse(err)
	}
	if err == nil {
		size := body.Len()
		if err = s.stream.Send(rpc.Message{Body: body}); err == nil {
			c.observers().sent(c.ctx, true, message, size)
		}
	}
	switch {
	case errors.Is(err, channel.ErrTooLarge):
		return s.refuse(statusOf(err))
	case !c.desc.ClientStreams:
		return s.CloseSend() // generated code would take io.EOF for the call's error
	case err != nil:
		return io.EOF
	}
	return nil
}

// refuse ends the stream for a message that cannot be sent.
func (s *clientStream) refuse(err error) error {
	_ = s.finish(err)
	return err
}

func (s *clientStream) CloseSend() error {
	s.sentLast = true
	s.stream.CloseSend()
	return nil
}

func (s *clientStream) RecvMsg(message any) error {
	s.headerOnce.Do(s.receiveHeader)
	m, err := s.receive()
	if err != nil {
		return err
	}
	err = s.call.unmarshal(m, message)
	m.Body.Release()
	if err != nil {
		return s.finish(err)
	}
	s.mu.Lock()
	s.received = true
	s.mu.Unlock()
	if s.call.desc.ServerStreams {
		return nil
	}
	switch m, err = s.receive(); err {
	case io.EOF: //nolint:errorlint // it is never wrapped
		return nil
	case nil:
		m.Body.Release()
		return s.finish(errSecondResponse)
	}
	return err
}

// receive finishes the stream if it has no more messages.
func (s *clientStream) receive() (rpc.Message, error) {
	m, err := s.stream.Recv()
	if err == nil {
		return m, nil
	}
	trailer, result := s.stream.Wait()
	s.mu.Lock()
	if !s.finished {
		s.call.noteTrailer(trailer, result)
	}
	missing := !s.received && !s.call.desc.ServerStreams
	s.mu.Unlock()
	if err == io.EOF && missing { //nolint:errorlint // it is never wrapped
		return m, s.finish(errNoResponse)
	}
	return m, s.finish(s.call.statusOf(err))
}

// finish ends the stream, unless it has ended, and returns the error that it has ended with.
func (s *clientStream) finish(err error) error {
	s.finishOnce.Do(func() {
		s.mu.Lock()
		s.finished = true
		s.mu.Unlock()
		s.stream.Close()
		s.err = err
		if err == io.EOF { //nolint:errorlint // it is never wrapped
			err = nil
		}
		_ = s.call.endAttempt(err)
		s.cancel()
	})
	return s.err
}
