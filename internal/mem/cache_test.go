//go:build linux

package mem

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnAdoptedBlockComesBackToItsCache(t *testing.T) {
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	var cache Cache
	assert.Nil(t, cache.Get(1))
	first, second := get(t, pool, 1), get(t, pool, 1)
	cache.Adopt(first)
	cache.Adopt(second)
	cache.Drop()
	assert.Nil(t, cache.Get(1))
	assert.False(t, cache.Idle())
	UnrefAll([]View{{Block: first}, {Block: second}})
	assert.True(t, cache.Idle())
	assert.Equal(t, 1, pool.Stats().Blocks)

	require.Same(t, first, cache.Get(CacheSize))
	assert.Len(t, first.Bytes(), CacheSize)
	handle := first.Buffer(first.Bytes(), nil)
	twin := handle.Retain()
	handle.Release()
	assert.False(t, cache.Idle())
	twin.Release()
	assert.True(t, cache.Idle())

	cache.Drop()
	require.Same(t, first, get(t, pool, 1))
	first.Unref()
	assert.False(t, cache.Idle())
	assert.Zero(t, pool.Stats().Blocks)
}

func TestAClosedCacheKeepsNothing(t *testing.T) {
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	var idle, out Cache
	a, b := get(t, pool, 1), get(t, pool, 1)
	idle.Adopt(a)
	out.Adopt(b)
	a.Unref()
	idle.Close()
	out.Close()
	assert.Equal(t, 1, pool.Stats().Blocks)
	b.Unref()

	late := get(t, pool, 1)
	idle.Adopt(late)
	late.Unref()
	idle.Close()
	assert.Nil(t, idle.Get(1))
	assert.Zero(t, pool.Stats().Blocks)
}

func TestGoroutinesShareACacheWithoutOverlapOrLeak(t *testing.T) {
	pool := NewPool(PoolConfig{})
	var cache Cache
	var all sync.WaitGroup
	for id := range byte(4) {
		all.Go(func() {
			for i := range 20_000 {
				b := cache.Get(1)
				if b == nil {
					b = get(t, pool, 1)
					cache.Adopt(b)
				}
				b.Bytes()[0] = id
				if id == 0 && i == 19_000 {
					cache.Close()
				} else if i%7 == 0 {
					cache.Drop()
				}
				assert.Equal(t, id, b.Bytes()[0])
				b.Unref()
			}
		})
	}
	all.Wait()
	require.NoError(t, pool.Close())
	assert.Equal(t, PoolStats{}, pool.Stats())
}
