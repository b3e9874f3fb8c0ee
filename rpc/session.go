package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// manyReplies is how many must arrive at once for the requests that follow to be batched.
const manyReplies = 4

var (
	errRetired   = fmt.Errorf("%w: the session's connection has ended, or its server is shutting down", ErrUnavailable)
	errOldServer = fmt.Errorf("rpc: the server is too old for streams, metadata and names of over %d bytes: %w",
		MaxMethodSize, errors.ErrUnsupported)
)

// A Session is one connection of a Client. Its calls never move to another, so they reach the grants
// and the server's state that belong to this one. Its methods are safe from many goroutines.
type Session struct {
	link       *link
	slots      *slotTable
	streams    *streamTable
	meters     *clientMeters
	clientOpen context.Context
	helpers    sync.WaitGroup
	retired    atomic.Bool
	err        atomic.Pointer[error] // why the connection ended
}

func newSession(clientOpen context.Context, conn *channel.Conn, l limits, meters *clientMeters) *Session {
	s := &Session{link: newLink(conn), slots: newSlotTable(l), streams: newStreamTable(l.streams), meters: meters, clientOpen: clientOpen}
	s.link.extended.Store(l.streams > 0)
	return s
}

// Conn returns the connection: for Alloc, grants, and what it says about the server. Do not send
// messages on it or receive them.
func (s *Session) Conn() *channel.Conn { return s.link.conn }

// Retired returns a channel that is closed once no call can start, because the connection has ended
// or the server is shutting down. In the second case, calls in flight go on.
func (s *Session) Retired() <-chan struct{} { return s.streams.retired }

// Call is Client.Call on this connection. If the session is retired, it fails with ErrUnavailable.
func (s *Session) Call(ctx context.Context, method string, request Message) (Message, error) {
	var x exchange
	err := cmp.Or(x.begin(&s.meters.calls, method, &request), ctx.Err())
	if err == nil {
		err = s.call(ctx, &x)
	}
	x.end(&s.meters.calls, err)
	return x.reply, err
}

// call leaves x as it was if it fails with errRetired.
func (s *Session) call(ctx context.Context, x *exchange) error {
	f, method := &x.request, x.request.envelope.method
	if (len(method) > MaxMethodSize || len(f.envelope.metadata) > 0) && !s.link.extended.Load() {
		return errOldServer
	}
	sl, err := s.slots.acquire(ctx, sizeOf(f.body))
	if err != nil {
		return err
	}
	f.slot, f.history = sl.index, &sl.history
	f.deadline, _ = ctx.Deadline()
	err = s.link.send(ctx, f)
	f.body = buffer.Buffer{}
	if err != nil {
		s.slots.withdraw(sl)
		return s.unsent(err)
	}
	if !s.awaitReply(ctx, sl) {
		return ctx.Err()
	}
	err = x.take(&sl.reply, sl.repliedAt)
	s.slots.letGo(sl)
	if err == errNoReply { //nolint:errorlint // it is never wrapped
		return *s.err.Load()
	}
	return err
}

// awaitReply has the call cancelled, and reports false, if ctx ends first.
func (s *Session) awaitReply(ctx context.Context, sl *slot) bool {
	if done := ctx.Done(); done != nil {
		select {
		case <-sl.replied:
			return true
		case <-done:
		}
		if s.slots.abandon(sl) {
			cancel := header{kind: kindCancel, status: cancelStatus(ctx.Err()), slot: sl.index}
			go func() {
				s.link.signal(context.Background(), cancel)
				s.slots.letGo(sl)
			}()
			return false
		}
	}
	<-sl.replied
	return true
}

func cancelStatus(cause error) status {
	if errors.Is(cause, context.DeadlineExceeded) {
		return statusExpired
	}
	return statusCancelled
}

// unsent gives the caller's error for a request that the connection refused.
func (s *Session) unsent(err error) error {
	if ended := s.err.Load(); ended != nil && errors.Is(err, net.ErrClosed) {
		err = *ended // why this side closed the connection
	}
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT) {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return err
}

