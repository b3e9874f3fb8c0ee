package channel

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Stream is a net.Conn over any transport. It copies once each way, and its errors and deadlines
// are those of a TCP connection.
type Stream struct {
	conn    *Conn
	writing sync.Mutex // keeps one Write's bytes together
}

var (
	_ net.Conn      = (*Stream)(nil)
	_ io.ReaderFrom = (*Stream)(nil)
	_ io.WriterTo   = (*Stream)(nil)
)

// ListenStream listens for DialContext at a TCP address. Its connections are of type *Stream, but
// for the plain ones that Config.PlainTCP lets in.
func (ep *Endpoint) ListenStream(address string) (net.Listener, error) {
	return newStreamListener(ep.listen(address, true))
}

// ListenStreamOn is ListenStream on the caller's own listener, as for ListenOn.
func (ep *Endpoint) ListenStreamOn(socket net.Listener) (net.Listener, error) {
	return newStreamListener(ep.listenOn(socket, true))
}

type streamListener struct {
	ln     *Listener
	closed atomic.Bool
}

func newStreamListener(ln *Listener, err error) (net.Listener, error) {
	if err != nil {
		return nil, err
	}
	return &streamListener{ln: ln}, nil
}

func (l *streamListener) Accept() (net.Conn, error) {
	a, err := l.ln.next(context.Background())
	if a.conn == nil {
		return a.plain, err
	}
	return &Stream{conn: a.conn}, nil
}

func (l *streamListener) Addr() net.Addr { return l.ln.Addr() }

func (l *streamListener) Close() error {
	again := l.closed.Swap(true)
	if err := l.ln.Close(); !again {
		return err
	}
	return l.ln.opError("close", net.ErrClosed)
}

// Read reads as many bytes as have arrived and fit, waiting for at least one.
func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.conn.session.Receiver.Read(p)
	return n, s.conn.opError("read", err)
}

// WriteTo writes to w until the peer's end of stream, straight from the memory that the bytes
// arrived in. What w does not take is lost, as with io.Copy.
func (s *Stream) WriteTo(w io.Writer) (total int64, err error) {
	for err == nil {
		var n int
		n, err = s.writeMessageTo(w)
		total += int64(n)
	}
	if err == errStreamEnd { //nolint:errorlint // never wrapped
		err = nil
	}
	return total, err
}

// errStreamEnd tells our own end of stream from an io.EOF that a writer returns.
var errStreamEnd = errors.New("end of stream")

func (s *Stream) writeMessageTo(w io.Writer) (int, error) {
	m, err := s.conn.session.Receiver.Recv(context.Background())
	if errors.Is(err, io.EOF) {
		return 0, errStreamEnd
	} else if err != nil {
		return 0, s.conn.opError("read", err)
	}
	defer m.Release()
	n, err := w.Write(m.Bytes())
	if err == nil && n < len(m.Bytes()) {
		err = io.ErrShortWrite
	}
	return n, err
}

func (s *Stream) frameLimit() int { return max(1, min(wire.MaxPayload, s.conn.session.Sender.Limit())) }

// Write waits while the peer has a window of bytes that it has not read.
func (s *Stream) Write(p []byte) (n int, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if len(p) == 0 {
		return 0, s.conn.opError("write", s.conn.session.Sender.Refusal())
	}
	for n < len(p) {
		part := p[n:min(len(p), n+s.frameLimit())]
		if err := s.conn.session.Sender.SendCopy(context.Background(), part); err != nil {
			return n, s.conn.opError("write", err)
		}
		n += len(part)
	}
	return n, nil
}

// ReadFrom reads r until its end, straight into the memory that the bytes are sent from.
func (s *Stream) ReadFrom(r io.Reader) (total int64, err error) {
	for err == nil {
		var n int
		n, err = s.sendOneRead(r)
		total += int64(n)
	}
	if err == io.EOF { //nolint:errorlint // as io.Reader defines it
		err = nil
	}
	return total, err
}

func (s *Stream) sendOneRead(r io.Reader) (int, error) {
	c := s.conn
	b, err := c.Alloc(context.Background(), s.frameLimit())
	if err != nil {
		return 0, err
	}
	defer b.Release() // r may panic
	n, err := r.Read(b.Bytes())
	if n <= 0 {
		return 0, err
	}
	b.Truncate(n)
	s.writing.Lock()
	defer s.writing.Unlock()
	if err := c.session.Sender.SendView(context.Background(), mem.Buffer(b).Share("ReadFrom")); err != nil {
		return 0, c.opError("write", err)
	}
	return n, err
}

// CloseWrite ends this side's bytes: the peer reads io.EOF after them.
func (s *Stream) CloseWrite() error { return s.conn.CloseWrite() }

// Close is Conn.Close, but like net's it fails when called again, and otherwise only if bytes that
// were written may not have arrived.
func (s *Stream) Close() error {
	c := s.conn
	first := c.session.BeginClose()
	err := c.finishClose()
	if first {
		return c.lossOnly(err)
	}
	return c.opError("close", net.ErrClosed)
}

// LocalAddr is as for Conn.
func (s *Stream) LocalAddr() net.Addr { return s.conn.local }

// RemoteAddr is as for Conn.
func (s *Stream) RemoteAddr() net.Addr { return s.conn.remote }

// Transport is as for Conn.
func (s *Stream) Transport() Transport { return s.conn.Transport() }

// Choice is as for Conn.
func (s *Stream) Choice() Choice { return s.conn.Choice() }

// TLS is as for Conn.
func (s *Stream) TLS() *tls.ConnectionState { return s.conn.tls }

// Stats is as for Conn.
func (s *Stream) Stats() ConnStats { return s.conn.Stats() }

// SetDeadline sets both deadlines.
func (s *Stream) SetDeadline(t time.Time) error {
	if err := s.SetReadDeadline(t); err != nil {
		return err
	}
	return s.SetWriteDeadline(t)
}

// SetReadDeadline is as for net.Conn.
func (s *Stream) SetReadDeadline(t time.Time) error {
	return s.conn.opError("set", s.conn.session.Receiver.SetDeadline(t))
}

// SetWriteDeadline is as for net.Conn.
func (s *Stream) SetWriteDeadline(t time.Time) error {
	return s.conn.opError("set", s.conn.session.Sender.SetDeadline(t))
}
