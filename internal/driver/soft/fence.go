//go:build linux

package soft

import (
	"runtime"
	"sync/atomic"
)

// A barrier keeps the plain stores of one packet ahead of the next one's, as a NIC does for a user who polls a flag.
type barrier struct{ word atomic.Uint32 }

// fence is a release and then an acquire, which nothing crosses. x86 keeps stores in order by itself.
func (b *barrier) fence() {
	if runtime.GOARCH != "amd64" {
		b.word.Store(0)
		b.word.Load()
	}
}
