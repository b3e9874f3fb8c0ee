package mem

import (
	"fmt"
	"runtime/debug"
	"syscall"
)

// ErrFault is the error of an access to memory that has no page behind it.
var ErrFault = fmt.Errorf("the memory is not mapped, or lies beyond the end of its file: %w", syscall.EFAULT)

// Guard runs access, and returns ErrFault where a system call would, in place of a fatal signal.
func Guard(access func()) (err error) {
	defer func(before bool) {
		debug.SetPanicOnFault(before)
		if failure := recover(); failure != nil {
			if _, isFault := failure.(interface{ Addr() uintptr }); !isFault {
				panic(failure)
			}
			err = ErrFault
		}
	}(debug.SetPanicOnFault(true))
	access()
	return nil
}

// CheckMapped returns ErrFault if data is a mapping of a file that has been truncated.
func CheckMapped(data []byte) error {
	if len(data) == 0 {
		return nil
	}
	return Guard(func() { load(&data[len(data)-1]) })
}

// load is not inlined, so that the compiler keeps its access.
//
//go:noinline
func load(b *byte) byte { return *b }

// Check is CheckMapped for the user's own memory. Other memory cannot fail it.
func (v View) Check() error {
	if v.Block.chunk.region == nil {
		return nil
	}
	return CheckMapped(v.Data)
}
