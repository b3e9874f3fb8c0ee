package channel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/tcp"
)

// A bareStream carries a Stream's bytes on the handshake's socket, with nothing added.
type bareStream struct {
	tcp.Stream
	id          identity
	ep          *Endpoint
	failed      atomic.Bool // and that has been counted
	writeClosed atomic.Bool
	open        context.Context // its cause is why the stream has ended
	end         context.CancelCauseFunc
}

func newBareStream(ep *Endpoint, id identity, socket net.Conn) *bareStream {
	s := &bareStream{id: id, ep: ep}
	s.open, s.end = context.WithCancelCause(context.Background())
	s.Socket, _ = socket.(tcp.Socket) // or the handshake would not have offered a bare stream
	return s
}

func (s *bareStream) asStream() *Stream { return &Stream{identity: &s.id, carrier: s} }

func (s *bareStream) Read(p []byte) (int, error) {
	n, err := s.Stream.Read(p)
	return n, s.noteFailure(err)
}

func (s *bareStream) Write(p []byte) (int, error) {
	n, err := s.Stream.Write(p)
	return n, s.noteFailure(err)
}

// noteFailure counts and logs the first sign that the peer has vanished or fallen silent. Only a call can
// find that, since nothing else reads the socket.
func (s *bareStream) noteFailure(err error) error {
	if err != nil && (errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT)) && !s.failed.Swap(true) {
		s.ep.connFailed(&s.id, err)
		s.end(err)
	}
	if err != nil && errors.Is(err, syscall.EPIPE) && !s.writeClosed.Load() {
		s.end(err)
	}
	return err
}

func (s *bareStream) ReadFrom(r io.Reader) (int64, error) {
	if other := socketOf(r); other != nil {
		r = other
	}
	return tcp.Copy(&s.Stream, r)
}

func (s *bareStream) WriteTo(w io.Writer) (int64, error) {
	if other, ok := w.(*Stream); ok && socketOf(other) != nil {
		w = socketOf(other)
	}
	return tcp.Copy(w, &s.Stream)
}

// socketOf returns nil unless r is a Stream that is bare.
func socketOf(r io.Reader) *tcp.Stream {
	if stream, ok := r.(*Stream); ok {
		if bare, ok := stream.carrier.(*bareStream); ok {
			return &bare.Stream
		}
	}
	return nil
}

func (s *bareStream) CloseWrite() error {
	s.writeClosed.Store(true)
	return s.Stream.CloseWrite()
}

// CloseContext never waits, because the kernel delivers what is left.
func (s *bareStream) CloseContext(context.Context) error {
	defer s.end(net.ErrClosed)
	defer s.ep.registry.forget(s)
	return s.Close()
}

func (s *bareStream) Abort() { s.cutOff(net.ErrClosed) }

func (s *bareStream) Done() <-chan struct{} { return s.open.Done() }

func (s *bareStream) Err() error { return context.Cause(s.open) }

func (s *bareStream) rails() []Rail { return nil }

func (s *bareStream) Stats() ConnStats {
	writes, reads, sent, received := s.Counts()
	return ConnStats{MessagesSent: writes, MessagesReceived: reads, BytesSent: sent, BytesReceived: received, Doorbells: writes}
}

func (s *bareStream) describe() *identity { return &s.id }

func (s *bareStream) idleBuffers() int { return 0 }

func (s *bareStream) tick(_ int, timeout time.Duration) { s.Tick(timeout) }

func (s *bareStream) beginClose() (finish func() error) {
	_ = s.CloseContext(context.Background()) // it fails only if the user's Close came first
	return func() error { return nil }
}

func (s *bareStream) cutOff(error) {
	_ = s.Reset() // it fails only if the socket is closed already
	s.ep.registry.forget(s)
	s.end(net.ErrClosed)
}
