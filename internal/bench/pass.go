package bench

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"
)

// A stamp is a sequence number, with lastBit set on the final message of a pass.
const (
	stampSize = 8
	lastBit   = 1 << 63
)

// A sequence numbers the messages of one direction of a connection.
type sequence uint64

// stamp writes the next number at the start of message and, if there is room, at its end.
func (s *sequence) stamp(message []byte, last bool) {
	stamp := uint64(*s)
	if *s++; last {
		stamp |= lastBit
	}
	binary.LittleEndian.PutUint64(message, stamp)
	if len(message) >= 2*stampSize {
		binary.LittleEndian.PutUint64(message[len(message)-stampSize:], stamp)
	}
}

// check accepts only the next message, whole.
func (s *sequence) check(message []byte, size int) (last bool, err error) {
	if len(message) != size {
		return false, fmt.Errorf("message %d has %d bytes, not %d", *s, len(message), size)
	}
	head := binary.LittleEndian.Uint64(message)
	tail := head
	if size >= 2*stampSize {
		tail = binary.LittleEndian.Uint64(message[size-stampSize:])
	}
	if head&^lastBit != uint64(*s) || tail != head {
		return false, fmt.Errorf("message %d is numbered %d at its start and %d at its end", *s, head&^lastBit, tail&^lastBit)
	}
	*s++
	return head&lastBit != 0, nil
}

// fill repeats a message's first stamp to its end. It copies from the first page, which stays in
// the cache, so that it costs little more than the writing.
func fill(message []byte) {
	for n := stampSize; n < len(message); {
		n += copy(message[n:], message[:min(n, 4096)])
	}
}

// checkFilled is check for a message that went through fill. It reads every byte.
func (s *sequence) checkFilled(message []byte, size int) (last bool, err error) {
	if len(message) == size && !bytes.Equal(message[stampSize:], message[:size-stampSize]) {
		return false, fmt.Errorf("message %d does not hold one number throughout", *s)
	}
	return s.check(message, size)
}

// A pass is one connection's share of a measurement.
type pass struct {
	quota int64
	stop  *atomic.Bool
	done  int64
	times *Histogram // of round trips, or of how late paced requests were

	began    time.Time
	previous time.Duration
	_        [64]byte // keeps the passes of different goroutines off one cache line
}

// next counts a message that is about to be sent, and reports whether it is the last.
func (p *pass) next() (last bool) {
	p.done++
	return p.done >= p.quota || p.stop.Load()
}

// take is next for up to limit messages at once. It returns how many the quota allows.
func (p *pass) take(limit int) (n int, last bool) {
	n = int(min(int64(limit), p.quota-p.done))
	p.done += int64(n - 1)
	return n, p.next()
}

// lap ends one round trip and begins the next, so that no time goes uncounted.
func (p *pass) lap() {
	now := time.Since(p.began)
	p.times.Add(now - p.previous)
	p.previous = now
}
