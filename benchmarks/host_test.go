//go:build linux

package benchmarks

import (
	"math/rand/v2"
	"runtime"
	"time"
)

// These measure the host with no library in the way. Where its caches are shared with other machines,
// they say how much of a series' growth is its own.

// hostLoadTime is the nanoseconds of a load that depends on the one before, among 4 MiB of memory. That
// is about what 1,000 busy connections touch.
func hostLoadTime() float64 {
	type cacheLine struct {
		next uint32
		_    [60]byte
	}
	lines := make([]cacheLine, 4<<20/64)
	order := rand.Perm(len(lines))
	for i, at := range order {
		lines[at].next = uint32(order[(i+1)%len(order)])
	}
	var at uint32
	lap := func() {
		for range lines {
			at = lines[at].next
		}
	}
	defer func() { runtime.KeepAlive(at) }()
	return warmTime(lap, 2) / float64(len(lines))
}

// hostCopyTime is the nanoseconds that Go's copy takes for size bytes.
func hostCopyTime(size int) float64 {
	from, to := make([]byte, size), make([]byte, size)
	copy(from, to) // or every page of the source would be the same page of zeros
	return warmTime(func() { copy(to, from) }, min(max(256<<20/size, 2), 1<<16))
}

// warmTime is the mean nanoseconds of some calls of work, after one that is not timed.
func warmTime(work func(), calls int) float64 {
	work()
	began := time.Now()
	for range calls {
		work()
	}
	return float64(time.Since(began)) / float64(calls)
}
