//go:build linux && cgo

package ibverbs

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// blameMemlock replaces err if the memlock limit explains why wanted more bytes were refused.
func blameMemlock(err error, wanted uint64) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	refused := errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) && limit.Cur == 0
	if refused && pinnedBytes()+wanted > limit.Cur {
		return &driver.MemlockError{Limit: limit.Cur, Wanted: wanted}
	}
	return err
}

// pinnedBytes is what the process has been charged so far, or 0 if that is unknown.
func pinnedBytes() uint64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	var kib uint64
	_, _ = fmt.Sscan(rest, &kib)
	return kib << 10
}

// pageBytes is the charge for a range, which is made in whole pages.
func pageBytes(start, length uint64) uint64 {
	mask := uint64(os.Getpagesize() - 1)
	return (start&mask + length + mask) &^ mask
}

// queueBytes estimates the charge for a queue: hardware doubles it at worst, to reach a power of
// two, and adds a page for the doorbell.
func queueBytes(entries, entrySize int) uint64 {
	return pageBytes(0, 2*uint64(entries)*uint64(max(entrySize, 64))) + pageBytes(0, 1)
}
