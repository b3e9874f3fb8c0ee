package verbenatest

import (
	"context"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"
)

const seedVariable = "VERBENA_TEST_SEED"

// Seed returns $VERBENA_TEST_SEED, or else a random number. If the test fails, it logs how to run
// with that seed again.
func Seed(t testing.TB) uint64 {
	t.Helper()
	seed := rand.Uint64()
	if text := os.Getenv(seedVariable); text != "" {
		var err error
		if seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("verbenatest: %s is %q: use a whole number, as a failed test prints it", seedVariable, text)
		}
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("verbenatest: repeat with %s=%d", seedVariable, seed)
		}
	})
	return seed
}

// Jitter delays completions, holds them and stalls the link at random, for up to 10 ms at a time.
// Connections survive that, so a service must give the same results as without it.
//
// The faults come from [Seed], which fixes their order and length but not how goroutines are
// scheduled. They go on until stop is called or the test ends, and each ends with [Faults.Heal].
func (f *Faults) Jitter(t testing.TB) (stop func()) {
	t.Helper()
	return f.injectAtRandom(t, harmless)
}

// Havoc is [Faults.Jitter] with every other fault too, so connections and dials fail. A service
// must report each failure or recover from it, and work again after stop.
func (f *Faults) Havoc(t testing.TB) (stop func()) {
	t.Helper()
	return f.injectAtRandom(t, len(randomFaults))
}

// randomFaults starts with the harmless ones. Each takes a random number.
var randomFaults = [...]func(f *Faults, n int){
	func(f *Faults, n int) { f.DelayCompletions(time.Duration(n%2000) * time.Microsecond) },
	func(f *Faults, _ int) { f.HoldCompletions() },
	func(f *Faults, _ int) { f.StallLink() },

	func(f *Faults, _ int) { f.CutLink() },
	func(f *Faults, _ int) { f.PortDown() },
	func(f *Faults, _ int) { f.RemoveDevice() },
	func(f *Faults, _ int) { f.BreakConns() },
	func(f *Faults, n int) { f.LimitMemlock(int64(n % (8 << 20))) },
	func(f *Faults, n int) { f.FailNth(AnyCall, 1+n%32) },
	func(f *Faults, n int) { f.FailNth(Call(n%len(softCalls)), 1) },
}

const (
	harmless     = 3
	longestFault = 10 * time.Millisecond
	longestCalm  = 20 * time.Millisecond
)

func (f *Faults) injectAtRandom(t testing.TB, kinds int) (stop func()) {
	t.Helper()
	random := rand.New(rand.NewPCG(Seed(t), 0))
	ctx, cancel := context.WithCancel(context.Background())
	pause := func(longest time.Duration) {
		select {
		case <-time.After(time.Duration(random.Int64N(int64(longest)))):
		case <-ctx.Done():
		}
	}
	var injector sync.WaitGroup
	injector.Go(func() {
		for ctx.Err() == nil {
			randomFaults[random.IntN(kinds)](f, random.Int())
			pause(longestFault)
			f.Heal()
			pause(longestCalm)
		}
	})
	stop = func() {
		cancel()
		injector.Wait()
	}
	t.Cleanup(stop)
	return stop
}
