//go:build linux

package shm

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/page"
)

// A segment is a sealed memfd. A page of it costs memory only once it is touched.
//
//	control | ring 0 | ring 1 | arena 0 | arena 1
//
// Side 0 is the client. Each side writes the ring of its number, and lends from the arena of its number.
// Processes of different users have no arenas.
const (
	// partAlign is a multiple of every page size.
	partAlign = 64 << 10
	ringSize  = 512 << 10
	ringsEnd  = partAlign + 2*ringSize
	// An arena is its table of returned loans, and then arenaSpan bytes to lend.
	arenaSpan = 256 << 20
	arenaSize = partAlign + arenaSpan

	segmentSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
)

// A side is the client's or the server's.
type side int

const (
	clientSide side = iota
	serverSide
)

// A ringControl is what the two ends of a ring tell each other. Each word has cache lines of its own.
type ringControl struct {
	// tail is how far the reader has got, or less.
	tail atomic.Uint32
	_    [124]byte
	// asleep says that the ring's reader wants the doorbell. Whoever rings it clears the word.
	asleep atomic.Uint32
	_      [124]byte
	// wantsRoom says that the writer has more to write.
	wantsRoom atomic.Uint32
	_         [124]byte
	// keeps is stored by the writer before it hangs up, so it stays zero if that process dies.
	keeps atomic.Uint32
	_     [124]byte
}

// What a side that has hung up still uses of a segment.
const (
	keepsItsArena uint32 = 1 << iota
	keepsLoans
)

// A segment is the mappings of one side.
type segment struct {
	inode        uint64
	rings        []byte // with the control page
	ours, theirs []byte // the arenas, or nil
}

func segmentSize(arenas bool) int64 {
	if arenas {
		return ringsEnd + 2*arenaSize
	}
	return ringsEnd
}

// createSegment returns the descriptor of a new segment.
func createSegment(arenas bool) (int, error) {
	fd, err := unix.MemfdCreate("verbena", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = unix.Ftruncate(fd, segmentSize(arenas)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, segmentSeals)
	}
	if err != nil {
		return -1, errors.Join(fmt.Errorf("reserve %d bytes of shared memory: %w", segmentSize(arenas), err), unix.Close(fd))
	}
	return fd, nil
}

// checkSegment says whether a peer's descriptor is what createSegment makes. Any other file could shrink
// under our mapping, or block a fault. It must also be the visitor's own, and not passed on for another user.
func checkSegment(fd int, arenas bool, visitor uint32) error {
	var file unix.Stat_t
	var system unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&segmentSeals != segmentSeals || unix.Fstatfs(fd, &system) != nil || system.Type != unix.TMPFS_MAGIC ||
		unix.Fstat(fd, &file) != nil || file.Size != segmentSize(arenas) {
		return errors.New("the client's shared memory is not a sealed memfd of the right size")
	}
	if file.Uid != visitor {
		return errors.New("the client's shared memory came by way of another user")
	}
	return nil
}

func mapSegment(fd int, us side, arenas bool) (s segment, err error) {
	var file unix.Stat_t
	err = unix.Fstat(fd, &file)
	s.inode = file.Ino
	mapPart := func(offset, size int) (part []byte) {
		if err == nil {
			part, err = page.MapShared(fd, offset, size)
		}
		return part
	}
	if s.rings = mapPart(0, ringsEnd); arenas {
		s.ours, s.theirs = mapPart(ringsEnd+int(us)*arenaSize, arenaSize), mapPart(ringsEnd+int(1-us)*arenaSize, arenaSize)
	}
	if err != nil {
		s.unmap()
		return segment{}, fmt.Errorf("map shared memory: %w", err)
	}
	for _, arena := range [...][]byte{s.ours, s.theirs} {
		_ = page.Advise(arena, unix.MADV_DONTDUMP) // a core dump would fill in every page
	}
	return s, nil
}

func (s segment) unmap() {
	for _, part := range [...][]byte{s.rings, s.ours, s.theirs} {
		unmap(part)
	}
}

// unmap does nothing for nil, which is its only way to fail.
func unmap(mapping []byte) { _ = page.Unmap(mapping) }

// freePages gives the pages of a range back to the system, for both sides. They then read as zeros.
func freePages(part []byte) error { return page.Advise(part, unix.MADV_REMOVE) }

// ringOf returns the ring that a side writes.
func (s segment) ringOf(writer side) ring {
	controls := (*[2]ringControl)(unsafe.Pointer(&s.rings[0]))
	return ring{control: &controls[writer], data: (*[ringSize]byte)(s.rings[partAlign+int(writer)*ringSize:])}
}
