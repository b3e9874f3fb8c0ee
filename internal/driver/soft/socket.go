//go:build linux

package soft

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/socket"
)

const (
	// A frame is the length of its payload in 4 bytes, a header, and the payload.
	prefixSize = 4
	streamStep = 128<<10 + 256

	// A payload up to wholeBytes is delivered in one piece, so that a word in it is never torn.
	wholeBytes = 64
	maxCarry   = prefixSize + longHeader + wholeBytes

	inputBytes = 16 << 10

	socketEvents = epoll.Readable | epoll.PeerClosed
)

// A socketWire is the wire of a stream link. While it is idle it owns no buffer.
type socketWire struct {
	link link
	fd   int // -1 before Start and after the end

	readable bool // a read may find something
	hungUp   bool // so a short read does not mean that the next would block
	stopped  bool // the budget ended the last receive

	frame     header // of the payload that is arriving
	remaining int
	buffer    *input // kept only while unread holds more than a carry
	unread    []byte
	carry     [maxCarry]byte
	trickled  atomic.Uint64

	output     *bytes.Buffer // kept only while it holds something
	blocked    bool          // the socket had no room for all of the output
	writeError error         // output is dropped, and the link ends with the input
}

type input [inputBytes]byte

func (w *socketWire) ready(events epoll.Events) {
	w.readable = w.readable || events&^epoll.Writable != 0
	w.hungUp = w.hungUp || events&^(epoll.Readable|epoll.Writable) != 0
	w.write()
	w.link.wake()
}

func (w *socketWire) receive() (more bool) {
	d := w.link.dev
	var err error
	for taken := 0; ; {
		if more, err = w.parse(); more || err != nil || !w.readable {
			break
		}
		if more = d.budget <= 0 || taken >= pollBytes; more {
			break
		}
		var n int
		if n, err = w.read(); err != nil {
			break
		}
		taken += n
	}
	w.stopped = more
	if w.buffer != nil && len(w.unread) <= maxCarry {
		w.unread = w.carry[:copy(w.carry[:], w.unread)]
		d.streams.inputs.put(w.buffer)
		w.buffer = nil
	}
	if err != nil && (!d.cut || errors.Is(err, errProtocol)) {
		w.finish(err)
	}
	return more
}

// parse delivers what has been read, and reports whether the budget stopped it.
func (w *socketWire) parse() (stopped bool, err error) {
	for len(w.unread) > 0 {
		if w.link.dev.budget <= 0 {
			return true, nil
		}
		if w.remaining == 0 {
			if len(w.unread) < prefixSize+shortHeader {
				break
			}
			size := binary.LittleEndian.Uint32(w.unread)
			kind, flags := w.unread[prefixSize], w.unread[prefixSize+1]
			most, whole := uint32(streamStep), uint32(wholeBytes)
			if kind == kindDatagram {
				most, whole = maxMTU, maxMTU
			}
			if size > most {
				return false, fmt.Errorf("%w: a frame of %d bytes, over the limit of %d", errProtocol, size, most)
			}
			need := prefixSize + headerSize(flags)
			if len(w.unread) < need+int(min(size, whole)) {
				break
			}
			if w.frame.decode(w.unread[prefixSize:]) == 0 {
				return false, fmt.Errorf("%w: a frame of kind %d", errProtocol, w.frame.kind)
			}
			w.unread, w.remaining = w.unread[need:], int(size)
		}
		n := min(w.remaining, len(w.unread))
		if n < w.remaining {
			w.trickled.Add(uint64(n))
		}
		w.link.deliver(&w.frame, w.unread[:n])
		w.frame.skip(n)
		w.unread, w.remaining = w.unread[n:], w.remaining-n
	}
	return false, nil
}

// read makes one system call. Parse has left at most one small frame.
func (w *socketWire) read() (int, error) {
	d := w.link.dev
	if w.buffer == nil {
		w.buffer = d.streams.inputs.get()
	}
	w.unread = w.buffer[:copy(w.buffer[:], w.unread)]
	room := w.buffer[len(w.unread):]
	n, errno := socket.Receive(w.fd, room)
	if errno != 0 || n == 0 {
		w.readable = errno != unix.EAGAIN
		return 0, w.readError(errno)
	}
	w.readable, d.moved = w.hungUp || n == len(room), true
	w.unread = w.buffer[:len(w.unread)+n]
	return n, nil
}

func (w *socketWire) readError(errno syscall.Errno) error {
	switch {
	case errno != 0 && errno != unix.EAGAIN:
		return os.NewSyscallError("recvmsg", errno)
	case errno == 0 && (w.writeError == nil || errors.Is(w.writeError, unix.EPIPE)):
		return io.EOF
	}
	return w.writeError
}

func (w *socketWire) doze() (pending bool) { return w.readable || w.stopped }

func (w *socketWire) unused() {}

// finish ends the link after a last try at sending what is owed.
func (w *socketWire) finish(reason error) {
	l := &w.link
	if l.err == nil && w.fd >= 0 {
		w.write()
		for _, q := range l.qps {
			q.fatal()
		}
		l.transmit(pollBytes)
	}
	l.end(reason)
}

func (w *socketWire) close() {
	if w.fd < 0 {
		return
	}
	// Closing a socket with unread input resets the connection, which discards unsent output.
	_ = unix.Shutdown(w.fd, unix.SHUT_WR) // the peer may have gone
	if unread, err := unix.IoctlGetInt(w.fd, unix.SIOCINQ); err == nil && unread > 0 {
		sink := make([]byte, inputBytes)
		for left := unread + pollBytes; left > 0; {
			n, errno := socket.Receive(w.fd, sink)
			if errno != 0 || n == 0 {
				break
			}
			left -= n
		}
	}
	w.link.dev.discard(w.fd)
	w.fd, w.buffer, w.unread, w.output = -1, nil, nil, nil
	w.readable, w.blocked = false, false
}
