package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/verbena-rdma/verbena/channel"
)

// usage is what a process holds while it has no connection.
type usage struct {
	Conns, Buffers, Goroutines, Descriptors int
	Heap, Resident                          int64
}

func measure(ep *channel.Endpoint) (usage, error) {
	runtime.GC() // with the next one, it empties each sync.Pool
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	stats := ep.Stats()
	u := usage{Buffers: stats.BuffersInUse, Goroutines: runtime.NumGoroutine(), Heap: int64(memory.HeapAlloc)}
	for _, n := range stats.Conns {
		u.Conns += n
	}
	descriptors, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return u, err
	}
	u.Descriptors = len(descriptors)
	pages, err := os.ReadFile("/proc/self/statm")
	if err == nil {
		_, err = fmt.Sscan(string(pages), new(int64), &u.Resident)
	}
	u.Resident *= int64(os.Getpagesize())
	return u, err
}

// growth says what u holds beyond an earlier measurement, allowing for what a process makes once
// and late, such as a device, a thread or a pool's first chunk.
func (u usage) growth(earlier usage) error {
	return errors.Join(
		exceeds("connections", u.Conns, 0),
		exceeds("buffers in use", u.Buffers, 0),
		exceeds("goroutines", u.Goroutines, earlier.Goroutines+2),
		exceeds("descriptors", u.Descriptors, earlier.Descriptors+16),
		exceeds("bytes of heap", u.Heap, earlier.Heap+2<<20),
		exceeds("resident bytes", u.Resident, earlier.Resident+64<<20),
	)
}

func exceeds[T int | int64](what string, have, allowed T) error {
	if have > allowed {
		return fmt.Errorf("%d %s at rest, where %d are allowed", have, what, allowed)
	}
	return nil
}

func (u usage) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %d KiB of heap, %d MiB resident", u.Goroutines, u.Descriptors, u.Heap>>10, u.Resident>>20)
}
