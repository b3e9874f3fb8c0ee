//go:build linux

package tcp

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/race"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
)

const (
	// pollBytes is how much one poll reads from one socket.
	pollBytes = 1 << 20
	// Input passes through a buffer, unless directBytes or more of one payload are still to come. Beyond
	// such a payload a read takes only a head's worth, since the next payload is probably long too.
	bufferBytes = 64 << 10
	directBytes = 16 << 10
)

// An input is what a link keeps between reads. The poll lock guards it.
type input struct {
	partialHead []byte
	long        bool // the last payload was
}

// A reader reads all the sockets of a shard, so an idle link has no buffer. The poll lock guards it.
type reader struct {
	parser  *packet.Parser
	buffer  [bufferBytes]byte
	vectors socket.Vectors
}

// read feeds the parser until the socket is empty or has had its share. It reports whether more is
// expected at once, or else whether the input has ended, and with which error.
func (r *reader) read(l *Link) (more bool, errno syscall.Errno, ended bool) {
	in := &l.input
	for taken := 0; taken < pollBytes; {
		kept := copy(r.buffer[:], in.partialHead)
		direct, room := l.Rest(), r.buffer[kept:]
		if len(direct) >= directBytes {
			in.long = true
		}
		if in.long {
			room = room[:packet.MaxHead]
		} else {
			direct = nil
		}
		parts := [][]byte{direct, room}
		if len(direct) == 0 {
			parts = parts[1:]
		}
		n, errno := r.vectors.Receive(l.socket.FD(), parts)
		if errno != 0 || n == 0 {
			if errno == syscall.EAGAIN {
				return false, 0, false
			}
			return false, errno, true
		}
		race.Received()
		placed := min(n, len(direct))
		if placed > 0 {
			r.parser.Filled(&l.Link, placed)
		}
		if n > placed {
			data := r.buffer[:kept+n-placed]
			in.partialHead = append(in.partialHead[:0], data[len(data)-r.parser.Feed(&l.Link, data):]...)
			in.long = len(l.Rest()) >= directBytes
		}
		if n < len(direct)+len(room) {
			return len(l.Rest()) > 0, 0, false
		}
		taken += n
	}
	return true, 0, false
}
