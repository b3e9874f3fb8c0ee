//go:build linux

package completion

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// costing returns a cost of waking that has been measured at d.
func costing(d time.Duration) *wakeCost {
	w := new(wakeCost)
	w.init()
	for range wakeSamples {
		w.add(d, 0)
	}
	return w
}

func TestTheSpinFollowsTheCostOfWakingWithinItsBounds(t *testing.T) {
	assert.Equal(t, minSpin, costing(time.Nanosecond).spinLimit())
	assert.Equal(t, longSpin*100*time.Microsecond, costing(100*time.Microsecond).spinLimit())
	assert.Equal(t, maxSpin, costing(time.Second).spinLimit())

	w := costing(100 * time.Microsecond)
	before := w.spinLimit()
	w.add(time.Second, 0)
	assert.Equal(t, before, w.spinLimit(), "one late timer moved it")
	assert.False(t, w.stale(wakeLifetime-1))
	assert.True(t, w.stale(wakeLifetime))
}

// parkOnce makes a wait that only parking ends.
func parkOnce(t *testing.T, r *rig) {
	var mu sync.Mutex
	var cond Cond
	mu.Lock()
	defer mu.Unlock()
	parks := r.Stats().Parks
	go func() {
		assert.Eventually(t, func() bool { return r.Stats().Parks > parks }, patience, 100*time.Microsecond)
		mu.Lock()
		defer mu.Unlock()
		cond.Broadcast()
	}()
	require.NoError(t, cond.Wait(testContext(t), r.Queue, &mu))
}

func TestASpinInVainHasTheCostOfWakingMeasured(t *testing.T) {
	r := newRigs(t, 1, Config{})[0]
	w := &r.channel.watchdog
	parkOnce(t, r)
	eventually(t, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		return w.wake.taken > 0
	})
}

// spinsAmong counts the waits that spin, if none of n is prompt.
func spinsAmong(b *backOff, n int, ended bool) (spins int) {
	for range n {
		if !b.skip() {
			spins++
			b.late(ended)
		}
	}
	return spins
}

func TestSpinningBacksOffWhileItDoesNotPay(t *testing.T) {
	var b backOff
	spinsAmong(&b, 10*maxSkips, false)
	assert.Equal(t, 4, spinsAmong(&b, 4*(maxSkips+1), false))

	b.prompt()
	assert.False(t, b.skip(), "a short wait did not end the back-off")

	r := newRigs(t, 1, Config{})[0]
	parkOnce(t, r)
	assert.NotZero(t, r.spinners.backOff.period.Load(), "a spin in vain was not counted")
}

func TestSlowAnswersAreSpunForInShortRuns(t *testing.T) {
	var b backOff
	spinsAmong(&b, 10*maxSkips, true)
	assert.Equal(t, 4*slowSpins, spinsAmong(&b, 4*(maxSkips+slowSpins), true))
}

// Each end's wait is its peer's time to wake, if that sleeps, and its own, if it does.
func TestTwoEndsThatBothSleepFindTheirWayBackToSpinning(t *testing.T) {
	for _, wake := range []time.Duration{10 * time.Microsecond, 80 * time.Microsecond, 300 * time.Microsecond} {
		cost, ends := costing(wake), new([2]backOff)
		spinsAmong(&ends[0], 10*maxSkips, false)
		spinsAmong(&ends[1], 10*maxSkips+100, false)
		peerSlept, sleeps := true, 0
		for turn := range 4 * maxSkips {
			b, wait := &ends[turn%2], wake/10
			if peerSlept {
				wait += wake
			}
			switch peerSlept = b.skip(); {
			case peerSlept && cost.prompt(wait+wake), !peerSlept && cost.prompt(wait):
				b.prompt()
			case !peerSlept:
				b.late(wait < cost.spinLimit())
			}
			if peerSlept && turn > 3*maxSkips {
				sleeps++
			}
		}
		assert.Zero(t, sleeps, "where waking takes %v", wake)
	}
}

func TestASpinThatIsSetNeverBacksOff(t *testing.T) {
	r := newRigs(t, 1, spinning(time.Microsecond))[0]
	for range 5 {
		parkOnce(t, r)
		require.True(t, r.shouldSpin())
	}
}

func TestASpinEndsHoweverOftenOthersPost(t *testing.T) {
	var s spinners
	clock, now := spin{limit: minSpin}, time.Duration(0)
	for ; now-clock.since < clock.limit; now += time.Microsecond {
		s.posted.Store(now-clock.since == minSpin-time.Microsecond)
		clock.restartIf(false, &s, now)
		require.Less(t, now, time.Second)
	}
	assert.Greater(t, now, maxRestarts*minSpin)
	assert.LessOrEqual(t, now, (1+maxRestarts)*minSpin)
}

func TestAWaitQueueServesInOrderAndWakesOnlyItsFirst(t *testing.T) {
	const waiters, cancelled = 50, 7
	r := newRigs(t, 1, sleeping)[0]
	var (
		mu            sync.Mutex
		queue         WaitQueue
		units, checks int
		all           sync.WaitGroup
	)
	served := make(chan int, waiters)
	impatient, cancel := context.WithCancel(testContext(t))
	for i := range waiters {
		ctx := testContext(t)
		if i == cancelled {
			ctx = impatient
		}
		all.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			if queue.Await(ctx, r.Queue, &mu, func() bool { checks++; return units > 0 }) == nil {
				units--
			}
			served <- i
		})
		eventually(t, func() bool { return r.Stats().Parks > uint64(i) })
	}
	cancel()
	require.Equal(t, cancelled, <-served)
	for i := range waiters {
		if i == cancelled {
			continue
		}
		mu.Lock()
		units++
		queue.Wake()
		mu.Unlock()
		require.Equal(t, i, <-served)
	}
	all.Wait()
	assert.True(t, queue.Empty())
	assert.LessOrEqual(t, checks, 2*waiters)
}
