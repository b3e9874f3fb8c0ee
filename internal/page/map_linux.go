package page

import (
	"os"

	"golang.org/x/sys/unix"
)

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// MapPrivate maps size bytes of zeros, which is whole pages.
func MapPrivate(size int) ([]byte, error) {
	return mapRange(-1, 0, size, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// MapShared maps whole pages of a file, for reading and writing.
func MapShared(fd, offset, size int) ([]byte, error) {
	return mapRange(fd, offset, size, unix.MAP_SHARED)
}

func mapRange(fd, offset, size, flags int) ([]byte, error) {
	if played != "" {
		return mapPlayed(fd, offset, size, flags)
	}
	return unix.Mmap(fd, int64(offset), size, readWrite, flags)
}

// Unmap undoes MapPrivate or MapShared. It fails for nil.
func Unmap(mapping []byte) error {
	if played != "" {
		return unmapPlayed(mapping)
	}
	return unix.Munmap(mapping)
}

// Advise is madvise, for whole pages.
func Advise(pages []byte, advice int) error {
	if played != "" {
		requireWhole("madvise", address(pages), len(pages))
	}
	return os.NewSyscallError("madvise", unix.Madvise(pages, advice))
}