// Open is Client.Open on this connection. If the session is retired, it fails with ErrUnavailable.
func (s *Session) Open(ctx context.Context, method string, metadata Metadata) (*ClientStream, error) {
	began := clock()
	s.meters.streams.begin()
	stream, err := s.open(ctx, method, metadata, began)
	if err != nil {
		s.meters.streams.end(clock()-began, err)
	}
	return stream, err
}

// open leaves it to the stream that it returns to tell the meter of its end.
func (s *Session) open(ctx context.Context, method string, metadata Metadata, began time.Duration) (*ClientStream, error) {
	if err := cmp.Or(checkRequest(method, &Message{Metadata: metadata}), ctx.Err()); err != nil {
		return nil, err
	}
	if !s.link.extended.Load() {
		return nil, errOldServer
	}
	stream := &ClientStream{method: method, meter: &s.meters.streams, began: began, done: make(chan struct{})}
	if err := s.streams.add(ctx, s.link, stream); err != nil {
		return nil, err
	}
	f := frame{header: header{kind: kindOpen, flags: flagExtended, stream: stream.id}, envelope: envelope{method: method, metadata: metadata}}
	f.deadline, _ = ctx.Deadline()
	if err := s.link.send(ctx, &f); err != nil && s.streams.remove(stream.id) != nil {
		stream.abort(err)
		return nil, s.unsent(err)
	}
	stream.watch(s.clientOpen)
	return stream, nil
}

// run hands replies to their callers until the connection or the client ends.
func (s *Session) run() {
	defer context.AfterFunc(s.clientOpen, s.close)()
	var batch [batchSize]buffer.Buffer
	var err error
	for conn := s.link.conn; err == nil; {
		var n int
		if n, err = conn.RecvBatch(context.Background(), batch[:]); err != nil {
			err = connectionLost(err)
		} else if n < manyReplies {
			err = s.dispatch(batch[:n])
		} else {
			// Callers that get a reply tend to call again. Let them run, and send their requests together.
			conn.Cork(func() {
				err = s.dispatch(batch[:n])
				runtime.Gosched()
			})
		}
	}
	s.fail(err)
	s.close()
	s.helpers.Wait()
}

// connectionLost keeps io.EOF from a caller, who could take it for a clean end.
func connectionLost(cause error) error {
	if errors.Is(cause, io.EOF) {
		return fmt.Errorf("rpc: the server closed the connection: %w", syscall.ECONNRESET)
	}
	return fmt.Errorf("rpc: the connection ended: %w", cause)
}

func (s *Session) dispatch(messages []buffer.Buffer) (err error) {
	var f frame
	now := clock()
	for _, m := range messages {
		kept := false
		if err == nil {
			err = s.link.receive(m, time.Time{}, &f)
		}
		if err == nil {
			kept, err = s.receive(&f, now)
		}
		if !kept {
			m.Release()
		}
	}
	return err
}

func (s *Session) receive(f *frame, now time.Duration) (kept bool, err error) {
	switch {
	case f.kind == kindReply:
		return s.slots.receive(f, now)
	case f.kind.namesStream():
		return s.streams.receive(f)
	case f.kind == kindGoAway && !s.retired.Load():
		s.retire()
		s.helpers.Go(func() {
			<-s.slots.drained
			<-s.streams.drained
			s.close()
		})
	case f.kind != kindHead:
		err = outOfTurn(f)
	}
	return false, err
}

func (s *Session) retire() {
	s.retired.Store(true)
	s.slots.retire()
	s.streams.retire()
}

func (s *Session) fail(err error) {
	if s.clientOpen.Err() != nil {
		err = errClientClosed
	}
	s.err.Store(&err)
	s.retire()
	s.slots.fail()
	s.streams.fail(err)
}

// close drops Close's error, since every call learns its own fate.
func (s *Session) close() { _ = s.link.conn.Close() }
