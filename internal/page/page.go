// Package page knows the size of a page, and makes the system calls that work in whole pages.
//
// Tests play a kernel with larger pages than the host's by linking with
//
//	-X github.com/verbena-rdma/verbena/internal/page.played=65536
//
// Mappings then start on such a page, and a range that is not whole pages panics. That kernel would
// refuse the range or widen it over its neighbours, and a caller that only gives advice would not notice.
package page

import (
	"fmt"
	"os"
	"strconv"
	"unsafe"
)

var played string

// Size is the bytes in a page: a power of two, from 4 to 64 KiB. Only tests change it.
var Size = sizeFor(played)

func sizeFor(played string) int {
	if played == "" {
		return os.Getpagesize()
	}
	size, err := strconv.Atoi(played)
	if err != nil || size < os.Getpagesize() || size&(size-1) != 0 {
		panic(fmt.Sprintf("verbena: cannot play pages of %q bytes on pages of %d", played, os.Getpagesize()))
	}
	return size
}

// RoundUp rounds n up to whole pages.
func RoundUp(n int) int { return (n + Size - 1) &^ (Size - 1) }

// Within returns the whole pages that lie in memory, which may be none.
func Within(memory []byte) []byte {
	memory = memory[min(int(-address(memory)%uintptr(Size)), len(memory)):]
	return memory[:len(memory)&^(Size-1)]
}

func address(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }
