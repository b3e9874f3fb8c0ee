package channel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/mem"
)

// impatientWait is how long a caller that has given up still waits, without progress, for its peer.
const impatientWait = 100 * time.Millisecond

// A framedStream carries a Stream's bytes as the messages of a connection.
type framedStream struct {
	conn    *Conn
	writing sync.Mutex // keeps one Write's bytes together
}

func (c *Conn) asStream() *Stream {
	return &Stream{identity: &c.id, carrier: &framedStream{conn: c}}
}

func (s *framedStream) rails() []Rail { return s.conn.rails() }

func (s *framedStream) Stats() ConnStats { return s.conn.Stats() }

func (s *framedStream) Done() <-chan struct{} { return s.conn.Done() }

func (s *framedStream) Err() error { return s.conn.Err() }

func (s *framedStream) Read(p []byte) (int, error) {
	n, err := s.conn.session.Receiver.Read(p)
	return n, s.conn.opError("read", err)
}

// WriteTo writes straight from the memory that the bytes arrived in.
func (s *framedStream) WriteTo(w io.Writer) (total int64, err error) {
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

func (s *framedStream) writeMessageTo(w io.Writer) (int, error) {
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

func (s *framedStream) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	n, err := s.conn.session.Sender.Write(p)
	return n, s.conn.opError("write", err)
}

// ReadFrom reads straight into the memory that the bytes are sent from.
func (s *framedStream) ReadFrom(r io.Reader) (total int64, err error) {
	for err == nil {
		var n int
		n, err = s.sendOneRead(r)
		total += int64(n)
	}
	if err == io.EOF { //nolint:errorlint // as io.Reader defines it
		err = s.conn.opError("write", s.conn.session.Sender.AwaitDeparture())
	}
	return total, err
}

func (s *framedStream) sendOneRead(r io.Reader) (n int, err error) {
	c := s.conn
	b, err := c.Alloc(context.Background(), c.session.Sender.FrameLimit())
	if err != nil {
		return 0, err
	}
	defer func() {
		if mem.Buffer(b).Live() { // r may panic
			b.Release()
		}
	}()
	if n, err = r.Read(b.Bytes()); n <= 0 {
		return 0, err
	}
	b.Truncate(n)
	s.writing.Lock()
	defer s.writing.Unlock()
	if err := c.session.Sender.SendView(context.Background(), mem.Buffer(b).Take("ReadFrom")); err != nil {
		return 0, c.opError("write", err)
	}
	return n, err
}

func (s *framedStream) CloseWrite() error { return s.conn.CloseWrite() }

func (s *framedStream) CloseRead() error { return s.conn.opError("close", s.conn.session.CloseRead()) }

func (s *framedStream) Abort() { s.conn.Abort() }

func (s *framedStream) CloseContext(ctx context.Context) error {
	c := s.conn
	impatient := c.session.Impatient()
	if !c.session.BeginClose() {
		return c.opError("close", net.ErrClosed)
	}
	if impatient && !s.awaitWhileMoving(ctx) {
		c.closeInBackground()
		return nil
	}
	if err := c.abortAfter(ctx); err != nil {
		return err
	}
	return c.lossOnly(c.finishClose())
}

// awaitWhileMoving reports false if the bytes stop moving before the connection or ctx has ended.
func (s *framedStream) awaitWhileMoving(ctx context.Context) bool {
	session := s.conn.session
	ticker := time.NewTicker(impatientWait)
	defer ticker.Stop()
	for before := session.Progress(); ; {
		select {
		case <-session.Done():
			return true
		case <-ctx.Done():
			return true
		case <-ticker.C:
		}
		now := session.Progress()
		if now == before {
			return false
		}
		before = now
	}
}

func (s *framedStream) SetReadDeadline(t time.Time) error {
	return s.conn.opError("set", s.conn.session.Receiver.SetDeadline(t))
}

func (s *framedStream) SetWriteDeadline(t time.Time) error {
	return s.conn.opError("set", s.conn.session.Sender.SetDeadline(t))
}
