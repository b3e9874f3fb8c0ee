//go:build linux

package completion

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/reactor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 30 * time.Second

// A NIC is a device that, like hardware, adds completions without being polled, and raises an
// event only for one that follows an arming.
type card struct {
	driver.Device
	bell epoll.Bell

	mu     sync.Mutex
	raised []uint32
	err    error // of reading events
}

type cardChannel card

type cardQueue struct {
	unserved atomic.Int32 // polls that it wants, with or without completions
	card     *card
	tag      uint32
	entries  []driver.WC
	armed    bool
	armErr   error
	// armedUnread counts the armings at which some NICs would have raised an event at once.
	armedUnread int
}

func (c *card) CreateCompChannel() (driver.CompChannel, error) { return (*cardChannel)(c), nil }

func (c *card) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	return &cardQueue{card: c, tag: config.Tag}, nil
}

func (c *cardChannel) FD() int      { return int(c.bell) }
func (c *cardChannel) Close() error { return c.bell.Close() }

func (c *cardChannel) Events(tags []uint32) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := copy(tags, c.raised)
	if c.raised = c.raised[n:]; len(c.raised) == 0 && c.err == nil {
		c.bell.Clear()
	}
	return n, c.err
}

func (q *cardQueue) Entries() int { return 4096 }
func (q *cardQueue) Ack(int)      {}
func (q *cardQueue) Close() error { return nil }

func (q *cardQueue) Arm(bool) error {
	q.card.mu.Lock()
	defer q.card.mu.Unlock()
	q.armed = true
	if len(q.entries) > 0 {
		q.armedUnread++
	}
	return q.armErr
}

func (q *cardQueue) Poll(wc []driver.WC) (int, bool, error) {
	q.card.mu.Lock()
	defer q.card.mu.Unlock()
	n := copy(wc, q.entries)
	q.entries = q.entries[n:]
	return n, q.unserved.Load() > 0 && q.unserved.Add(-1) > 0, nil
}

// A rig is a queue whose sink resolves futures by the ID of a completion.
type rig struct {
	*Queue
	hardware *cardQueue
	futures  sync.Map
	failed   chan error
}

func (r *rig) Fail(err error) { r.failed <- err }

func (r *rig) Complete(completions []driver.WC) {
	for _, wc := range completions {
		if f, ok := r.futures.LoadAndDelete(wc.ID); ok {
			f.(Future).Resolve(wc, nil)
		}
	}
}

func (r *rig) expect(id uint64) Future {
	f := r.NewFuture()
	r.futures.Store(id, f)
	return f
}

func (r *rig) complete(ids ...uint64) {
	q := r.hardware
	q.card.mu.Lock()
	defer q.card.mu.Unlock()
	for _, id := range ids {
		q.entries = append(q.entries, driver.WC{ID: id})
	}
	if q.armed {
		q.armed, q.card.raised = false, append(q.card.raised, q.tag)
		q.card.bell.Ring()
	}
}

var sleeping = spinning(-1)

func spinning(d time.Duration) Config { return Config{Waiting: Waiting{Spin: d}} }

// newRigs makes queues on one channel.
func newRigs(t *testing.T, count int, config Config) []*rig {
	r, err := reactor.New()
	require.NoError(t, err)
	bell, err := epoll.NewBell()
	require.NoError(t, err)
	channel, err := NewChannel(&card{bell: bell}, r)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(channel.Close(), r.Close())) })
	rigs := make([]*rig, count)
	for i := range rigs {
		r := &rig{failed: make(chan error, 2)}
		r.Queue, err = channel.NewQueue(config, r)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, r.Close()) })
		r.hardware, rigs[i] = r.CQ().(*cardQueue), r
	}
	return rigs
}

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, 100*time.Microsecond)
}

func TestNoWakeUpIsLostWhateverTheWaitersDo(t *testing.T) {
	for name, config := range map[string]Config{
		"sleeping": sleeping, "short spin": spinning(time.Microsecond), "default": {}, "busy": {Waiting: Waiting{BusyPoll: true}},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, rigs := testContext(t), newRigs(t, 2, config)
			var all sync.WaitGroup
			for waiter := range uint64(24) {
				all.Go(func() {
					r := rigs[waiter%2]
					for i := range uint64(300) {
						id := waiter<<32 | i
						f := r.expect(id)
						all.Go(func() { r.complete(id) })
						disturb(ctx, f, i)
						result, err := f.Wait(ctx)
						if !assert.NoError(t, errors.Join(err, ctx.Err())) || !assert.Equal(t, id, result.WC.ID) {
							return
						}
					}
				})
			}
			all.Wait()
		})
	}
}

// disturb looks at a future in one of the ways that do not consume it.
func disturb(ctx context.Context, f Future, way uint64) {
	switch way % 5 {
	case 1:
		f.Ready()
	case 2:
		select {
		case <-f.Done():
		case <-ctx.Done():
		}
	}
}

