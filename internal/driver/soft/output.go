//go:build linux

package soft

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/race"
	"github.com/verbena-rdma/verbena/internal/socket"
)

const (
	// Output is copied into the batch up to copyBytes, and is otherwise sent from where it is.
	copyBytes  = 1 << 10
	batchBytes = 32 << 10
	batchParts = 256
)

// A batch is the output for one system call.
type batch struct {
	copied  []byte
	sealed  int // how much of copied is in parts
	parts   [][]byte
	size    int
	vectors socket.Vectors
}

func (b *batch) seal() {
	if len(b.copied) > b.sealed {
		b.parts, b.sealed = append(b.parts, b.copied[b.sealed:]), len(b.copied)
	}
}

// write sends b and frees it.
//
// What found no room is copied, since its owner may reuse it once a failure or a reset has ended
// its request.
func (w *socketWire) write(b *batch) (rest *bytes.Buffer, errno syscall.Errno) {
	shared := &w.link.dev.streams
	b.seal()
	written, errno := send(&b.vectors, w.fd, b.parts)
	if errno == 0 && written < b.size {
		rest = shared.backlogs.get()
		rest.Reset()
		rest.Grow(b.size - written)
		for _, part := range b.parts {
			skip := min(written, len(part))
			rest.Write(part[skip:])
			written -= skip
		}
	}
	clear(b.parts)
	b.copied, b.sealed, b.parts, b.size = b.copied[:0], 0, b.parts[:0], 0
	shared.batches.put(b)
	return rest, errno
}

func (w *socketWire) send(h *header, payload [][]byte, n int) bool {
	head := prefixSize + headerSize(h.flags)
	if b := w.batch; b != nil && (b.size >= streamStep || len(b.copied)+head+copyBytes > batchBytes || len(b.parts) >= batchParts) {
		w.flush()
	}
	if w.fd < 0 || w.backlog != nil {
		return false
	}
	if w.writeError != nil {
		return true
	}
	if w.batch == nil {
		w.batch = w.link.dev.streams.batches.get()
		w.batch.copied = slices.Grow(w.batch.copied, batchBytes)
	}
	b := w.batch
	at := len(b.copied)
	b.copied = b.copied[:at+head]
	binary.LittleEndian.PutUint32(b.copied[at:], uint32(n))
	h.encode(b.copied[at+prefixSize:])
	b.size += head + n
	if n > copyBytes {
		b.seal()
		b.parts = append(b.parts, payload...)
	} else if n > 0 {
		for _, span := range payload {
			b.copied = append(b.copied, span...)
		}
	}
	return true
}

func (w *socketWire) flush() {
	if b := w.batch; b != nil {
		w.batch = nil
		w.wrote(w.write(b))
	}
}

// wrote acts on the outcome of a batch.
func (w *socketWire) wrote(rest *bytes.Buffer, errno syscall.Errno) {
	if errno != 0 {
		w.failOutput(os.NewSyscallError("sendmsg", errno))
	} else if rest != nil {
		w.backlog = rest
		w.await(socketEvents | epoll.Writable)
	}
}

func (w *socketWire) writeBacklog() {
	if w.backlog == nil {
		return
	}
	shared := &w.link.dev.streams
	n, errno := send(&shared.vectors, w.fd, [][]byte{w.backlog.Bytes()})
	if errno != 0 {
		w.wrote(nil, errno)
	} else if w.backlog.Next(n); w.backlog.Len() == 0 {
		shared.backlogs.put(w.backlog)
		w.backlog = nil
		w.await(socketEvents)
	}
}

// failOutput ends the input too, after what has already arrived.
func (w *socketWire) failOutput(err error) {
	w.writeError, w.backlog, w.readable, w.hungUp = err, nil, true, true
	w.link.wake()
	w.link.dev.kick()
}

func (w *socketWire) await(events epoll.Events) {
	if err := w.link.dev.rewatch(w.fd, events); err != nil {
		w.failOutput(err)
	}
}

// send returns how many bytes found room.
func send(v *socket.Vectors, fd int, parts [][]byte) (int, syscall.Errno) {
	race.Sending()
	n, errno := v.Send(fd, parts)
	if errno == unix.EAGAIN {
		return 0, 0
	}
	return n, errno
}
