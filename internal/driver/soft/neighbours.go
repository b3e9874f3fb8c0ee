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
	"github.com/verbena-rdma/verbena/internal/userns"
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
	return admitUser(peer, os.Geteuid(), func() bool { return userns.Inside(true) })
}

// overflowUser is the id that the kernel gives to every user that a namespace does not map.
const overflowUser = 65534

func admitUser(peer *unix.Ucred, own int, inUserNamespace func() bool) error {
	switch {
	case int(peer.Uid) != own:
		return fmt.Errorf("it belongs to user %d, and this process to user %d: %w", peer.Uid, own, syscall.EPERM)
	case own == overflowUser && int(peer.Pid) != os.Getpid() && inUserNamespace():
		return fmt.Errorf("user %d stands for any user outside this user namespace; run as another: %w", own, syscall.EPERM)
	}
	return nil
}

// neighbour returns a link to the context with this GID, which the caller must release.
func (d *Device) neighbour(gid driver.GID) (*link, error) {
	if l := d.acquireRing(gid, nil); l != nil {
		return l, nil
	}
	if d.sleepers > 0 {
		defer d.askForDoorbells() // of the new rings, which no poll may be about to visit
	}
	w := d.newRingWire(gid, usedByDialler)
	w.link.users++
	memfd, err := w.build()
	if memfd >= 0 {
		defer unix.Close(memfd)
	}
	if err == nil && gid != d.gid {
		// Building takes long enough for the peer to have dialled meanwhile, as it often does.
		d.accept()
		if l := d.acquireRing(gid, w); l != nil {
			w.link.end(errUnused)
			return l, nil
		}
		err = w.dial(memfd)
	}
	if err != nil {
		w.link.end(err)
		return nil, fmt.Errorf("link to GID %v: %w", gid, err)
	}
	w.link.wake()
	return &w.link, nil
}

func (d *Device) acquireRing(gid driver.GID, except *ringWire) *link {
	for _, w := range d.neighbours.byGID[gid] {
		if w != except && w.acquire() {
			return &w.link
		}
	}
	return nil
}

// dial leaves the whole link in the peer's backlog, so it waits for nothing.
func (w *ringWire) dial(memfd int) (err error) {
	text, rights := greeting(w.link.dev.gid, w.out.position), unix.UnixRights(memfd, int(w.bell), int(w.peerBell))
	if w.socket, err = unix.Socket(unix.AF_UNIX, socketType, 0); err != nil {
		return os.NewSyscallError("socket", err)
	}
	switch err := unix.Connect(w.socket, &unix.SockaddrUnix{Name: socketName(w.link.gid)}); {
	case errors.Is(err, unix.ECONNREFUSED):
		return fmt.Errorf("no context in this network namespace has it: %w", syscall.ENETUNREACH)
	case err != nil:
		return fmt.Errorf("connect: %w: %w", err, syscall.ENETUNREACH)
	}
	if err := checkUser(w.socket); err != nil {
		return err
	}
	if err := unix.Sendmsg(w.socket, text, rights, nil, unix.MSG_NOSIGNAL); err != nil {
		return fmt.Errorf("greet it: %w: %w", err, syscall.ENETUNREACH)
	}
	return w.watchSocket()
}

func greeting(gid driver.GID, start uint32) []byte {
	return binary.LittleEndian.AppendUint32(append([]byte(greetingMagic), gid[:]...), start)
}

func (d *Device) accept() {
	n := &d.neighbours
	if n.listener < 0 {
		return
	}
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
	if err = w.open(fds[0], 0, 1, binary.LittleEndian.Uint32(rest[len(gid):])); err == nil {
		err = w.watchSocket()
	}
	if err != nil {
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
