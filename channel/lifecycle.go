package channel

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A connection ends in two stages. Stop forbids posting and starts the teardown, which drains the
// completion queue; only then is the cause judged, because a FIN may have been waiting there.
type lifecycle struct {
	sendErr error // why no message may be sent
	useErr  error // why nothing else may be posted either
	recvErr error // what follows the last message

	closing      bool // by our user
	finAcked     bool
	peerFinished bool
	peerClosing  bool
	answered     bool   // its closing FIN
	answer       uint32 // the request that did so
	linger       *time.Timer
	refusesAlloc atomic.Bool

	stopping  bool
	deaf      bool // to further frames
	cause     error
	certainty certainty

	ended    bool
	err      error // for Err
	closeErr error
}

// Certainty ranks the signs of one failure, which arrive in any order. Among equals the first counts.
type certainty uint8

const (
	symptom  certainty = iota // a flush
	silence                   // the path is dead
	departed                  // the socket is closed
	refused                   // the device failed a call, which an event may explain
	definite
)

func (c *Conn) stop(cause error) { c.stopOn(definite, cause) }

func (c *Conn) stopOn(sign certainty, cause error) {
	life := &c.life
	if !life.stopping || sign > life.certainty && !life.ended {
		life.cause, life.certainty = cause, sign
		c.progress.Broadcast()
	}
	if !life.stopping {
		life.stopping = true
		go labelled("teardown", c.teardown)()
	}
}

// abort is stop for a caller that does not hold the lock.
func (c *Conn) abort(cause error) { c.abortOn(definite, cause) }

func (c *Conn) abortOn(sign certainty, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopOn(sign, cause)
}

func (c *Conn) violated(err error) {
	c.life.deaf = true
	c.stop(err)
}

// requestFailed stops the connection, and returns the error for the request itself.
func (c *Conn) requestFailed(wc *driver.WC) error {
	err := &driver.CompletionError{Op: requestOp(wc.ID), Status: wc.Status, Vendor: wc.Vendor}
	switch wc.Status {
	case driver.StatusFlushed:
		err.Cause = c.life.cause
		c.stopOn(symptom, err)
	case driver.StatusRetriesExceeded:
		// A dying process may close its link some time before its socket.
		if c.card.transport == SHM && wc.Vendor == soft.VendorLinkEnded {
			c.stopOn(departed, errPeerLost)
		}
		c.stopOn(silence, err)
	default:
		c.stop(err)
	}
	return err
}

func (c *Conn) queuePairFailed(err *driver.EventError) {
	if c.link != nil && err.Type == driver.EventQPFatal {
		c.abortOn(silence, err) // this is how a link ends, and the teardown asks it why
	} else {
		c.abort(err)
	}
}

// socketReadable is the reactor's turn on the socket. Nothing is sent on it after the handshake,
// so the peer has gone.
func (c *Conn) socketReadable() (more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watch.Pause()
	c.stopOn(departed, errPeerLost)
	return false
}

func (c *Conn) refuseUse(err error) {
	c.life.useErr = cmp.Or(c.life.useErr, err)
	c.life.sendErr = cmp.Or(c.life.sendErr, err)
}

// CloseWrite ends the messages that this side sends: the peer's Recv returns io.EOF after the last
// of them. Receiving goes on. It does not wait, and is safe to call twice.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.unlock()
	if life := &c.life; life.closing || life.ended && life.closeErr != nil {
		return c.opError("close", life.useErr)
	}
	if c.life.sendErr == nil {
		c.life.sendErr = errWriteClosed
		c.enqueueFrame(wire.KindFin, 0)
		c.pump()
		c.canSend.Broadcast()
	}
	return nil
}

// Close wakes every blocked call, drops the messages that were not received, and ends grants and
// futures. It waits, for at most Config.Linger, until the peer's runtime confirms that it has every
// message that Send accepted, so the process may exit as soon as Close returns nil. If the peer
// closed first it returns nil too. Further calls return the same result.
func (c *Conn) Close() error {
	c.beginClose()
	return c.finishClose()
}

