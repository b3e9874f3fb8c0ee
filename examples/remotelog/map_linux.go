package main

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// mapFile maps a file, which it gives size bytes if it is new or empty.
func mapFile(path string, size int) (data []byte, unmap func() error, err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, nil, err
	}
	if info.Size() > 0 {
		size = int(info.Size())
	}
	if size <= tailSize {
		return nil, nil, errors.New("a log needs more than 8 bytes")
	}
	// Without its blocks, a write to the mapping could end in SIGBUS.
	if err := unix.Fallocate(int(file.Fd()), 0, 0, int64(size)); err != nil {
		return nil, nil, fmt.Errorf("reserve %d bytes for %s: %w", size, path, err)
	}
	if data, err = unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return nil, nil, fmt.Errorf("map %s: %w", path, err)
	}
	return data, func() error { return unix.Munmap(data) }, nil
}
