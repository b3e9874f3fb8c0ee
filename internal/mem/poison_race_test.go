//go:build linux && race

package mem

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestReleasedMemoryIsPoisoned(t *testing.T) {
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	var cache Cache
	defer cache.Close()
	cached := get(t, pool, CacheSize)
	cache.Adopt(cached)
	for _, block := range []*Block{get(t, pool, 1000), newRing(t, 1000).Cut(1000), cached} {
		data := block.Bytes()
		block.Unref()
		assert.Equal(t, bytes.Repeat([]byte{Poison}, len(data)), data)
	}
}
