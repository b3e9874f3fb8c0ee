//go:build linux

package shm

import (
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/socket"
)

// A doorbell is a byte on the socket that the segment came by. That socket's end tells that the peer has gone.
type doorbell struct {
	socket   int
	file     *os.File       // owns the socket after joinNetpoller
	asleep   *atomic.Uint32 // the peer's
	stranger bool           // the peer is another user
}

// joinNetpoller has a ring wake Go's poller directly, although nobody reads the socket through that. The
// kernel's hint to wake on the waker's core does not pass through nested epoll sets. That hint is for
// processes that never spin: two that spin had better not share a core.
func (b *doorbell) joinNetpoller() { b.file = os.NewFile(uintptr(b.socket), "verbena doorbell") }

// ring wakes the peer, if it has asked for that.
func (b *doorbell) ring() {
	if b.asleep.Load() != 0 && b.asleep.Swap(0) != 0 {
		var bell [1]byte
		// A socket that is full has been rung already, and the poller finds one that is closed.
		_, _ = socket.Send(b.socket, bell[:])
	}
}

// answer takes the peer's rings off the socket, and reports whether it is still open. A stranger's ring that
// carries a descriptor counts as the end, since reading it would close that here; see disposal.
func (b *doorbell) answer() (open bool) {
	var room [16]byte
	bells := room[:]
	if b.stranger {
		n, hasFiles, errno := socket.Peek(b.socket, bells)
		if errno != 0 || n == 0 || hasFiles {
			return errno == syscall.EAGAIN
		}
		bells = bells[:n]
	}
	n, errno := socket.Receive(b.socket, bells)
	return errno == syscall.EAGAIN || errno == 0 && n > 0
}

// closed reports whether either end has hung up, without taking a ring.
func (b *doorbell) closed() bool {
	socket := []unix.PollFd{{Fd: int32(b.socket), Events: unix.POLLRDHUP}}
	n, _ := unix.Poll(socket, 0) // an interruption finds nothing
	return n > 0
}

func (b *doorbell) hangUp() { _ = unix.Shutdown(b.socket, unix.SHUT_RDWR) } // the peer may have done so

// close ignores errors, since nothing that was written can be lost.
func (b *doorbell) close() {
	if b.file != nil {
		_ = b.file.Close()
	} else {
		_ = unix.Close(b.socket)
	}
}
