//go:build linux

package mem

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/reactor"
)

// An allocator is a Pool or a SharedRing.
type allocator interface {
	Get(ctx context.Context, n int) (*Block, error)
	TryGet(n int) (*Block, error)
	Stats() PoolStats
	Close() error
}

func eachAllocator(t *testing.T, size int, test func(*testing.T, allocator)) {
	for name, a := range map[string]allocator{
		"pool": NewPool(PoolConfig{Limit: size}), "ring": NewSharedRing(newRing(t, size)),
	} {
		t.Run(name, func(t *testing.T) {
			test(t, a)
			require.NoError(t, a.Close())
			assert.Zero(t, a.Stats().Mapped)
		})
	}
}

func mustGet(t *testing.T, a allocator, n int) *Block {
	t.Helper()
	b, err := a.TryGet(n)
	require.NoError(t, err)
	return b
}

type outcome struct {
	block *Block
	err   error
}

// startGet returns once a Get has ended or is waiting. It is called in a synctest bubble.
func startGet(ctx context.Context, a allocator, n int) *outcome {
	result := new(outcome)
	go func() { result.block, result.err = a.Get(ctx, n) }()
	synctest.Wait()
	return result
}

func TestWaitersAreServedInOrder(t *testing.T) {
	eachAllocator(t, mib, func(t *testing.T, a allocator) {
		synctest.Test(t, func(t *testing.T) {
			held := mustGet(t, a, 1)
			large, small := startGet(t.Context(), a, mib), startGet(t.Context(), a, 1)
			assert.Zero(t, *small, "there is room for it, but it came second")
			_, err := a.TryGet(1)
			require.ErrorIs(t, err, ErrExhausted)
			if pool, ok := a.(*Pool); ok {
				taken, _ := pool.TakeIdleBlocks(1, make([]*Block, 1))
				assert.Zero(t, taken)
				assert.Nil(t, pool.TakeIdle(1))
			}

			held.Unref()
			synctest.Wait()
			require.NotNil(t, large.block)
			assert.Zero(t, *small)
			large.block.Unref()
			synctest.Wait()
			require.NotNil(t, small.block)
			small.block.Unref()
			assert.EqualValues(t, 2, a.Stats().Waits)
		})
	})
}

func TestAWaiterThatGivesUpLetsTheNextGoOnAndCloseEndsTheRest(t *testing.T) {
	eachAllocator(t, mib, func(t *testing.T, a allocator) {
		synctest.Test(t, func(t *testing.T) {
			defer mustGet(t, a, 1).Unref()
			ctx, cancel := context.WithCancel(t.Context())
			first, second := startGet(ctx, a, mib), startGet(t.Context(), a, 1)
			third, fourth := startGet(t.Context(), a, mib), startGet(t.Context(), a, 1)
			cancel()
			synctest.Wait()
			require.ErrorIs(t, first.err, context.Canceled)
			require.NotNil(t, second.block)
			defer second.block.Unref()

			require.NoError(t, a.Close())
			_, err := a.TryGet(1)
			synctest.Wait()
			for _, err := range []error{err, third.err, fourth.err} {
				assert.ErrorIs(t, err, net.ErrClosed)
			}
		})
	})
}

// A releasingSink releases a block when its queue is next polled.
type releasingSink struct{ block atomic.Pointer[Block] }

func (s *releasingSink) Fail(error) {}

func (s *releasingSink) Complete([]driver.WC) {
	if b := s.block.Swap(nil); b != nil {
		b.Unref()
	}
}

// releaseOnPoll posts b to a queue that raises no event, so only a waiter that polls gets b back.
func releaseOnPoll(t *testing.T, b *Block) context.Context {
	device, err := soft.Open(soft.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, device.Close()) })
	loop, err := reactor.New()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, loop.Close()) })
	events, err := completion.NewChannel(device, loop)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, events.Close()) })
	sink := new(releasingSink)
	queue, err := events.NewQueue(completion.Config{Entries: 1, Waiting: completion.Waiting{BusyPoll: true}}, sink)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, queue.Close()) })

	b.Chunk().PostedTo(queue)
	sink.block.Store(b)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	return ctx
}

func TestWaitersDriveTheQueueThatHoldsTheirMemory(t *testing.T) {
	eachAllocator(t, mib, func(t *testing.T, a allocator) {
		b, err := a.Get(releaseOnPoll(t, mustGet(t, a, mib)), mib)
		require.NoError(t, err)
		b.Unref()
	})
	t.Run("region", func(t *testing.T) {
		region, err := NewRegion(make([]byte, 1), 0)
		require.NoError(t, err)
		b, err := region.Cut(0, 1)
		require.NoError(t, err)
		require.NoError(t, region.Wait(releaseOnPoll(t, b.Take("Send").Block), 0, 1))
	})
}
