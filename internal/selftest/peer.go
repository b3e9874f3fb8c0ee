package selftest

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
)

const (
	// maxLine bounds a message, which is a line of JSON. The longest describes a host and all its cards.
	maxLine = 256 << 10
	// maxAhead bounds the values that wait to be taken. An end sends at most two before it needs one.
	maxAhead = 4
)

// A message has exactly one field set.
type message struct {
	Value   json.RawMessage `json:"value,omitempty"`
	Failure string          `json:"failure,omitempty"`
	Stopped bool            `json:"stopped,omitempty"` // answers a failure
	Stuck   string          `json:"stuck,omitempty"`   // what the server is doing, as the time runs out
}

// A peer is the other end of a trial, reached over TCP.
type peer struct {
	net.Conn
	name   string
	values chan json.RawMessage
	ended  chan struct{}
	last   error // why the reader has ended
}

// A peerError is the other end's account of its failure.
type peerError struct{ name, text string }

func (e *peerError) Error() string { return fmt.Sprintf("on %s: %.2000s", e.name, printable(e.text)) }

// join takes conn, and ends the trial's context if the other end fails or leaves.
func (t *trial) join(conn net.Conn, name string) {
	p := &peer{Conn: conn, name: name, values: make(chan json.RawMessage, maxAhead), ended: make(chan struct{})}
	go func() {
		defer close(p.ended)
		p.last = p.listen(t)
		t.cancel(p.last)
	}()
	t.peer.Store(p)
}

func (t *trial) hangUp() {
	if p := t.peer.Load(); p != nil {
		p.Close()
		<-p.ended
	}
}

// complain tells the other end of this end's first failure, unless that is where it came from.
func (p *peer) complain(cause error) {
	m := message{Failure: cause.Error()}
	if errors.As(cause, new(*peerError)) {
		m = message{Stopped: true}
	}
	_ = p.send(m) // it may have gone
}

// verdict is the trial's failure, with the other end's if that is another: either may be only the
// echo of the other. It ends the connection.
func (t *trial) verdict() error {
	cause := context.Cause(t.ctx)
	t.hangUp()
	if p := t.peer.Load(); p != nil && errors.As(p.last, new(*peerError)) && !errors.Is(cause, p.last) {
		return errors.Join(cause, p.last)
	}
	return cause
}

func (p *peer) listen(t *trial) error {
	lines := bufio.NewScanner(p)
	lines.Buffer(nil, maxLine)
	for lines.Scan() {
		var m message
		switch err := json.Unmarshal(lines.Bytes(), &m); {
		case err != nil:
			return fmt.Errorf("%s speaks another protocol", p.name)
		case m.Failure != "":
			return &peerError{p.name, m.Failure}
		case m.Stopped:
			return fmt.Errorf("%s has stopped", p.name)
		case m.Stuck != "":
			t.theyDo.Store(new(fmt.Sprintf("%.200s", m.Stuck)))
		case len(p.values) == cap(p.values):
			return fmt.Errorf("%s is out of step", p.name)
		default:
			p.values <- m.Value
		}
	}
	return errors.Join(fmt.Errorf("%s hung up", p.name), lines.Err())
}

func (p *peer) send(m message) error { return json.NewEncoder(p).Encode(m) }

func (t *trial) tell(value any) {
	text, err := json.Marshal(value)
	t.must(err)
	if err := t.peer.Load().send(message{Value: text}); err != nil {
		<-t.ctx.Done() // the reader is about to learn why
		t.fail(err)
	}
}

// hear waits for the value that the other end tells next.
func hear[T any](t *trial) (value T) {
	p := t.peer.Load()
	defer t.doing.Store(t.doing.Load())
	t.note("waiting for %s, after %s", p.name, *t.doing.Load())
	if t.pollUntil != nil {
		t.pollUntil(func() bool { return len(p.values) > 0 })
	}
	var text json.RawMessage
	select {
	case text = <-p.values:
	case <-t.ctx.Done():
		if len(p.values) == 0 { // the other end hangs up right after its last value
			t.fail(context.Cause(t.ctx))
		}
		text = <-p.values
	}
	t.must(json.Unmarshal(text, &value))
	return value
}

// swap gives the other end a value, and returns the one that it gave.
func swap[T any](t *trial, ours T) T {
	t.tell(ours)
	return hear[T](t)
}

// meet returns once the other end has called it too.
func (t *trial) meet() { swap(t, true) }
