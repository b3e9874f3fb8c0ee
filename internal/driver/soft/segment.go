//go:build linux

package soft

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

const segmentSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

var errUnused = errors.New("neither side uses the link")

// newSegment returns a sealed memfd whose pages all exist, so that no access to it can fault.
func newSegment() (int, error) {
	fd, err := unix.MemfdCreate("verbena", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(fd, 0, 0, segmentSize)
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, segmentSeals)
	}
	if err != nil {
		return -1, errors.Join(fmt.Errorf("reserve %d bytes of shared memory: %w", segmentSize, err), unix.Close(fd))
	}
	return fd, nil
}

// soundSegment reports whether a peer's descriptor is what newSegment makes.
func soundSegment(fd int) bool {
	var file unix.Stat_t
	var system unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && seals&segmentSeals == segmentSeals &&
		unix.Fstatfs(fd, &system) == nil && system.Type == unix.TMPFS_MAGIC &&
		unix.Fstat(fd, &file) == nil && file.Size == segmentSize && file.Blocks*512 >= segmentSize
}

// soundBell reports whether a peer's descriptor can be rung without blocking or reaching a file.
func soundBell(fd int) bool {
	var system unix.Statfs_t
	return unix.Fstatfs(fd, &system) == nil && system.Type == unix.ANON_INODE_FS_MAGIC &&
		unix.SetNonblock(fd, true) == nil
}

// newRingWire makes a link that holds nothing yet. The caller fills it, and ends it on any failure.
func (d *Device) newRingWire(gid driver.GID, usedBit uint64) *ringWire {
	n := &d.neighbours
	n.serial++
	w := &ringWire{socket: -1, bell: -1, peerBell: -1, usedBit: usedBit, serial: n.serial}
	w.link = link{dev: d, wire: w, step: ringStep, gid: gid}
	if n.byGID == nil {
		n.byGID = make(map[driver.GID][]*ringWire)
	}
	// Of two rings, both sides prefer the one that the lower GID dialled, so the other falls out of use.
	if lower := slices.Compare(d.gid[:], gid[:]) < 0; lower == (usedBit == usedByDialler) {
		n.byGID[gid] = slices.Insert(n.byGID[gid], 0, w)
	} else {
		n.byGID[gid] = append(n.byGID[gid], w)
	}
	return w
}

// open maps the segment and starts to watch the bell.
func (w *ringWire) open(memfd, in, out int, start uint32) (err error) {
	d := w.link.dev
	w.segment, err = unix.Mmap(memfd, 0, segmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	w.in, w.out = ringOf(w.segment, in, start), ringOf(w.segment, out, start)
	return d.watch(int(w.bell), epoll.Readable, func(epoll.Events) { w.link.wake() })
}

// build makes the dialler's segment and bells. The caller closes memfd, unless it is negative.
func (w *ringWire) build() (memfd int, err error) {
	d := w.link.dev
	if w.bell, err = epoll.NewBell(); err != nil {
		return -1, err
	}
	in := 0 // a context's link to itself reads what it writes
	if w.peerBell = w.bell; w.link.gid != d.gid {
		in = 1
		if w.peerBell, err = epoll.NewBell(); err != nil {
			return -1, err
		}
	}
	if memfd, err = newSegment(); err != nil {
		return -1, err
	}
	start := uint32(d.model.CounterStart)
	if err := w.open(memfd, in, 0, start); err != nil {
		return memfd, err
	}
	control := controlOf(w.segment)
	control.users.Store(usedByDialler)
	for i := range control.rings {
		control.rings[i].consumed.Store(uint64(start))
	}
	w.doze()
	return memfd, nil
}

func (w *ringWire) watchSocket() error {
	return w.link.dev.watch(w.socket, epoll.Readable|epoll.PeerClosed, w.socketReady)
}

// twinHasInput reports whether the peer left something on another ring, which it dialled as we
// dialled this one. That must be delivered before the queue pairs fail.
func (w *ringWire) twinHasInput() bool {
	d := w.link.dev
	d.accept()
	for _, twin := range d.neighbours.byGID[w.link.gid] {
		if twin != w && twin.arrived() {
			twin.link.wake()
			return true
		}
	}
	return false
}

// socketReady ends the link, since nothing follows the greeting but the end of the connection.
func (w *ringWire) socketReady(epoll.Events) {
	var b [1]byte
	if _, err := unix.Read(w.socket, b[:]); !errors.Is(err, unix.EAGAIN) {
		w.hangUp(io.EOF)
	}
}

// acquire adds a local user, unless the link is ending.
func (w *ringWire) acquire() bool {
	if w.ending != nil || w.link.users == 0 && controlOf(w.segment).users.Or(w.usedBit)&retired != 0 {
		return false
	}
	w.link.users++
	return true
}

// unused retires the link if the peer does not use it either. One shared word decides, so a link
// never ends under a queue pair that the peer is just connecting.
func (w *ringWire) unused() {
	users := &controlOf(w.segment).users
	if users.And(^w.usedBit); !users.CompareAndSwap(0, retired) {
		return
	}
	if w.arrived() {
		w.hangUp(errUnused)
		w.link.dev.kick()
	} else {
		w.link.end(errUnused)
	}
}

func (w *ringWire) close() {
	d, gid := w.link.dev, w.link.gid
	if w.socket >= 0 {
		_ = unix.Shutdown(w.socket, unix.SHUT_RDWR) // a child between fork and exec holds it open
		d.discard(w.socket)
	}
	if w.bell >= 0 {
		d.discard(int(w.bell))
	}
	if w.peerBell >= 0 && w.peerBell != w.bell {
		d.discard(int(w.peerBell))
	}
	if w.segment != nil {
		_ = unix.Munmap(w.segment) // fails only for memory that is not mapped
	}
	w.segment, w.in, w.out = nil, ring{}, ring{}
	byGID := d.neighbours.byGID
	if byGID[gid] = slices.DeleteFunc(byGID[gid], func(other *ringWire) bool { return other == w }); len(byGID[gid]) == 0 {
		delete(byGID, gid)
	}
}
