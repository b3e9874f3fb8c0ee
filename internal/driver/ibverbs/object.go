//go:build linux

package ibverbs

// #include "call.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"syscall"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/verbena-rdma/verbena/internal/track"
)

// An object is something that the library made and must destroy.
type object struct {
	ptr     unsafe.Pointer // nil once destroyed
	kind    string
	destroy function
	item    *track.Item
}

func newObject(kind string, ptr unsafe.Pointer, destroy function) object {
	return object{ptr: ptr, kind: kind, destroy: destroy, item: track.Begin(kind)}
}

func (o *object) address() C.uintptr_t { return C.uintptr_t(uintptr(o.ptr)) }

func (o *object) Close() error {
	if o.ptr == nil {
		return fmt.Errorf("close %s: already closed: %w", o.kind, syscall.EINVAL)
	}
	result, errno := C.vb_act(o.destroy, o.ptr)
	// EIO means that the device was removed, and that the kernel has destroyed the object.
	if err := resultError(result, errno); err != nil && !errors.Is(err, syscall.EIO) {
		return fmt.Errorf("close %s: %w", o.kind, err)
	}
	o.ptr = nil
	o.item.End()
	return nil
}

func (o *object) busy(reason string) error {
	return fmt.Errorf("close %s: %s: %w", o.kind, reason, syscall.EBUSY)
}

// resultError reads a result that is 0, an error number of either sign, or -1 with errno set.
func resultError(result C.int, errno error) error {
	switch result {
	case 0:
		return nil
	case -1:
		return cause(errno)
	}
	return syscall.Errno(max(result, -result))
}

// cause is the reason for a failed call. Some providers fail on bad input without setting errno.
func cause(errno error) error {
	if errno == nil {
		return syscall.EINVAL
	}
	return errno
}

func failed(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", action, err)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// A bound is a size that the caller chose, with the range that the device allows.
type bound struct {
	name            string
	value, min, max int
}

// checkBounds names the size at fault, which a provider would not, before C's types truncate it.
func checkBounds(bounds ...bound) error {
	for _, b := range bounds {
		if limit := min(b.max, math.MaxInt32); b.value < b.min || b.value > limit {
			return invalid("%s is %d, and must be from %d to %d", b.name, b.value, b.min, limit)
		}
	}
	return nil
}

// swap32 converts between host and network order.
func swap32(value uint32) uint32 {
	if cpu.IsBigEndian {
		return value
	}
	return bits.ReverseBytes32(value)
}
