package mem

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// mappingFlags gives the kernel's flags for the mapping that holds an address.
func mappingFlags(t *testing.T, address uint64) []string {
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	found := false
	for line := range strings.Lines(string(maps)) {
		var start, end uint64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil {
			found = start <= address && address < end
		} else if flags, ok := strings.CutPrefix(line, "VmFlags:"); ok && found {
			return strings.Fields(flags)
		}
	}
	require.FailNow(t, "no mapping", "at %#x", address)
	return nil
}

// A pool without a domain counts too, since its chunks are registered when they are first sent.
func TestAForkedChildGetsNoMemoryOfPoolsAndRings(t *testing.T) {
	const dontCopy = "dc"
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	ring, err := NewRing(mib, 0, nil)
	require.NoError(t, err)
	defer ring.Close()
	for name, block := range map[string]*Block{"small": get(t, pool, 1), "huge": get(t, pool, 3*mib), "ring": ring.Cut(1)} {
		data := block.Chunk().data
		assert.Contains(t, mappingFlags(t, Addr(data)), dontCopy, name)
		assert.Contains(t, mappingFlags(t, Addr(data[len(data)-1:])), dontCopy, name)
		block.Unref()
	}
}
