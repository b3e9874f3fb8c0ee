package bench

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

// Usage is what a process has used so far, or the difference between two such readings.
type Usage struct {
	CPU      time.Duration
	Allocs   int64
	CCalls   int64
	Events   int64 // taken from completion channels
	AckCalls int64 // that acknowledged them
	Copied   int64 // bytes, by the library
}

func (u Usage) since(before Usage) Usage {
	return Usage{
		u.CPU - before.CPU, u.Allocs - before.Allocs, u.CCalls - before.CCalls,
		u.Events - before.Events, u.AckCalls - before.AckCalls, u.Copied - before.Copied,
	}
}

func readUsage(c carrier) Usage {
	u := c.usage()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	u.CPU, u.Allocs, u.CCalls = cpuTime(), int64(memory.Mallocs), runtime.NumCgoCall()
	return u
}

// A Footprint is what a process holds, or the difference between two such readings.
type Footprint struct {
	Memory     int64 // heap, stacks and pools
	Resident   int64 // with the soft device's queues
	Held       int64 // resident private memory, and the pages of shared mappings
	FDs        int64
	Goroutines int64
}

// Since gives the growth from an earlier reading.
func (f Footprint) Since(before Footprint) Footprint {
	return Footprint{
		f.Memory - before.Memory, f.Resident - before.Resident, f.Held - before.Held,
		f.FDs - before.FDs, f.Goroutines - before.Goroutines,
	}
}

func readFootprint(c carrier) (Footprint, error) {
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	f := Footprint{
		Memory:     int64(memory.HeapInuse+memory.StackInuse) + c.pooled(),
		Goroutines: int64(runtime.NumGoroutine()),
	}
	var err error
	if f.Resident, f.FDs, err = residentAndFDs(); err == nil {
		f.Held, err = heldMemory()
	}
	return f, err
}

// setProcs applies a job's GOMAXPROCS.
func setProcs(n int) (restore func()) {
	if n == 0 {
		return func() {}
	}
	before := runtime.GOMAXPROCS(n)
	return func() { runtime.GOMAXPROCS(before) }
}

// Occupy keeps every processor busy with a goroutine that never blocks, until stop is called.
func Occupy() (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		running.Go(func() {
			for !stopped.Load() {
				continue
			}
		})
	}
	return func() {
		stopped.Store(true)
		running.Wait()
	}
}
