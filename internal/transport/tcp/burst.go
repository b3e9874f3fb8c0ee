//go:build linux

package tcp

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

// A write costs microseconds, whatever it holds. So when a sender does nothing but send, its messages wait
// for each other. A lone message leaves at once, and so do requests and replies that take turns.
const (
	// A burst is burstWrites or more, each within burstGap of the last, with nothing received in between.
	burstWrites = 4
	burstGap    = 5 * time.Microsecond
	// Messages wait until they are holdBytes or holdPackets, and for at most holdTime.
	holdBytes   = 60 << 10
	holdPackets = 64
	holdTime    = 100 * time.Microsecond
)

// A burst counts a link's writes. The send lock guards it, but for heard.
type burst struct {
	writes    int
	lastWrite time.Duration
	received  atomic.Bool
}

var epoch = time.Now()

// heard notes that bytes have arrived.
func (b *burst) heard() {
	if !b.received.Load() {
		b.received.Store(true)
	}
}

// wrote notes the end of a write.
func (b *burst) wrote() { b.lastWrite = time.Since(epoch) }

// goesOn is asked before a write of messages, and reports whether that is part of a burst.
func (b *burst) goesOn() bool {
	if b.received.Load() {
		b.received.Store(false)
		b.writes = 0
	} else if time.Since(epoch)-b.lastWrite > burstGap {
		b.writes = 0
	}
	b.writes = min(b.writes+1, burstWrites+1)
	return b.writes > burstWrites
}

// A flusher sends the messages that wait for a sender who has stopped. Its timer is in the shard's epoll set.
type flusher struct {
	timer epoll.Timer

	mu      sync.Mutex // taken after a send lock
	writers []*writer
	spare   []*writer // guarded by the poll lock
}

// add needs the writer's send lock.
func (f *flusher) add(w *writer) {
	if w.listed {
		return
	}
	w.listed = true
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.writers = append(f.writers, w); len(f.writers) == 1 {
		f.timer.Set(holdTime)
	}
}

// flush needs the poll lock.
func (f *flusher) flush() {
	f.mu.Lock()
	f.timer.Expired()
	due := f.writers
	f.writers = f.spare
	f.mu.Unlock()
	for _, w := range due {
		w.link.sendLock.Lock()
		if w.listed = false; w.state == holding {
			w.resume()
		}
		w.link.sendLock.Unlock()
	}
	clear(due)
	f.spare = due[:0]
}
