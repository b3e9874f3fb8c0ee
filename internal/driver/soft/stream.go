//go:build linux

package soft

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// streams is what the stream links of a context share.
type streams struct {
	byAlias map[driver.GID]*Stream
	serial  uint64

	inputs  spares[input]
	outputs spares[bytes.Buffer]
}

// A Stream is a link over a connected stream socket. It reaches only the RC and UC queue pairs whose
// address is its GID, and the UD ones in a domain that has an address handle for it. Its methods are
// safe from many goroutines.
type Stream struct {
	wire    socketWire
	item    *track.Item
	started bool
}

// NewStream makes a link that carries nothing until it is started. The caller must close it.
func (d *Device) NewStream() *Stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	alias := d.gid
	alias[0] = 0xfc // no context's GID starts so
	d.streams.serial++
	binary.BigEndian.PutUint64(alias[8:], d.streams.serial)

	s := new(Stream)
	s.wire.fd = -1
	s.wire.link = link{dev: d, wire: &s.wire, step: streamStep, stream: true, gid: alias}
	if d.closed {
		s.wire.link.err = errClosed
		return s
	}
	if d.streams.byAlias == nil {
		d.streams.byAlias = make(map[driver.GID]*Stream)
	}
	d.streams.byAlias[alias] = s
	s.item = track.Begin("stream link")
	return s
}

// GID is the address of the link's far end. It means something only in this context.
func (s *Stream) GID() driver.GID { return s.wire.link.gid }

// Start gives the link a connected, non-blocking stream socket, which it owns from then on, even if
// Start fails. When the socket ends, everything that arrived is delivered, and then the link's queue
// pairs move to the error state with EventQPFatal.
func (s *Stream) Start(fd int) error {
	w := &s.wire
	d := w.link.dev
	if err := d.begin(CallStartStream); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	defer d.finish(CallStartStream)
	if s.started || w.link.err != nil {
		return errors.Join(invalid("the stream was already started or closed"), unix.Close(fd))
	}
	s.started = true
	err := prepareSocket(fd)
	if err == nil {
		err = d.watch(fd, socketEvents, w.ready)
	}
	if err != nil {
		_ = unix.Close(fd) // err says what is wrong with it
		err = fmt.Errorf("start stream: %w", err)
		w.link.end(err)
		return err
	}
	w.fd = fd
	if w.link.hasOutput() {
		w.link.wake()
		d.unsettled = true
	}
	return nil
}

func prepareSocket(fd int) error {
	kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	if kind != unix.SOCK_STREAM {
		return invalid("the socket is not a stream socket")
	}
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) // it need not be TCP
	return nil
}

// Err is nil while the link is up. Then it is io.EOF, the socket's error, a protocol error, or
// net.ErrClosed if Close came first.
func (s *Stream) Err() error {
	l := &s.wire.link
	l.dev.mu.Lock()
	defer l.dev.mu.Unlock()
	return l.err
}

// Trickled counts the bytes that have arrived without completing their packet. On a slow link it shows
// progress long before any completion does.
func (s *Stream) Trickled() uint64 { return s.wire.trickled.Load() }

// Close sends the acks that are owed if the socket has room, and closes it. A queue pair that still
// uses the link fails. Close may be called again.
func (s *Stream) Close() error {
	d := s.wire.link.dev
	d.mu.Lock()
	defer d.unlock()
	s.close()
	return nil
}

func (s *Stream) close() {
	s.wire.finish(net.ErrClosed)
	delete(s.wire.link.dev.streams.byAlias, s.GID())
	s.item.End()
}
