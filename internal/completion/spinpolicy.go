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

func (w Waiting) spins() bool { return w.Spin >= 0 || w.BusyPoll }

func (w Waiting) adaptive() bool { return w.Spin == 0 && !w.BusyPoll }

// A wakeCost is how long it takes this host to wake a sleeping goroutine: the lateness of a timer that
// the reactor waits for, as it waits for completions. Only the reactor adds samples.
type wakeCost struct {
	estimate atomic.Int64 // a time.Duration
	staleAt  atomic.Int64 // on the clock
	samples  [wakeSamples]time.Duration
	taken    int
}

func (w *wakeCost) init() {
	for i := range w.samples {
		w.samples[i] = assumedWake
	}
	w.estimate.Store(int64(assumedWake))
}

func (w *wakeCost) add(lateness, now time.Duration) {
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

// promptSpin reports whether a spin of this length paid: whether it cost about what waking would have.
func (w *wakeCost) promptSpin(length time.Duration) bool {
	return length <= w.spinLimit()/longSpin+answerTime
}

// promptPark is the same for a park, which includes our own waking.
func (w *wakeCost) promptPark(length time.Duration) bool { return length <= w.spinLimit()*2/longSpin }

// A backOff keeps waiters from spinning while their waits are long, as under a light load.
//
// Two ends that have both fallen asleep also wait long, each for the other to wake. So after each run
// of skipped spins one end tries again. Its answers then come at once, the other end finds that its
// parks are short and spins too, and both ends' waits are short again.
//
// Its fields are hints that waiters share without a lock.
type backOff struct {
	slow   atomic.Int32 // spins in a row that were not prompt
	period atomic.Int32 // the length of the last run of skips
	skips  atomic.Int32 // that are left
	hinted atomic.Bool  // a short park has ended a run of skips, and no spin has borne that out
}

// skip reports whether the next wait should not spin.
func (b *backOff) skip() bool {
	if b.skips.Load() <= 0 {
		return false
	}
	left := b.skips.Add(-1)
	if left == 0 {
		b.hinted.Store(false)
	}
	return left >= 0
}

// hint notes a park that was short, and has the next wait spin. After a hint that was wrong, a whole
// run of skips passes before the next one counts.
func (b *backOff) hint() {
	if b.skips.Load() > 0 && !b.hinted.Load() {
		b.hinted.Store(true)
		b.skips.Store(0)
	}
}

// prompt notes a spin that paid.
func (b *backOff) prompt() {
	if b.slow.Load()|b.period.Load() != 0 {
		b.hinted.Store(false)
		b.slow.Store(0)
		b.period.Store(0)
		b.skips.Store(0)
	}
}

// late notes a spin that took long, and whether it did end the wait.
func (b *backOff) late(ended bool) {
	if ended && b.slow.Add(1) < slowSpins {
		return
	}
	period := b.period.Load()
	b.slow.Store(0)
	b.skips.Store(period)
	b.period.Store(min(2*period+1, maxSkips))
}
