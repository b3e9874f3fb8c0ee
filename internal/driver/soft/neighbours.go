//go:build linux

package soft

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

const (
	// A greeting is the magic, which ends in the version, then the dialler's GID and the rings' first
	// position. With it come the segment, the dialler's bell and the listener's bell.
	greetingMagic = "verbena1"
	greetingSize  = len(greetingMagic) + 16 + 4
	greetingFDs   = 3

	// The oldest is dropped beyond so many connections that have not greeted, and so many links that
	// nothing in this context uses.
	maxGreeting  = 64
	maxStrangers = 512

	acceptBatch = 64
	acceptRetry = 10 * time.Millisecond
	socketType  = unix.SOCK_SEQPACKET | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
)

// neighbours are the contexts on this host that there is a link to.
type neighbours struct {
	byGID    map[driver.GID][]*ringWire
	serial   uint64
	listener int
	greeting []int // accepted sockets, oldest first
}

func socketName(gid driver.GID) string { return fmt.Sprintf("@verbena/%x", gid[:]) }

func bindAbstract(name string) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		return -1, errors.Join(fmt.Errorf("bind %s: %w", name, err), unix.Close(fd))
	}
	return fd, nil
}

func (d *Device) listen() (err error) {
	n := &d.neighbours
	if n.listener, err = bindAbstract(socketName(d.gid)); err != nil {
		return err
	}
	if err := unix.Listen(n.listener, unix.SOMAXCONN); err != nil {
		return os.NewSyscallError("listen", err)
	}
	return d.watch(n.listener, epoll.Readable, func(epoll.Events) { d.accept() })
}

func checkUser(socket int) error {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	if own := os.Geteuid(); int(peer.Uid) != own {
		return fmt.Errorf("it belongs to user %d, and this process to user %d: %w", peer.Uid, own, syscall.EPERM)
	}
	return nil
}

// neighbour returns a link to the context with this GID, which the caller must release.
func (d *Device) neighbour(gid driver.GID) (*link, error) {
	for _, w := range d.neighbours.byGID[gid] {
		if w.acquire() {
			return &w.link, nil
		}
	}
	w := d.newRingWire(gid, usedByDialler)
	if err := w.dial(); err != nil {
		w.link.end(err)
		return nil, fmt.Errorf("link to GID %v: %w", gid, err)
	}
	w.link.users++
	w.link.wake()
	return &w.link, nil
}

// dial sets up the whole link and leaves it in the peer's backlog, so it waits for nothing.
func (w *ringWire) dial() (err error) {
	d := w.link.dev
	itself := w.link.gid == d.gid
	if w.bell, err = epoll.NewBell(); err != nil {
		return err
	}
	in := 0
	if w.peerBell = w.bell; !itself {
		in = 1
		if err := w.connect(); err != nil {
			return err
		}
		if w.peerBell, err = epoll.NewBell(); err != nil {
			return err
		}
	}
	memfd, err := newSegment()
	if err != nil {
		return err
	}
	defer unix.Close(memfd)
	start := uint32(d.model.CounterStart)
	if err := w.open(memfd, in, 0, start); err != nil {
		return err
	}
	control := controlOf(w.segment)
	control.users.Store(usedByDialler)
	for i := range control.rings {
		control.rings[i].consumed.Store(uint64(start))
	}
	if w.doze(); itself {
		return nil
	}
	rights := unix.UnixRights(memfd, int(w.bell), int(w.peerBell))
	if err := unix.Sendmsg(w.socket, greeting(d.gid, start), rights, nil, unix.MSG_NOSIGNAL); err != nil {
		return fmt.Errorf("greet it: %w: %w", err, syscall.ENETUNREACH)
	}
	return nil
}

func greeting(gid driver.GID, start uint32) []byte {
	return binary.LittleEndian.AppendUint32(append([]byte(greetingMagic), gid[:]...), start)
}

func (w *ringWire) connect() (err error) {
	if w.socket, err = unix.Socket(unix.AF_UNIX, socketType, 0); err != nil {
		return os.NewSyscallError("socket", err)
	}
	switch err := unix.Connect(w.socket, &unix.SockaddrUnix{Name: socketName(w.link.gid)}); {
	case errors.Is(err, unix.ECONNREFUSED):
		return fmt.Errorf("no context in this network namespace has it: %w", syscall.ENETUNREACH)
	case err != nil:
		return fmt.Errorf("connect: %w: %w", err, syscall.ENETUNREACH)
	}
	return checkUser(w.socket)
}

func (d *Device) accept() {
	n := &d.neighbours
	retry := time.Nanosecond
	for range acceptBatch {
		socket, _, err := unix.Accept4(n.listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if err != nil { // out of descriptors, most likely
			retry = acceptRetry
			break
		}
		if checkUser(socket) != nil || d.watch(socket, epoll.Readable, func(epoll.Events) { d.greet(socket) }) != nil {
			d.discard(socket)
			continue
		}
		n.greeting = append(n.greeting, socket)
		if d.greet(socket); len(n.greeting) > maxGreeting {
			d.discard(n.greeting[0])
			n.greeting = slices.Delete(n.greeting, 0, 1)
		}
	}
	d.timers.accept = d.now() + retry
	d.retime()
}

// greet turns an accepted socket into a link, or closes it, unless its greeting is still to come.
func (d *Device) greet(socket int) {
	var text [greetingSize + 1]byte
	rights := make([]byte, unix.CmsgSpace(4*greetingFDs))
	size, rightsSize, flags, _, err := unix.Recvmsg(socket, text[:], rights, unix.MSG_CMSG_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) {
		return
	}
	d.unwatch(socket)
	d.neighbours.greeting = slices.DeleteFunc(d.neighbours.greeting, func(fd int) bool { return fd == socket })
	var fds []int
	if err == nil {
		fds = passedFDs(rights[:rightsSize])
	}
	magic, rest := text[:len(greetingMagic)], text[len(greetingMagic):]
	gid := driver.GID(rest)
	if size != greetingSize || flags&unix.MSG_CTRUNC != 0 || string(magic) != greetingMagic || gid == d.gid ||
		len(fds) != greetingFDs || !soundSegment(fds[0]) || !soundBell(fds[1]) || !soundBell(fds[2]) {
		for _, fd := range append(fds, socket) {
			d.discard(fd)
		}
		return
	}

	defer unix.Close(fds[0])
	w := d.newRingWire(gid, usedByListener)
	w.socket, w.peerBell, w.bell = socket, epoll.Bell(fds[1]), epoll.Bell(fds[2])
	if err := w.open(fds[0], 0, 1, binary.LittleEndian.Uint32(rest[len(gid):])); err != nil {
		w.link.end(err)
		return
	}
	w.link.wake()
	w.socketReady(0)
	d.limitStrangers()
}

func passedFDs(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for i := range messages {
		if passed, err := unix.ParseUnixRights(&messages[i]); err == nil {
			fds = append(fds, passed...)
		}
	}
	return fds
}

func (d *Device) limitStrangers() {
	var strangers []*ringWire
	for _, rings := range d.neighbours.byGID {
		for _, w := range rings {
			if w.link.users == 0 {
				strangers = append(strangers, w)
			}
		}
	}
	if len(strangers) > maxStrangers {
		oldest := slices.MinFunc(strangers, func(a, b *ringWire) int { return cmp.Compare(a.serial, b.serial) })
		oldest.link.end(errUnused)
	}
}
