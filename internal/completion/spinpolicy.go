package completion

import (
	"slices"
	"sync/atomic"
	"time"
)

// Waiting says how a queue's waiters wait.
type Waiting struct {
	// Spin is exactly how long a waiter polls before it parks; a negative value is never. Zero follows
	// the measured cost of waking, and backs off while spinning does not pay.
	Spin time.Duration
	// BusyPoll makes a waiter poll until it is done, or enough others have been woken.
	BusyPoll bool
}

// Spins reports whether a waiter may poll before it parks.
func (w Waiting) Spins() bool { return w.Spin >= 0 || w.BusyPoll }

func (w Waiting) adaptive() bool { return w.Spin == 0 && !w.BusyPoll }

// A wakeCost is how long it takes this host to wake a sleeping goroutine: the lateness of a timer that
// the reactor waits for, as it waits for completions. Only the reactor adds samples.
type wakeCost struct {
	estimate atomic.Int64 // a time.Duration
	least    atomic.Int64 // of all samples: the work of waking, without any wait for a processor
	staleAt  atomic.Int64 // on the clock
	samples  [wakeSamples]time.Duration
	taken    int
}

func (w *wakeCost) init() {
	for i := range w.samples {
		w.samples[i] = assumedWake
	}
	w.estimate.Store(int64(assumedWake))
	w.least.Store(int64(assumedWake))
}

func (w *wakeCost) add(lateness, now time.Duration) {
	if w.taken == 0 || int64(lateness) < w.least.Load() {
		w.least.Store(int64(min(lateness, maxSpin)))
	}
	w.samples[w.taken%wakeSamples] = lateness
	w.taken++
	sorted := w.samples
	slices.Sort(sorted[:])
	w.estimate.Store(int64(sorted[wakeSamples/2]))
	if w.taken >= wakeSamples {
		w.staleAt.Store(int64(now + wakeLifetime))
	}
}

func (w *wakeCost) stale(now time.Duration) bool { return int64(now) >= w.staleAt.Load() }

// spinLimit is how long a waiter polls before it gives up.
func (w *wakeCost) spinLimit() time.Duration {
	return min(max(longSpin*time.Duration(w.estimate.Load()), minSpin), maxSpin)
}

// breakEven is how long a spin may take for the processor time that sleeping and waking would have cost.
func (w *wakeCost) breakEven() time.Duration { return time.Duration(w.least.Load()) + parkCost }

// promptPark reports whether a park was so short that the peer may not have slept.
func (w *wakeCost) promptPark(length time.Duration) bool { return length <= w.spinLimit()*2/longSpin }

// A backOff keeps waiters from spinning while that costs more than it saves, as under a light load.
// Spins run up a debt, or pay it off. When it is too high, a run of waits skips spinning, and each such
// run is twice as long as the last.
//
// Two ends that have both fallen asleep also wait long, each for the other to wake. So after each run
// an end may spin a few times at a loss. Its answers then come at once, the other end finds that its
// parks are short and spins too, and both ends' waits are short again.
//
// Its fields are hints that waiters share without a lock.
type backOff struct {
	debt   atomic.Int64 // a time.Duration
	period atomic.Int32 // the length of the last run of skips
	skips  atomic.Int32 // that are left
	hinted atomic.Int64 // the length of the park that last ended a run in vain, or zero
}

// skip reports whether the next wait should not spin.
func (b *backOff) skip() bool {
	if b.skips.Load() <= 0 {
		return false
	}
	left := b.skips.Add(-1)
	if left == 0 {
		b.debt.Store(b.debt.Load() / 2)
		b.hinted.Store(0)
	}
	return left >= 0
}

// hint notes a park that was short, and has the next wait spin. After a hint that was wrong, only a
// park that is a third shorter counts, until a whole run has passed.
func (b *backOff) hint(park time.Duration) {
	if last := time.Duration(b.hinted.Load()); b.skips.Load() > 0 && (last == 0 || park < last*2/3) {
		b.hinted.Store(int64(park))
		b.skips.Store(0)
	}
}

// spun notes what a spin has lost, which is negative if it paid. The debt may reach two spins' limit.
func (b *backOff) spun(loss, limit time.Duration) {
	before := time.Duration(b.debt.Load())
	debt := min(max(before+loss, 0), 2*limit)
	if debt != before {
		b.debt.Store(int64(debt))
	}
	switch {
	case debt == 2*limit:
		period := min(2*b.period.Load()+1, maxSkips)
		b.period.Store(period)
		b.skips.Store(period)
	case debt == 0 && before != 0:
		b.period.Store(0)
		b.hinted.Store(0)
	}
}