func (c *Conn) beginClose() (first bool) {
	c.mu.Lock()
	defer c.unlock()
	life := &c.life
	if life.closing {
		return false
	}
	life.closing = true
	life.refusesAlloc.Store(true)
	life.sendErr, life.useErr, life.recvErr = net.ErrClosed, net.ErrClosed, net.ErrClosed
	c.dropInbound(func(*inbound) bool { return true })
	c.inbox.truncate(0)
	c.failFutures(net.ErrClosed)
	c.wakeAll()
	if life.stopping {
		return true
	}
	if life.peerClosing {
		c.answerFin()
	} else {
		c.enqueueFrame(wire.KindFin, wire.FlagClosing)
	}
	life.linger = time.AfterFunc(c.ep.settings.Linger, func() { c.abort(c.lateError("confirm the close")) })
	c.pump()
	c.stopIfClosed()
	return true
}

func (c *Conn) lateError(what string) error {
	return &timeoutError{
		"the peer did not " + what + " within " + c.ep.settings.Linger.String() + " (Config.Linger)",
		errors.Join(os.ErrDeadlineExceeded, syscall.ETIMEDOUT),
	}
}

func (c *Conn) finishClose() error {
	<-c.done
	c.ep.forget(c)
	return c.opError("close", c.life.closeErr)
}

// discard closes a connection that no user has seen, without a word to the peer.
func (c *Conn) discard(cause error) {
	c.abort(cause)
	_ = c.Close() // it reports the cause
}

// lossOnly drops the error of a Close that lost nothing.
func (c *Conn) lossOnly(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sendCredit.Settled() {
		return nil
	}
	return err
}

// answerFin confirms the peer's close, once every large message before it has been read.
func (c *Conn) answerFin() {
	if life := &c.life; life.peerClosing && !life.answered && !c.large.receiving() {
		r := c.enqueueFrame(wire.KindFinAck, 0)
		r.flags |= driver.Signaled
		life.answered, life.answer = true, r.number
	}
}

func (c *Conn) receiveFin(closing bool) error {
	life := &c.life
	if life.peerClosing || life.peerFinished && !closing {
		return wire.Violation("it ended its messages twice")
	}
	life.peerFinished = true
	life.recvErr = cmp.Or(life.recvErr, io.EOF)
	if closing {
		life.peerClosing = true
		c.refuseUse(errPeerClosed)
		c.dropInbound(func(in *inbound) bool { return in.lazy }) // their Sends have failed
		c.answerFin()
	}
	c.wakeAll()
	return nil
}

func (c *Conn) receiveFinAck() error {
	if !c.life.closing || c.life.finAcked {
		return wire.Violation("it confirmed a close that was not begun")
	}
	c.life.finAcked = true
	c.stopIfClosed()
	return nil
}

// stopIfClosed ends a Close that has nothing left to wait for. A peer that is closing too needs
// our answer, and no longer wants our messages.
func (c *Conn) stopIfClosed() {
	life := &c.life
	if life.peerClosing && life.answered && c.sendq.hasRetired(life.answer) || !life.peerClosing && life.finAcked {
		c.stop(net.ErrClosed)
	}
}

// judge publishes how the connection ended, after the last frame has been handled.
func (c *Conn) judge() {
	life := &c.life
	life.deaf, life.ended = true, true
	if life.linger != nil {
		life.linger.Stop()
	}
	whole := c.dropFromFirstGap()
	switch {
	case life.closing && (life.finAcked || life.peerClosing):
		life.err = net.ErrClosed
	case life.peerClosing && whole:
		life.err = io.EOF
	default:
		life.err, life.closeErr = life.cause, life.cause
	}
	if life.recvErr == nil || !whole {
		life.recvErr = life.cause
	}
	c.refuseUse(life.cause)
	c.wakeAll()
}

// Done returns a channel that is closed when the connection has ended and its queue pair, grants
// and socket are gone. Messages that had arrived can still be received, and Close is still needed.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err is nil until Done is closed, and then says why the connection ended: io.EOF if the peer
// closed it, an error that matches net.ErrClosed if this side did, and otherwise the first cause.
func (c *Conn) Err() error {
	select {
	case <-c.done:
		return c.opError("connection", c.life.err)
	default:
		return nil
	}
}
