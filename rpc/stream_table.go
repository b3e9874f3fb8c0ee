package rpc

import (
	"context"
	"io"
	"sync"
)

// A streamTable holds a session's streams, each until the server has ended it.
type streamTable struct {
	places  chan struct{} // has a token for each stream, and so keeps to the server's limit
	retired chan struct{} // closed when no stream may start
	drained chan struct{} // closed when, after that, none is left

	mu     sync.Mutex
	byID   map[uint64]*ClientStream
	lastID uint64
}

func newStreamTable(limit int) *streamTable {
	return &streamTable{
		places: make(chan struct{}, limit), retired: make(chan struct{}), drained: make(chan struct{}),
		byID: map[uint64]*ClientStream{},
	}
}

// add waits for a place, and then readies the stream. It fails with errRetired if the stream needs
// another session.
func (t *streamTable) add(ctx context.Context, l *link, s *ClientStream) error {
	select {
	case t.places <- struct{}{}:
	case <-t.retired:
		return errRetired
	case <-ctx.Done():
		return ctx.Err()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if isClosed(t.retired) {
		return errRetired
	}
	t.lastID++
	s.id = t.lastID
	s.init(ctx, l, s.reset)
	t.byID[s.id] = s
	return nil
}

// remove returns nil if there is no such stream.
func (t *streamTable) remove(id uint64) *ClientStream {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.byID[id]
	if s != nil {
		delete(t.byID, id)
		<-t.places
		t.noteIfDrained()
	}
	return s
}

// receive handles a frame that names a stream. One for a stream that has ended is dropped, since a
// handler's goroutines may have sent it late.
func (t *streamTable) receive(f *frame) (kept bool, err error) {
	if f.kind == kindEnd {
		s := t.remove(f.stream)
		if s == nil {
			return false, outOfTurn(f)
		}
		s.end(f.envelope.metadata, replyError(f, s.method, f.body.Bytes()))
		return false, nil
	}
	t.mu.Lock()
	s := t.byID[f.stream]
	t.mu.Unlock()
	if s == nil {
		return false, nil
	}
	if f.kind == kindReset { // the handler has returned, and its last message is waiting for us
		s.out.stop(io.EOF)
		return false, nil
	}
	return s.receive(f)
}

func (t *streamTable) retire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !isClosed(t.retired) {
		close(t.retired)
		t.noteIfDrained()
	}
}

// fail ends every stream of a table that is retired.
func (t *streamTable) fail(err error) {
	t.mu.Lock()
	streams := t.byID
	t.byID = nil
	t.noteIfDrained()
	t.mu.Unlock()
	for _, s := range streams {
		s.end(nil, err)
	}
}

func (t *streamTable) noteIfDrained() {
	if len(t.byID) == 0 && isClosed(t.retired) && !isClosed(t.drained) {
		close(t.drained)
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
