package page

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

func requireWhole(call string, start uintptr, size int) {
	if start%uintptr(Size) != 0 || size%Size != 0 {
		panic(fmt.Sprintf("verbena: %s of %d bytes at %#x, which is not whole pages of %d", call, size, start, Size))
	}
}

// mapPlayed reserves a page more than it needs, maps over the aligned part, and gives back the rest.
func mapPlayed(fd, offset, size, flags int) ([]byte, error) {
	requireWhole("mmap", uintptr(offset), size)
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size+Size), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	room := unsafe.Slice((*byte)(start), size+Size)
	lead := int(-address(room) % uintptr(Size))
	_, err = unix.MmapPtr(fd, int64(offset), unsafe.Pointer(&room[lead]), uintptr(size), readWrite, flags|unix.MAP_FIXED)
	if err != nil {
		return nil, errors.Join(err, unmapRange(room))
	}
	if lead > 0 {
		err = unmapRange(room[:lead])
	}
	return room[lead:][:size:size], errors.Join(err, unmapRange(room[lead+size:]))
}

func unmapPlayed(mapping []byte) error {
	requireWhole("munmap", address(mapping), len(mapping))
	return unmapRange(mapping)
}

func unmapRange(memory []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(memory)), uintptr(len(memory)))
}
