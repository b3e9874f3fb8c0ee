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

// A waitModel is one end's policy, on a host where the measured cost of waking stays the same.
type waitModel struct {
	backOff
	cost *wakeCost
}

// wait waits for something that comes after a time, and reports whether it spun, and whether it slept.
func (m *waitModel) wait(after, wake time.Duration) (spun, slept bool) {
	limit := m.cost.spinLimit()
	switch {
	case m.skip():
		if m.cost.promptPark(after + wake) {
			m.hint(after + wake)
		}
		return false, true
	case after >= limit:
		m.spun(limit, limit)
		return true, true
	}
	m.spun(after-m.cost.breakEven(), limit)
	return true, false
}

// spinsAmong counts the spins among n waits, whose lengths repeat.
func (m *waitModel) spinsAmong(n int, lengths ...time.Duration) (spins int) {
	for i := range n {
		if spun, _ := m.wait(lengths[i%len(lengths)], 0); spun {
			spins++
		}
	}
	return spins
}

// slowToWake is a host that has once woken a thread in 10 µs, and now takes d.
func slowToWake(d time.Duration) *wakeCost {
	w := costing(10 * time.Microsecond)
	for range wakeSamples {
		w.add(d, 0)
	}
	return w
}

func TestSpinningBacksOffWhileItDoesNotPay(t *testing.T) {
	m := waitModel{cost: costing(20 * time.Microsecond)}
	m.spinsAmong(10*maxSkips, time.Second)
	assert.Equal(t, 4, m.spinsAmong(4*(maxSkips+1), time.Second))

	m.spinsAmong(2, time.Microsecond)
	assert.Equal(t, 100, m.spinsAmong(100, time.Microsecond), "short waits did not end the back-off")
	assert.Equal(t, 100, m.spinsAmong(100, time.Second, 0, 0, 0, 0), "spins that pay on the whole backed off")

	r := newRigs(t, 1, Config{})[0]
	parkOnce(t, r)
	assert.NotZero(t, r.spinners.backOff.debt.Load(), "a spin in vain was not counted")
}

func TestALightLoadSeldomSpinsHoweverSlowWakingIs(t *testing.T) {
	const µs, waits = time.Microsecond, 10 * maxSkips
	for _, wake := range []time.Duration{10 * µs, 50 * µs, 150 * µs} {
		m := waitModel{cost: slowToWake(wake)}
		lengths := []time.Duration{90 * µs, 80 * µs, 120 * µs, 5 * µs, 95 * µs}
		m.spinsAmong(100*waits, lengths...)
		assert.Less(t, m.spinsAmong(waits, lengths...), waits/10, "where waking takes %v", wake)
	}
}

// Each end's wait is its peer's time to wake, if that sleeps, and its own, if it does.
func TestTwoEndsThatBothSleepFindTheirWayBackToSpinning(t *testing.T) {
	for _, measured := range []time.Duration{10 * time.Microsecond, 80 * time.Microsecond, 300 * time.Microsecond} {
		for _, wake := range []time.Duration{measured / 2, measured, measured * 3 / 2} {
			ends := [2]waitModel{{cost: slowToWake(measured)}, {cost: slowToWake(measured)}}
			ends[0].spinsAmong(10*maxSkips, time.Second)
			ends[1].spinsAmong(10*maxSkips+100, time.Second)
			peerSlept, sleeps := true, 0
			for turn := range 6 * maxSkips {
				after := 2 * time.Microsecond
				if peerSlept {
					after += wake
				}
				if _, peerSlept = ends[turn%2].wait(after, wake); peerSlept && turn > 5*maxSkips {
					sleeps++
				}
			}
			assert.Zero(t, sleeps, "where waking takes %v, and was measured at %v", wake, measured)
		}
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
	assert.Greater(t, now, maxExcused)
	assert.LessOrEqual(t, now, maxExcused+minSpin)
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
