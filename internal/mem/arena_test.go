//go:build linux

package mem

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/page"
)

func newArenaPool(t *testing.T, limit int, pd *fakePD, budget *Budget) *Pool {
	pool := NewPool(PoolConfig{Limit: limit, Domain: NewDomain(pd, 0, budget), Arenas: true})
	t.Cleanup(func() {
		assert.NoError(t, pool.Close())
		assert.Zero(t, pd.locked)
	})
	return pool
}

// fill takes blocks of n bytes until the pool refuses.
func fill(pool *Pool, n int) (views []View) {
	for b, err := pool.TryGet(n); err == nil; b, err = pool.TryGet(n) {
		views = append(views, View{Block: b})
	}
	return views
}

func TestABusyClassGrowsByAlignedArenas(t *testing.T) {
	const limit = 256 * mib
	for _, n := range []int{4 << 10, 68 << 10, 128 << 10, mib + 1, 3 * mib} {
		pd := new(fakePD)
		views := fill(newArenaPool(t, limit, pd, nil), n)
		inArenas := 0
		for _, view := range views {
			if data := view.Block.Chunk().data; len(data)%hugePage == 0 && Addr(data)%hugePage == 0 {
				inArenas++
			}
		}
		assert.LessOrEqual(t, pd.calls, limit/hugePage+10, n)
		assert.Greater(t, inArenas, len(views)*9/10, n)
		assert.Greater(t, len(views)*classSize(classOf(n)), limit*85/100, n)
		UnrefAll(views)
	}
}

func TestChunkSizesWasteLittle(t *testing.T) {
	for _, limit := range []int{32 * mib, 1 << 40} {
		config := NewPool(PoolConfig{Limit: limit, Arenas: true}).config
		for class := range classOf(min(limit, MaxBlock)) + 1 {
			block := classSize(class)
			require.LessOrEqual(t, config.preferredChunkSize(class, 0), page.RoundUp(max(chunkTarget, block+block/7)))
			for mapped := block; mapped < 64*mib; mapped *= 2 {
				size := config.preferredChunkSize(class, mapped)
				require.GreaterOrEqual(t, size, block)
				require.LessOrEqual(t, size%block, max(size/maxWaste, page.Size))
				require.True(t, size/block == 1 || size <= limit/16, "%d in %d", block, size)
			}
		}
		assert.Equal(t, 4*mib, config.preferredChunkSize(classOf(4*mib-300<<10), 0))
	}
}

func TestRoundingToPagesLeavesMostOfASmallPoolToReceiveSlots(t *testing.T) {
	const slot = 68 << 10
	for limit := mib; limit <= 8*mib; limit += mib / 4 {
		pool := NewPool(PoolConfig{Limit: limit})
		views := fill(pool, slot)
		assert.GreaterOrEqual(t, len(views)*slot, limit*3/4, limit)
		UnrefAll(views)
		require.NoError(t, pool.Close())
	}
}

func TestArenasCostNoCapacityUnderATightLimit(t *testing.T) {
	const slot = 68 << 10
	for _, limit := range []int{mib, 3 * mib, 8 * mib} {
		plain := NewPool(PoolConfig{Limit: limit})
		want := fill(plain, slot)
		UnrefAll(want)
		require.NoError(t, plain.Close())
		for name, pool := range map[string]*Pool{
			"limit":   newArenaPool(t, limit, new(fakePD), nil),
			"budget":  newArenaPool(t, 0, new(fakePD), NewBudget(limit)),
			"memlock": newArenaPool(t, 0, &fakePD{limit: limit}, nil),
		} {
			got := fill(pool, slot)
			if name == "limit" {
				assert.Len(t, got, len(want))
			} else {
				assert.GreaterOrEqual(t, len(got), len(want)-chunkTarget/slot, "%s of %d", name, limit)
				assert.LessOrEqual(t, len(got), limit/slot, "%s of %d", name, limit)
			}
			UnrefAll(got)
		}
	}
}

func TestVariedLargeSizesAreNotRegisteredAgainAndAgain(t *testing.T) {
	pd := new(fakePD)
	pool := newArenaPool(t, 256*mib, pd, nil)
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		b := get(t, pool, mib+random.IntN(15*mib))
		require.LessOrEqual(t, cap(b.Bytes()), 2*classSize(classOf(len(b.Bytes()))))
		b.data = b.data[:0] // spares poisoning gigabytes
		b.Unref()
	}
	assert.Less(t, pd.calls, 20)
}

func TestAPoolWithArenasKeepsIdleMemoryUntilTrim(t *testing.T) {
	pool := newArenaPool(t, 0, new(fakePD), nil)
	b := get(t, pool, 2*maxIdle)
	b.data = b.data[:0] // spares poisoning it
	b.Unref()
	get(t, pool, 1).Unref()
	assert.Greater(t, pool.Stats().Mapped, 2*maxIdle)
	require.NoError(t, pool.Trim())
	require.NoError(t, pool.Trim())
	assert.Zero(t, pool.Stats().Mapped)
}

func TestANodeIsReadFromSysfs(t *testing.T) {
	path := filepath.Join(t.TempDir(), "numa_node")
	for text, want := range map[string]Node{"0\n": {1}, "3\n": {4}, "-1\n": {}, "": {}} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		assert.Equal(t, want, readNode(path), text)
	}
	assert.Zero(t, DeviceNode("no such device"))
}

func TestAPoolPrefersItsNode(t *testing.T) {
	const mpolDefault, mpolPreferred, mpolFlagAddr = 0, 1, 2
	// The last node does not exist, which must not fail the allocation.
	for node, want := range map[Node]int32{{}: mpolDefault, {1}: mpolPreferred, {1000}: mpolDefault} {
		pool := NewPool(PoolConfig{Node: node})
		b := get(t, pool, 1)
		var mode int32
		_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&mode)), 0, 0, uintptr(Addr(b.Bytes())), mpolFlagAddr, 0)
		b.Unref()
		require.NoError(t, pool.Close())
		if errno != 0 {
			t.Skipf("memory policies are not available: %v", errno)
		}
		assert.Equal(t, want, mode, node)
	}
}
