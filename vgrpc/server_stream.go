package vgrpc

import (
	"cmp"
	"context"
	"io"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

var errHeaderSent = status.Error(codes.Internal, "transport: SendHeader called multiple times")

// A serverStream is a grpc.ServerStream. Unary handlers run on one too.
type serverStream struct {
	ctx      context.Context
	method   *method
	conn     *channel.Conn
	wire     serverWire
	codec    codec
	received bool // a first message; only RecvMsg uses it

	sendingHeader sync.Mutex // keeps a message behind the header; it is taken before mu

	mu              sync.Mutex
	header, trailer rpc.Metadata
	headerSent      bool
	failure         error // of a message, which is the call's status whatever its handler returns
}

func (s *serverStream) observers() observers { return s.method.config.StatsHandlers }

func (s *serverStream) Context() context.Context { return s.ctx }

func (s *serverStream) SetHeader(md metadata.MD) error {
	if md.Len() == 0 {
		return nil
	}
	fields := appendMetadata(nil, md)
	if err := checkFields(fields); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.headerSent {
		return errHeaderSent
	}
	s.header = append(s.header, fields...)
	return nil
}

func (s *serverStream) SendHeader(md metadata.MD) error {
	if err := s.SetHeader(md); err != nil {
		return err
	}
	first, err := s.flushHeader()
	if !first {
		return errHeaderSent
	}
	return s.fail(err)
}

// flushHeader sends the header, and reports whether it had not been sent before.
func (s *serverStream) flushHeader() (first bool, err error) {
	s.sendingHeader.Lock()
	defer s.sendingHeader.Unlock()
	s.mu.Lock()
	header, sent, failure := s.header, s.headerSent, s.failure
	s.headerSent = true
	s.mu.Unlock()
	if sent {
		return false, failure
	}
	if err := checkMetadataSize(header); err != nil {
		return true, err
	}
	if len(s.observers()) > 0 {
		s.observers().tell(s.ctx, &stats.OutHeader{Header: toMD(header)})
	}
	return true, cmp.Or(s.wire.sendHeader(header), failure)
}

// SetTrailer has no error to return, so a trailer that breaks gRPC's rules fails the call.
func (s *serverStream) SetTrailer(md metadata.MD) { _ = s.fail((*transportStream)(s).SetTrailer(md)) }

func (s *serverStream) SendMsg(message any) error {
	body, err := s.codec.marshal(s.conn, message)
	if err != nil {
		return s.fail(err)
	}
	if _, err := s.flushHeader(); err != nil {
		body.Release()
		return s.fail(err)
	}
	size := body.Len()
	if err := s.wire.send(body); err != nil {
		return s.fail(err)
	}
	s.observers().sent(s.ctx, false, message, size)
	return nil
}

func (s *serverStream) RecvMsg(message any) error {
	single := !s.method.info.IsClientStream
	size, err := s.wire.receive(&s.codec, message)
	switch {
	case err == io.EOF && single && !s.received: //nolint:errorlint // it is never wrapped
		return s.fail(errNoRequest)
	case err != nil:
		return s.fail(err)
	}
	s.received = true
	s.observers().received(s.ctx, false, message, size)
	if !single {
		return nil
	}
	if _, err = s.wire.receive(&s.codec, message); err == io.EOF { //nolint:errorlint // it is never wrapped
		return nil
	}
	return s.fail(cmp.Or(err, errSecondRequest))
}

// fail returns err, which ends the call and becomes its status, if it is the first real one.
func (s *serverStream) fail(err error) error {
	if err != nil && err != io.EOF { //nolint:errorlint // it is never wrapped
		s.mu.Lock()
		s.failure = cmp.Or(s.failure, err)
		s.mu.Unlock()
		s.wire.Close()
	}
	return err
}

// finish takes the handler's error, and gives the trailer and the call's own error.
func (s *serverStream) finish(err error) (rpc.Metadata, error) {
	s.mu.Lock()
	unsent, trailer, failure := len(s.header) > 0 && !s.headerSent, s.trailer, s.failure
	s.trailer = nil
	s.mu.Unlock()
	if unsent {
		_, lost := s.flushHeader()
		failure = cmp.Or(failure, lost)
	}
	if tooLarge := checkMetadataSize(trailer); tooLarge != nil {
		return nil, tooLarge
	}
	return trailer, cmp.Or(failure, err)
}

// A transportStream is what grpc.SetHeader and its kin find in a handler's context.
type transportStream serverStream

func (t *transportStream) Method() string                  { return t.method.info.FullMethod }
func (t *transportStream) SetHeader(md metadata.MD) error  { return (*serverStream)(t).SetHeader(md) }
func (t *transportStream) SendHeader(md metadata.MD) error { return (*serverStream)(t).SendHeader(md) }

func (t *transportStream) SetTrailer(md metadata.MD) error {
	fields := appendMetadata(nil, md)
	if err := checkFields(fields); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.trailer = append(t.trailer, fields...)
	return nil
}
