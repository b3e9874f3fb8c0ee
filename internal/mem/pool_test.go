//go:build linux

package mem

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/page"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fakePD counts what is registered, and refuses what would exceed a memlock limit.
type fakePD struct {
	driver.PD
	mu                   sync.Mutex
	limit                int // 0 is none
	locked, calls        int
	access               driver.Access // of the last call
	refuseDeregistration error
}

type fakeMR struct {
	pd   *fakePD
	size int
	key  uint32
}

func (pd *fakePD) Register(memory []byte, access driver.Access) (driver.MR, error) {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	pd.calls++
	pd.access = access
	if pd.limit > 0 && pd.locked+len(memory) > pd.limit {
		return nil, &driver.MemlockError{Limit: uint64(pd.limit), Wanted: uint64(len(memory))}
	}
	pd.locked += len(memory)
	return &fakeMR{pd, len(memory), uint32(pd.calls)}, nil
}

func (mr *fakeMR) LKey() uint32 { return mr.key }
func (mr *fakeMR) RKey() uint32 { return mr.key }

func (mr *fakeMR) Close() error {
	mr.pd.mu.Lock()
	defer mr.pd.mu.Unlock()
	if mr.pd.refuseDeregistration == nil {
		mr.pd.locked -= mr.size
	}
	return mr.pd.refuseDeregistration
}

func TestEverySizeHasTheSmallestClassThatHoldsIt(t *testing.T) {
	check := func(t require.TestingT, n int) {
		class := classOf(n)
		require.GreaterOrEqual(t, classSize(class), n)
		require.True(t, class == 0 || classSize(class-1) < n)
		require.Less(t, class, classCount)
	}
	for class := range classOf(MaxBlock) {
		check(t, classSize(class))
		check(t, classSize(class)+1)
	}
	rapid.Check(t, func(t *rapid.T) { check(t, rapid.IntRange(0, MaxBlock).Draw(t, "n")) })
}

// The model of an allocation is its bytes and the number of its holders.
type allocation struct {
	fill    byte
	holders int
}

type holder struct {
	*allocation
	data    []byte
	buffer  Buffer // zero for a request's reference
	release func()
}

func TestAPoolBehavesAsItsModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limit := page.Size * rapid.IntRange(1, 256<<10/page.Size).Draw(t, "pages")
		pd := new(fakePD)
		pool := NewPool(PoolConfig{Limit: limit, Domain: NewDomain(pd, 0, nil)})
		var holders []holder
		var stale []Buffer
		live, fills := 0, byte(0)
		hold := func(a *allocation, b Buffer) {
			a.holders++
			holders = append(holders, holder{a, b.Bytes(), b, b.Release})
		}
		pick := func(t *rapid.T, handle bool) int {
			if len(holders) == 0 {
				t.Skip()
			}
			i := rapid.IntRange(0, len(holders)-1).Draw(t, "holder")
			if handle && holders[i].buffer.IsZero() {
				t.Skip()
			}
			return i
		}
		drop := func(i int) {
			h := holders[i]
			h.release()
			if h.holders--; h.holders == 0 {
				live--
			}
			stale, holders = append(stale, h.buffer), append(holders[:i], holders[i+1:]...)
		}
		t.Repeat(map[string]func(*rapid.T){
			"get": func(t *rapid.T) {
				n := rapid.IntRange(0, limit).Draw(t, "n")
				block, err := pool.TryGet(n)
				if errors.Is(err, ErrExhausted) && live > 0 {
					return
				}
				require.NoError(t, err)
				require.Len(t, block.Bytes(), n)
				require.True(t, n < directIOAlign || Addr(block.Bytes())%directIOAlign == 0)
				live, fills = live+1, fills+1
				copy(block.Bytes(), bytes.Repeat([]byte{fills}, n))
				hold(&allocation{fill: fills}, block.Buffer(block.Bytes(), nil))
			},
			"retain": func(t *rapid.T) { h := holders[pick(t, true)]; hold(h.allocation, h.buffer.Retain()) },
			"slice": func(t *rapid.T) {
				h := holders[pick(t, true)]
				hold(h.allocation, h.buffer.Slice(rapid.IntRange(0, len(h.data)).Draw(t, "from"), len(h.data)))
			},
			"post": func(t *rapid.T) {
				h := holders[pick(t, true)]
				view := h.buffer.Share("post")
				h.holders++
				holders = append(holders, holder{h.allocation, view.Data, Buffer{}, view.Block.Unref})
			},
			"release":       func(t *rapid.T) { drop(pick(t, false)) },
			"release again": func(t *rapid.T) { drop(pick(t, false)) },
			"trim":          func(t *rapid.T) { require.NoError(t, pool.Trim()) },
			"": func(t *rapid.T) {
				stats := pool.Stats()
				require.Equal(t, live, stats.Blocks)
				require.Equal(t, stats.Mapped, pd.locked)
				require.True(t, stats.InUse <= stats.Mapped && stats.Mapped <= limit, "%+v", stats)
				for _, h := range holders {
					require.Equal(t, len(h.data), bytes.Count(h.data, []byte{h.fill}), "held bytes were overwritten")
					require.True(t, h.buffer.IsZero() || h.buffer.Live())
				}
				for _, b := range stale {
					require.False(t, b.Live())
				}
			},
		})
		require.NoError(t, pool.Close())
		for len(holders) > 0 {
			drop(0)
		}
		require.Equal(t, PoolStats{}, pool.Stats())
		require.Zero(t, pd.locked)
	})
}

