//go:build linux

package reactor_test

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/reactor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func start(t *testing.T) *reactor.Reactor {
	r, err := reactor.New()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close()) })
	return r
}

func watch(t *testing.T, r *reactor.Reactor, handle func(epoll.Bell) bool) (epoll.Bell, *reactor.Source) {
	bell, err := epoll.NewBell()
	require.NoError(t, err)
	source, err := r.Watch(int(bell), func() bool { return handle(bell) })
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(source.Close(), bell.Close())) })
	return bell, source
}

func await(t *testing.T, c <-chan struct{}) {
	t.Helper()
	select {
	case <-c:
	case <-time.After(30 * time.Second):
		require.FailNow(t, "the handler was not called")
	}
}

// passRounds returns once the reactor has been round twice more.
func passRounds(t *testing.T, r *reactor.Reactor) {
	turns := make(chan struct{}, 1)
	bell, _ := watch(t, r, func(b epoll.Bell) bool {
		b.Clear()
		turns <- struct{}{}
		return false
	})
	for range 2 {
		bell.Ring()
		await(t, turns)
	}
}

func TestASourceGetsTurnsWhileItIsReadableOrAsksForMore(t *testing.T) {
	r := start(t)
	var turns atomic.Int32
	done := make(chan struct{})
	bell, _ := watch(t, r, func(b epoll.Bell) bool {
		n := turns.Add(1)
		switch n {
		case 3:
			b.Clear()
		case 6:
			close(done)
		}
		return n >= 3 && n < 6
	})
	bell.Ring()
	await(t, done)
	passRounds(t, r)
	assert.EqualValues(t, 6, turns.Load())
}

func TestBusySourcesStarveNoOther(t *testing.T) {
	r := start(t)
	_, greedy := watch(t, r, func(epoll.Bell) bool { return true })
	greedy.Schedule()
	for range epoll.MaxReady + 10 {
		neverCleared, _ := watch(t, r, func(epoll.Bell) bool { return false })
		neverCleared.Ring()
	}
	passRounds(t, r)
}

func TestAPausedSourceGetsOnlyScheduledTurns(t *testing.T) {
	r := start(t)
	turns := make(chan struct{}, 8)
	bell, source := watch(t, r, func(b epoll.Bell) bool {
		b.Clear()
		turns <- struct{}{}
		return false
	})
	source.Pause()
	source.Schedule()
	await(t, turns)
	bell.Ring()
	passRounds(t, r)
	assert.Empty(t, turns)
	source.Resume()
	await(t, turns)
}

func TestClosingASourceWaitsForItsTurnAndEndsThem(t *testing.T) {
	r := start(t)
	var turns, running atomic.Int32
	entered := make(chan struct{})
	bell, source := watch(t, r, func(epoll.Bell) bool {
		running.Add(1)
		defer running.Add(-1)
		if turns.Add(1) == 1 {
			close(entered)
			time.Sleep(10 * time.Millisecond) // a slow turn, for Close to run into
		}
		return true
	})
	bell.Ring()
	await(t, entered)
	require.NoError(t, source.Close())
	assert.Zero(t, running.Load())
	before := turns.Load()
	source.Schedule()
	passRounds(t, r)
	assert.Equal(t, before, turns.Load())
}

func TestOnlyAReadyDescriptorCountsAsAWakeup(t *testing.T) {
	r := start(t)
	watch(t, r, func(epoll.Bell) bool { return false })
	passRounds(t, r)
	assert.EqualValues(t, 2, r.Wakeups())
}

func TestCloseIsSafeFromManyGoroutinesAndRefusesNewSources(t *testing.T) {
	r := start(t)
	_, err := r.Watch(-1, func() bool { return false })
	require.ErrorIs(t, err, syscall.EBADF)
	bell, source := watch(t, r, func(epoll.Bell) bool { return true })
	bell.Ring()
	var closers sync.WaitGroup
	for range 4 {
		closers.Go(func() { assert.NoError(t, r.Close()) })
		closers.Go(source.Pause)
	}
	closers.Wait()
	_, err = r.Watch(int(bell), func() bool { return false })
	require.ErrorIs(t, err, net.ErrClosed)
}
