package channel

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxQueuedSteps bounds how long a server can keep a client waiting its turn.
const maxQueuedSteps = int(5 * time.Minute / queueInterval)

// A handshake is one side's conversation on a new socket. The client speaks first at every step.
type handshake struct {
	ep        *Endpoint
	shard     *shard
	client    bool
	stream    bool
	transport Transport
	selectors []fabric.Selector
	tlsConfig *tls.Config

	ctx    context.Context
	cancel context.CancelCauseFunc // closes the socket
	keep   func() bool             // stops cancel from doing so, and reports whether it was in time
	raw    net.Conn
	conn   net.Conn // raw, or TLS over it
	ticket *ticket  // at the listener's gate
	turn   *ticket  // at the endpoint's
	broken error    // the conversation cannot go on

	ours, theirs *wire.Hello
	declined     map[Transport]error // our own reasons, as errors
}

func (h *handshake) begin(ctx context.Context, raw net.Conn) {
	h.raw, h.conn, h.shard = raw, raw, h.ep.nextShard()
	h.ctx, h.cancel = context.WithCancelCause(ctx)
	h.keep = context.AfterFunc(h.ctx, func() { _ = raw.Close() })
}

// end closes the socket, unless it was taken.
func (h *handshake) end() {
	h.ticket.leave()
	if h.keep() {
		_ = h.raw.Close() // the handshake has already failed
	}
	h.cancel(net.ErrClosed)
}

// take gives the caller the socket.
func (h *handshake) take() error {
	if !h.keep() {
		return context.Cause(h.ctx)
	}
	return nil
}

// converse runs I/O that only the peer can hold up, within a time limit.
func (h *handshake) converse(limit time.Duration, talk func() error) error {
	for _, t := range [...]*ticket{h.ticket, h.turn} {
		t.awaitsPeer(true)
		defer t.awaitsPeer(false)
	}
	err := h.raw.SetDeadline(time.Now().Add(limit))
	if err == nil {
		err = talk()
	}
	switch {
	case err == nil:
	case h.ctx.Err() != nil:
		err = context.Cause(h.ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = &timeoutError{fmt.Sprintf("the peer stalled for %v in the handshake", limit), os.ErrDeadlineExceeded}
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		err = fmt.Errorf("the peer hung up in the handshake: %w", syscall.ECONNRESET)
	}
	return err
}

func (h *handshake) greeting() wire.Greeting {
	g := wire.Greeting{MinVersion: wire.MinVersion, MaxVersion: wire.Version}
	if h.stream {
		g.Mode |= wire.ModeStream
	}
	if h.tlsConfig != nil {
		g.Mode |= wire.ModeTLS
	}
	return g
}

func (h *handshake) sendGreeting(magic string) error {
	return h.converse(h.ep.settings.HandshakeTimeout, func() error {
		_, err := h.raw.Write(h.greeting().Append(nil, magic))
		return err
	})
}

// readGreeting gives up at the first byte that no greeting has. It also returns what it read.
func (h *handshake) readGreeting(magic string, limit time.Duration) (wire.Greeting, []byte, error) {
	data := make([]byte, 0, wire.GreetingSize)
	err := h.converse(limit, func() error {
		for len(data) < cap(data) && wire.MayBeGreeting(data, magic) {
			n, err := h.raw.Read(data[len(data):cap(data)])
			if data = data[:len(data)+n]; err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return wire.Greeting{}, data, err
	}
	g, err := wire.ParseGreeting(data, magic)
	return g, data, err
}

// secure runs the TLS handshake, if there is one.
func (h *handshake) secure() error {
	if h.tlsConfig == nil {
		return nil
	}
	var conn *tls.Conn
	if h.client {
		conn = tls.Client(h.raw, h.tlsConfig)
	} else {
		conn = tls.Server(h.raw, h.tlsConfig)
	}
	h.conn = conn
	return h.converse(h.ep.settings.HandshakeTimeout, conn.Handshake)
}

func (h *handshake) write(step wire.Step) error {
	data, err := step.Marshal()
	if err != nil {
		return err
	}
	return h.converse(h.ep.settings.HandshakeTimeout, func() error {
		_, err := h.conn.Write(data)
		return err
	})
}

func (h *handshake) read() (step wire.Step, err error) {
	for range maxQueuedSteps {
		err = h.converse(h.ep.settings.HandshakeTimeout, func() (err error) {
			step, err = wire.ReadStep(h.conn)
			return err
		})
		if err != nil || !step.Queued || !h.client {
			return step, err
		}
	}
	return step, &timeoutError{"the server never got round to the handshake", os.ErrDeadlineExceeded}
}

// agree tells the peer how our part of a step went, and learns the same of its part. It fails if
// either did.
func (h *handshake) agree(ours wire.Step, failure error) (theirs wire.Step, err error) {
	if failure != nil {
		ours = wire.Step{Failure: wire.Reason(failure.Error())}
	}
	if h.client {
		if h.broken = h.write(ours); h.broken == nil {
			theirs, h.broken = h.read()
		}
	} else if theirs, h.broken = h.read(); h.broken == nil {
		h.broken = h.write(ours)
	}
	switch {
	case h.broken != nil && failure != nil:
		h.broken = fmt.Errorf("%w; then %w", failure, h.broken)
		return theirs, h.broken
	case h.broken != nil:
		return theirs, h.broken
	case failure == nil && theirs.Failure != "":
		return theirs, peerSays(theirs.Failure)
	case theirs.Failure != "" && theirs.Failure != ours.Failure:
		return theirs, fmt.Errorf("%w; %w", failure, peerSays(theirs.Failure))
	}
	return theirs, failure
}

func peerSays(reason string) error { return errors.New("at the peer: " + reason) }