func get(t *testing.T, pool *Pool, n int) *Block {
	t.Helper()
	block, err := pool.TryGet(n)
	require.NoError(t, err)
	return block
}

func TestGoroutinesShareASmallPoolWithoutStallOrOverlap(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	pool := NewPool(PoolConfig{Limit: 16 * page.Size})
	kept := get(t, pool, 1)
	var all sync.WaitGroup
	for id := range byte(8) {
		all.Go(func() {
			for i := range 200 {
				block, err := pool.Get(ctx, 1+i*int(id)*97%(8*page.Size))
				if !assert.NoError(t, err) {
					return
				}
				b := block.Buffer(block.Bytes(), nil)
				copy(b.Bytes(), bytes.Repeat([]byte{id}, len(b.Bytes())))
				twin := b.Retain()
				all.Go(b.Release)
				assert.Equal(t, len(twin.Bytes()), bytes.Count(twin.Bytes(), []byte{id}))
				twin.Release()
			}
		})
	}
	all.Wait()
	kept.Unref()
	require.NoError(t, pool.Close())
	assert.Zero(t, pool.Stats().Mapped)
}

func TestTrimUnmapsOnlyWhatStayedIdle(t *testing.T) {
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	get(t, pool, 1<<20).Unref()
	get(t, pool, 2<<20).Unref()
	require.NoError(t, pool.Trim())
	assert.Equal(t, 3<<20, pool.Stats().Mapped)
	get(t, pool, 1<<20).Unref()
	require.NoError(t, pool.Trim())
	assert.Equal(t, 1<<20, pool.Stats().Mapped)
}

func TestALargePoolEvictsAShareOfItselfAtOnce(t *testing.T) {
	const limit, size = 32 << 20, 4 << 10
	pool := NewPool(PoolConfig{Limit: limit})
	defer func() { assert.NoError(t, pool.Close()) }()
	var blocks []*Block
	block, err := pool.TryGet(size)
	for ; err == nil; block, err = pool.TryGet(size) {
		blocks = append(blocks, block)
	}
	require.ErrorIs(t, err, ErrExhausted)
	for _, block := range blocks {
		block.Unref()
	}

	block, err = pool.TryGet(16 * size)
	require.NoError(t, err)
	defer block.Unref()
	require.InDelta(t, limit/16, limit-pool.Stats().Mapped, limit/32)
}

func TestAPoolReusesTheNewestReleaseFirst(t *testing.T) {
	pool, other := NewPool(PoolConfig{}), NewPool(PoolConfig{})
	defer pool.Close()
	defer other.Close()
	a, b, c, d := get(t, pool, 1), get(t, pool, 1), get(t, pool, 1), get(t, pool, 1)
	a.Unref()
	UnrefAll([]View{{Block: b}, {}, {Block: get(t, other, 1)}, {Block: c}, {Block: d}})
	assert.Zero(t, other.Stats().Blocks)
	for _, want := range []*Block{d, c, b, a} {
		assert.Same(t, want, get(t, pool, 1))
		defer want.Unref()
	}
}

func TestAReleaseTakesNoPoolLock(t *testing.T) {
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	a, b := get(t, pool, 1), get(t, pool, 1)
	pool.mu.Lock()
	a.Unref()
	UnrefAll([]View{{Block: b}})
	pool.mu.Unlock()
	assert.Zero(t, pool.Stats().Blocks)
}

func TestPollersTakeOnlyWhatIsFree(t *testing.T) {
	const size, perChunk = 64 << 10, chunkTarget / (64 << 10)
	pd := new(fakePD)
	pool := NewPool(PoolConfig{Domain: NewDomain(pd, 0, nil)})
	defer pool.Close()
	for _, n := range []int{-1, size, MaxBlock + 1} {
		assert.Nil(t, pool.TakeIdle(n))
		taken, inUse := pool.TakeIdleBlocks(n, make([]*Block, 1))
		assert.Equal(t, []int{0, 0}, []int{taken, inUse})
	}
	assert.Zero(t, pd.calls)

	get(t, pool, size).Unref()
	first := pool.TakeIdle(size - 1)
	require.Len(t, first.Bytes(), size-1)
	blocks := make([]*Block, 2*perChunk)
	taken, inUse := pool.TakeIdleBlocks(size, blocks[:1])
	assert.Equal(t, []int{1, 2}, []int{taken, inUse})
	first.Unref()
	taken, inUse = pool.TakeIdleBlocks(size, blocks[1:])
	assert.Equal(t, []int{perChunk - 1, perChunk}, []int{taken, inUse})
	assert.Nil(t, pool.TakeIdle(size))
	assert.Equal(t, 1, pd.calls)
	for _, block := range blocks[:perChunk] {
		assert.Len(t, block.Bytes(), size)
		block.Unref()
	}
}
