package rpc

import (
	"cmp"
	"context"
	"io"
	"sync"
	"time"
)

// A ClientStream is the caller's end of a stream. It holds memory until Recv has returned an error,
// its context has ended or Close is called, and lasts until the handler has returned or is cancelled.
type ClientStream struct {
	Stream
	method string
	meter  *meter
	began  time.Duration
	done   chan struct{} // closed once trailer and err are set

	mu      sync.Mutex
	trailer Metadata
	err     error
	ended   bool
	unwatch []func() bool
}

// Recv is Stream.Recv.
func (s *ClientStream) Recv() (Message, error) {
	m, err := s.Stream.Recv()
	if err != nil {
		s.unwatchIfSpent()
	}
	return m, err
}

// Wait waits until the handler has returned, and gives its metadata and its error. A handler may be
// waiting for its messages to be received, so call Recv to the end first.
func (s *ClientStream) Wait() (Metadata, error) {
	<-s.done
	return s.trailer, s.err
}

// watch cancels the stream when its context ends, or its client is closed. It is called once the
// server has been sent the open.
func (s *ClientStream) watch(clientOpen context.Context) {
	s.mu.Lock()
	s.unwatch = []func() bool{
		context.AfterFunc(s.ctx, func() { s.reset(s.ctx.Err()) }),
		context.AfterFunc(clientOpen, func() { s.reset(errClientClosed) }),
	}
	s.mu.Unlock()
	s.unwatchIfSpent()
}

func (s *ClientStream) unwatchIfSpent() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended && s.in.empty() {
		for _, stop := range s.unwatch {
			stop()
		}
		s.unwatch = nil
	}
}

// reset ends the stream from this side.
func (s *ClientStream) reset(cause error) {
	if s.settle(nil, cause) {
		defer close(s.done)
		go s.out.link.signal(context.Background(), header{kind: kindReset, status: cancelStatus(cause), stream: s.id})
	}
	s.abort(cause)
	s.unwatchIfSpent()
}

// end is for the handler's return, or the end of the connection. What has arrived can still be received.
func (s *ClientStream) end(trailer Metadata, err error) {
	if s.settle(trailer, err) {
		defer close(s.done)
		s.out.stop(io.EOF)
		s.in.finish(cmp.Or(err, io.EOF))
		s.unwatchIfSpent()
	}
}

// settle reports whether this is the first outcome. If so, the caller closes done once Send and Recv know of it too.
func (s *ClientStream) settle(trailer Metadata, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return false
	}
	s.ended, s.trailer, s.err = true, trailer, err
	s.meter.end(clock()-s.began, err)
	return true
}
