//go:build linux

package mem

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// shortPaths are the ways in which a message takes a block and gives it back.
func shortPaths(t testing.TB) map[string]func() {
	pool, ring, shared, cache := NewPool(PoolConfig{}), newRing(t, mib), NewSharedRing(newRing(t, mib)), new(Cache)
	t.Cleanup(func() {
		cache.Close()
		assert.NoError(t, pool.Close())
	})
	cached, _ := pool.TryGet(64)
	cache.Adopt(cached)
	cached.Unref()
	ctx := t.Context()
	var run [16]View
	return map[string]func(){
		"cache":       func() { cache.Get(64).Unref() },
		"pool":        func() { b, _ := pool.Get(ctx, 64); b.Unref() },
		"ring":        func() { ring.Cut(64).Unref() },
		"shared ring": func() { b, _ := shared.Get(ctx, 64); b.Unref() },
		"ring, 16 at once": func() {
			for i := range run {
				run[i].Block = ring.Cut(64)
			}
			UnrefAll(run[:])
		},
	}
}

func TestTheShortPathsDoNotAllocate(t *testing.T) {
	for name, path := range shortPaths(t) {
		assert.Zero(t, testing.AllocsPerRun(3, func() {
			for range 1000 {
				path()
			}
		}), name)
	}
}

func BenchmarkShortPath(b *testing.B) {
	for name, path := range shortPaths(b) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				path()
			}
		})
	}
}
