package proto

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Each end of a connection closes by itself, so there is a state for ours and one for the peer's.
//
//	ours:    open --CloseWrite--> writeClosed --Close--> closing --FinAck--> confirmed
//	           \______________________Close_______________/
//
//	theirs:  open -----Fin------> writeClosed --closing Fin--> closing --Answer--> confirmed
//	           \___________________closing Fin__________________/
//
// CloseWrite sends a Fin. Close sends a Fin with FlagClosing, unless the peer is closing already.
// The Close of a stream also ends once its Fin has reached the peer's memory or NIC.
// Answer sends the FinAck, once every eager large message before the peer's Fin has been fetched.
type closeState uint8

const (
	open closeState = iota
	writeClosed
	closing
	confirmed
)

var (
	// ErrWriteClosed is the error of a send after CloseWrite.
	ErrWriteClosed = fmt.Errorf("sending was ended by CloseWrite: %w", syscall.EPIPE)

	errPeerClosed = fmt.Errorf("the peer has closed the connection: %w", syscall.EPIPE)
)

// Closing is how far a connection has got with ending. It changes only under both locks, so either
// is enough to read it.
type Closing struct {
	// SendErr is why no message may be sent, UseErr why nothing else may be either, and RecvErr what
	// follows the last message. Each is nil until then.
	SendErr, UseErr, RecvErr error

	ours, theirs closeState
	fin          transport.Ticket // ours, if awaitsFin
	awaitsFin    bool
	delivered    bool             // that Fin has been reached; the send lock alone guards it
	finAck       transport.Ticket // ours, once theirs is confirmed
	ended        bool
	err, loss    error
}

// Closed reports whether Close has been called.
func (c *Closing) Closed() bool { return c.ours >= closing }

// PeerFinished reports whether the peer has sent its last message.
func (c *Closing) PeerFinished() bool { return c.theirs != open }

// PeerClosed reports whether the peer has stopped reading too.
func (c *Closing) PeerClosed() bool { return c.theirs >= closing }

// Ended reports whether End has been called.
func (c *Closing) Ended() bool { return c.ended }

// Err says why the connection ended: net.ErrClosed or io.EOF if one end closed it cleanly.
func (c *Closing) Err() error { return c.err }

// Loss is Err, unless the connection ended cleanly.
func (c *Closing) Loss() error { return c.loss }

// CloseWrite ends our messages. It does nothing if they have ended.
func (c *Closing) CloseWrite(link transport.Link) error {
	if c.Closed() || c.loss != nil {
		return c.UseErr
	}
	if c.SendErr == nil {
		c.ours, c.SendErr = writeClosed, ErrWriteClosed
		link.Next(wire.KindFin, 0)
	}
	return nil
}

// CloseRead has the reader get io.EOF where it would wait.
func (c *Closing) CloseRead() error {
	if c.Closed() {
		return net.ErrClosed
	}
	c.RecvErr = cmp.Or(c.RecvErr, io.EOF)
	return nil
}

// Close is called once. The link is to be stopped when Complete says so.
func (c *Closing) Close(link transport.Link, stream bool) {
	c.ours = closing
	c.SendErr, c.UseErr, c.RecvErr = net.ErrClosed, net.ErrClosed, net.ErrClosed
	if !c.ended && !c.PeerClosed() {
		f := link.Next(wire.KindFin, 0)
		f.Flags, f.Confirm = wire.FlagClosing, stream
		c.fin, c.awaitsFin = f.Ticket, stream
	}
}

// Receive handles a Fin or a FinAck.
func (c *Closing) Receive(f *wire.Frame) error {
	next := writeClosed
	if f.Flags&wire.FlagClosing != 0 {
		next = closing
	}
	switch {
	case f.Kind == wire.KindFinAck && c.ours != closing:
		return wire.Violation("it confirmed a close that was not begun")
	case f.Kind == wire.KindFinAck:
		c.ours = confirmed
	case c.theirs >= next:
		return wire.Violation("it ended its messages twice")
	default:
		c.theirs, c.RecvErr = next, cmp.Or(c.RecvErr, io.EOF)
		if next == closing {
			c.refuseUse(errPeerClosed)
		}
	}
	return nil
}

// Answer confirms the peer's close, if that is owed. Call it when no large message is on its way in.
func (c *Closing) Answer(link transport.Link) {
	if c.theirs == closing && !c.ended {
		f := link.Next(wire.KindFinAck, 0)
		f.Confirm = true
		c.theirs, c.finAck = confirmed, f.Ticket
	}
}

// Complete reports whether our Close has nothing left to wait for. A peer that is closing too needs
// our answer, and no longer wants our messages.
func (c *Closing) Complete(link transport.Link) bool {
	if c.PeerClosed() {
		return c.Closed() && c.theirs == confirmed && link.Reached(c.finAck)
	}
	c.delivered = c.awaitsFin && link.Reached(c.fin)
	return c.ours == confirmed || c.delivered
}

// End decides how the connection ended, once its link has. Whole says that no message of the peer's
// was left half received.
func (c *Closing) End(cause error, whole bool) {
	c.ended = true
	switch {
	case c.ours == confirmed || c.delivered || c.Closed() && c.PeerClosed():
		c.err = net.ErrClosed
	case c.PeerClosed() && whole:
		c.err = io.EOF
	default:
		c.err, c.loss = cause, cause
	}
	if c.RecvErr == nil || !whole {
		c.RecvErr = cause
	}
	c.refuseUse(cause)
}

func (c *Closing) refuseUse(err error) {
	c.UseErr, c.SendErr = cmp.Or(c.UseErr, err), cmp.Or(c.SendErr, err)
}
