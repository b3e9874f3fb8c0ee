package channel

import (
	"errors"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// plainClientWait is how long a listener with Config.PlainTCP waits for a greeting.
const plainClientWait = 250 * time.Millisecond

var errEvicted = errors.New("the peer stalled in the handshake while others were waiting")

func (h *handshake) evict() { h.cancel(errEvicted) }

func (h *handshake) accept() (accepted, error) {
	limit := h.ep.settings.HandshakeTimeout
	mayBePlain := h.stream && h.ep.settings.PlainTCP
	if mayBePlain {
		limit = min(limit, plainClientWait)
	}
	client, seen, err := h.readGreeting(wire.ClientMagic, limit)
	if err != nil && mayBePlain && (len(seen) > 0 || errors.Is(err, os.ErrDeadlineExceeded)) {
		plain, err := h.takePlain(seen)
		return accepted{plain: plain}, err
	}
	if err == nil {
		err = h.sendGreeting(wire.ServerMagic)
	}
	if err == nil {
		err = wire.Agree(client, h.greeting())
	}
	if err == nil {
		err = h.secure()
	}
	if err == nil {
		err = h.awaitHello()
	}
	if err != nil {
		return accepted{}, err
	}
	defer h.turn.leave()
	c, err := h.answerHello()
	return accepted{conn: c}, err
}

// awaitHello reads the client's hello, and waits for a place among the handshakes that use a device.
func (h *handshake) awaitHello() error {
	step, err := h.read()
	if h.theirs = step.Hello; err == nil && h.theirs == nil {
		err = wire.Violation("its handshake lacks a hello")
	}
	if err != nil {
		return err
	}
	h.ticket.grace = stallGrace
	h.turn, err = h.ep.accepts.enter(h.ctx, nil, func() error { return h.write(wire.Step{Queued: true}) })
	return err
}

func (h *handshake) answerHello() (*Conn, error) {
	if err := h.ep.reserve(); err != nil {
		return nil, errors.Join(err, h.write(wire.Step{Failure: err.Error()}))
	}
	h.describeSelf()
	var c *Conn
	err := h.write(wire.Step{Hello: h.ours})
	if err == nil {
		c, err = h.negotiate()
	}
	if err != nil {
		h.ep.unreserve()
		return nil, err
	}
	return c, nil
}
