//go:build linux

package tcp

import (
	"math"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
)

// limits let a credit window grow as far as the kernel's own buffers do.
var limits = transport.Limits{LongFrames: true, Window: 4 << 20, Frames: math.MaxInt, Growth: 64 << 20}

// coalescing saves system calls, which cost microseconds whatever they write.
var coalescing = packet.Coalescing{Writes: 4, Within: 100 * time.Microsecond, Bytes: 60 << 10, DataFrames: true}

// A Link carries one connection's packets on a socket. The handshake takes it through these steps:
//
//	NewLink -> Start -> TakeSocket
type Link struct {
	packet.Link
	shard    *Shard
	token    uint64
	sendLock sync.Mutex
	writer   writer
	input    input

	// These change only under both the poll lock and the send lock.
	socket   *socket.Socket
	detached bool
}

// NewLink returns a link that has no socket yet. The writes of a stream never wait for later ones. The
// caller must call Start.
func (s *Shard) NewLink(stream bool) *Link {
	l := &Link{shard: s, token: s.lastToken.Add(1)}
	l.writer = writer{Outbox: &l.Outbox, link: l}
	l.Init(&s.Shard, &l.writer, &l.sendLock, limits, coalescing.Unless(stream))
	return l
}

// Start has the link call handler, which ends it with Abort.
func (l *Link) Start(handler transport.Handler) error {
	l.SetHandler(handler)
	return nil
}

// TakeSocket gives the link the handshake's connection, even if it fails.
func (l *Link) TakeSocket(conn net.Conn) error {
	taken, err := socket.Detach(conn)
	if err != nil {
		return err
	}
	kept, err := l.attach(taken)
	if !kept {
		return taken.Close()
	}
	return err
}

// attach keeps the socket unless the link has ended already. Its user will then learn why.
func (l *Link) attach(taken *socket.Socket) (kept bool, err error) {
	l.shard.Queue.Lock()
	defer l.shard.Queue.Unlock()
	l.sendLock.Lock()
	defer l.sendLock.Unlock()
	if l.detached {
		return false, nil
	}
	l.socket, l.writer.state = taken, flowing
	if err := l.shard.sockets.Add(taken.FD(), epoll.Readable, l.token); err != nil {
		return true, err
	}
	l.shard.links[l.token] = l
	return true, nil
}

// serve handles the socket's events under the poll lock, and reports whether a transfer is under way.
func (l *Link) serve(events epoll.Events) (busy bool) {
	if events&epoll.Writable != 0 {
		l.sendLock.Lock()
		l.writer.resume()
		l.sendLock.Unlock()
		busy = true
	}
	if events == epoll.Writable {
		return busy
	}
	more, errno, ended := l.shard.reader.read(l)
	if ended {
		l.stopReading()
		l.Abort(causeOf("recvmsg", errno))
	}
	return busy || more
}

// causeOf ranks the error of a call on the socket, which is zero for the end of its input.
func causeOf(call string, errno syscall.Errno) (transport.Certainty, error) {
	switch errno {
	case 0, syscall.EPIPE, syscall.ECONNRESET:
		return transport.Departed, transport.ErrPeerLost
	case syscall.EFAULT:
		return transport.Definite, os.NewSyscallError(call, errno)
	default:
		return transport.Departed, os.NewSyscallError(call, errno)
	}
}

// stopReading needs the poll lock.
func (l *Link) stopReading() {
	if l.shard.links[l.token] != nil {
		delete(l.shard.links, l.token)
		_ = l.shard.sockets.Remove(l.socket.FD()) // cannot fail for a member
	}
}

func (l *Link) detach() {
	s := l.shard
	s.Queue.Lock()
	defer s.Queue.Unlock()
	// After a write has failed, the peer's last frames may still wait in the socket.
	for left := limits.Window/pollBytes + 1; left > 0 && s.links[l.token] != nil; left-- {
		if more, _, _ := s.reader.read(l); !more {
			break
		}
	}
	s.Parser.Flush()
	l.stopReading()
	l.sendLock.Lock()
	defer l.sendLock.Unlock()
	l.detached = true
	l.writer.setState(noSocket)
}

func (l *Link) close() error {
	if l.socket == nil {
		return nil
	}
	return l.socket.Close()
}
