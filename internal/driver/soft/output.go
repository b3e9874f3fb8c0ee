//go:build linux

package soft

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/race"
	"github.com/verbena-rdma/verbena/internal/socket"
)

// send copies a frame to the output, which thus holds less than streamStep bytes and one more frame.
func (w *socketWire) send(h *header, payload [][]byte, n int) bool {
	if w.output != nil && w.output.Len() >= streamStep {
		w.flush()
	}
	if w.fd < 0 || w.blocked {
		return false
	}
	if w.writeError != nil {
		return true
	}
	if w.output == nil {
		w.output = w.link.dev.streams.outputs.get()
	}
	var head [prefixSize + longHeader]byte
	binary.LittleEndian.PutUint32(head[:], uint32(n))
	h.encode(head[prefixSize:])
	w.output.Write(head[:prefixSize+headerSize(h.flags)])
	if n > 0 {
		for _, span := range payload {
			w.output.Write(span)
		}
	}
	return true
}

func (w *socketWire) flush() {
	if !w.blocked {
		w.write()
	}
}

// write makes one system call, if there is output.
func (w *socketWire) write() {
	if w.output == nil {
		return
	}
	race.Sending()
	switch n, errno := socket.Send(w.fd, w.output.Bytes()); errno {
	case 0:
		w.output.Next(n)
	case unix.EAGAIN:
	default:
		w.failOutput(os.NewSyscallError("sendmsg", errno))
		return
	}
	if w.output.Len() == 0 {
		w.output.Reset()
		w.link.dev.streams.outputs.put(w.output)
		w.output = nil
	}
	w.setBlocked(w.output != nil)
}

// setBlocked watches the socket for room while output waits for some.
func (w *socketWire) setBlocked(blocked bool) {
	if blocked == w.blocked {
		return
	}
	w.blocked = blocked
	events := socketEvents
	if blocked {
		events |= epoll.Writable
	}
	if err := w.link.dev.rewatch(w.fd, events); err != nil {
		w.failOutput(err)
	}
}

// failOutput ends the input too, after what has already arrived.
func (w *socketWire) failOutput(err error) {
	w.writeError, w.output, w.blocked, w.readable, w.hungUp = err, nil, false, true, true
	w.link.wake()
	w.link.dev.kick()
}