func TestAQueueIsAttendedAfterItsPollersLeave(t *testing.T) {
	r := newRigs(t, 1, spinning(time.Second))[0]
	for id := range uint64(3 * deferralStreak) {
		f := r.expect(id)
		r.complete(id)
		_, err := f.Wait(testContext(t))
		require.NoError(t, err)
	}
	for total := uint64(3*deferralStreak + 1); total < 3*deferralStreak+4; total++ {
		r.complete(1000)
		eventually(t, func() bool { return r.Stats().Completions == total })
	}
}

func TestABacklogIsDrainedWithNoFurtherEventOnEveryQueue(t *testing.T) {
	const backlog = 3*turnPolls*PollBatch + 1
	rigs := newRigs(t, 40, sleeping)
	for _, r := range rigs {
		r.complete(make([]uint64, backlog)...)
	}
	for _, r := range rigs {
		eventually(t, func() bool { return r.Stats().Completions == backlog })
		assert.EqualValues(t, 1, r.Stats().Events)
	}
}

func TestDrainTakesTheBacklogAndLeavesEndlessTraffic(t *testing.T) {
	const backlog = 8192 // more than the device's size suggests
	r := newRigs(t, 1, Config{Waiting: sleeping.Waiting, Backlog: func() int { return backlog }})[0]
	r.spinners.count.Add(1) // keeps the reactor away
	r.complete(make([]uint64, 2*backlog)...)
	r.Drain()
	assert.GreaterOrEqual(t, r.Stats().Completions, uint64(backlog))
	assert.Less(t, r.Stats().Completions, uint64(2*backlog))
}

func TestADeviceThatIsBusyIsPolledAgainWithNoEvent(t *testing.T) {
	r := newRigs(t, 1, sleeping)[0]
	r.hardware.unserved.Store(3 * turnPolls)
	r.complete(1)
	eventually(t, func() bool { return r.hardware.unserved.Load() == 0 })
	assert.EqualValues(t, 1, r.Stats().Events)
}

func TestAWaiterThatGivesUpHandsTheDescriptorBack(t *testing.T) {
	r := newRigs(t, 1, sleeping)[0]
	for round := range uint64(3) {
		ctx, cancel := context.WithCancel(t.Context())
		f, interrupted := r.expect(round), make(chan error)
		go func() {
			_, err := f.Wait(ctx)
			interrupted <- err
		}()
		eventually(t, func() bool { return r.Stats().Parks > round })
		cancel()
		require.ErrorIs(t, <-interrupted, context.Canceled)
		f.Discard()
		r.complete(round)
		eventually(t, func() bool { return r.Stats().Completions > round })
	}
}

func TestAnEventDrainsTheQueueBeforeItIsArmedAgain(t *testing.T) {
	r := newRigs(t, 1, sleeping)[0]
	for total := uint64(2); total < 20; total += 2 {
		r.complete(1, 2)
		eventually(t, func() bool { s := r.Stats(); return s.Completions == total && s.Arms == s.Events })
	}
	r.hardware.card.mu.Lock()
	defer r.hardware.card.mu.Unlock()
	assert.Zero(t, r.hardware.armedUnread)
}

func TestAQueueThatItsPollerLeftIsArmedWhileAnotherIsPolled(t *testing.T) {
	rigs := newRigs(t, 2, spinning(time.Second))
	left, busy := rigs[0], rigs[1]
	for _, r := range rigs {
		r.Poll() // defers arming
		r.complete(1)
		eventually(t, func() bool { r.Poll(); return r.Stats().Events == 1 })
	}
	left.complete(2)
	for ctx := testContext(t); left.Stats().Completions < 2; busy.Poll() {
		require.NoError(t, ctx.Err())
	}
}

func TestTheSinkIsToldOnceOfAFailure(t *testing.T) {
	for _, breakIt := range []func(*cardQueue){
		func(q *cardQueue) { q.armErr = syscall.EIO },
		func(q *cardQueue) { q.card.err = syscall.EIO },
	} {
		r := newRigs(t, 1, sleeping)[0]
		r.hardware.card.mu.Lock()
		breakIt(r.hardware)
		r.hardware.card.mu.Unlock()
		r.complete(1)
		eventually(t, func() bool { return len(r.failed) > 0 })
		require.ErrorIs(t, <-r.failed, syscall.EIO)
		r.complete(2)
		r.Drain()
		r.Attend()
		assert.Empty(t, r.failed)
	}
}

func TestCallbacksKeepTheirOrderAndAFutureResolvesOnce(t *testing.T) {
	r := newRigs(t, 1, sleeping)[0]
	var want []uint64
	got := make(chan uint64, 500)
	for id := range uint64(cap(got)) {
		r.expect(id).Then(nil, func(result Result) { got <- result.WC.ID })
		want = append(want, id)
	}
	r.complete(want...)
	eventually(t, func() bool { return len(got) == cap(got) })
	for _, id := range want {
		require.Equal(t, id, <-got)
	}
	assert.Zero(t, r.sleepers.Load())

	f := r.NewFuture()
	f.Resolve(driver.WC{}, nil)
	for _, between := range []func(){func() {}, f.Discard} {
		between()
		assert.PanicsWithValue(t, "verbena: a Future was resolved twice", func() { f.Resolve(driver.WC{}, nil) })
	}
}
