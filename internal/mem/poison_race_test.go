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
	block := get(t, pool, 1000)
	data := block.Bytes()
	block.Unref()
	assert.Equal(t, bytes.Repeat([]byte{Poison}, 1000), data)
}
