package channel

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"time"
)

// A Stream is a net.Conn over any transport, whose errors and deadlines are those of a TCP connection.
// On TCP it is the socket itself, unless either end has Config.TLS or wraps its socket in another type.
// Otherwise it copies once each way.
type Stream struct {
	identity *identity
	carrier  carrier
}

// A carrier moves a Stream's bytes: a *bareStream or a *framedStream.
type carrier interface {
	io.ReadWriter
	io.ReaderFrom
	io.WriterTo
	CloseRead() error
	CloseWrite() error
	CloseContext(context.Context) error
	Abort()
	Done() <-chan struct{}
	Err() error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
	Stats() ConnStats
	rails() []Rail
}

var (
	_ net.Conn      = (*Stream)(nil)
	_ io.ReaderFrom = (*Stream)(nil)
	_ io.WriterTo   = (*Stream)(nil)
)

// Read reads as many bytes as have arrived and fit, waiting for at least one.
func (s *Stream) Read(p []byte) (int, error) { return s.carrier.Read(p) }

// WriteTo writes to w until the peer's end of stream, with as few copies as the transport allows. What w
// does not take is lost, as with io.Copy.
func (s *Stream) WriteTo(w io.Writer) (total int64, err error) { return s.carrier.WriteTo(w) }

// Write waits while the peer has a few megabytes that it has not read, or Config.Window if the peer has set
// that. When it returns nil, the bytes are with the kernel, the peer's memory or the NIC, or else on their
// way through TLS or the caller's wrapper.
func (s *Stream) Write(p []byte) (n int, err error) { return s.carrier.Write(p) }

// ReadFrom writes what it reads from r, until that ends, with as few copies as the transport allows.
func (s *Stream) ReadFrom(r io.Reader) (total int64, err error) { return s.carrier.ReadFrom(r) }

// CloseWrite ends this side's bytes: the peer reads io.EOF after them.
func (s *Stream) CloseWrite() error { return s.carrier.CloseWrite() }

// CloseRead has Read return io.EOF where it would wait, as it does on TCP. The peer is not told.
func (s *Stream) CloseRead() error { return s.carrier.CloseRead() }

// Close wakes every blocked call, and ends the stream. It returns at once if the peer's memory or NIC, or our
// kernel, has every byte, and the process may then exit. Otherwise it waits while bytes keep moving, and
// fails after Config.Linger without progress.
//
// If it interrupts a blocked call or follows a timeout, it waits for only 100 ms without progress, and
// delivery goes on in the background. Like net's, it fails when it is called again.
func (s *Stream) Close() error { return s.carrier.CloseContext(context.Background()) }

// CloseContext is Close, but if ctx ends first it aborts the stream and returns the context's error.
func (s *Stream) CloseContext(ctx context.Context) error { return s.carrier.CloseContext(ctx) }

// Abort closes the stream without waiting for the peer. Bytes that were written may be lost, and the peer
// gets syscall.ECONNRESET. It is safe to call twice.
func (s *Stream) Abort() { s.carrier.Abort() }

// Done is as for Conn. Where the stream is the socket itself, only a Read or a Write can find that the peer
// has failed, and the peer's Close cannot be told from its CloseWrite.
func (s *Stream) Done() <-chan struct{} { return s.carrier.Done() }

// Err is as for Conn.
func (s *Stream) Err() error { return s.carrier.Err() }

// LocalAddr is as for Conn.
func (s *Stream) LocalAddr() net.Addr { return s.identity.local }

// RemoteAddr is as for Conn.
func (s *Stream) RemoteAddr() net.Addr { return s.identity.remote }

// Transport is as for Conn.
func (s *Stream) Transport() Transport { return s.identity.choice.Transport }

// Choice is as for Conn.
func (s *Stream) Choice() Choice { return s.identity.choiceWith(s.carrier.rails()) }

// TLS is as for Conn.
func (s *Stream) TLS() *tls.ConnectionState { return s.identity.tls }

// Stats is as for Conn. Where the stream is the socket itself, each call that moved bytes counts as a message.
func (s *Stream) Stats() ConnStats { return s.carrier.Stats() }

// SetDeadline sets both deadlines.
func (s *Stream) SetDeadline(t time.Time) error {
	if err := s.SetReadDeadline(t); err != nil {
		return err
	}
	return s.SetWriteDeadline(t)
}

// SetReadDeadline is as for net.Conn.
func (s *Stream) SetReadDeadline(t time.Time) error { return s.carrier.SetReadDeadline(t) }

// SetWriteDeadline is as for net.Conn.
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.carrier.SetWriteDeadline(t) }
