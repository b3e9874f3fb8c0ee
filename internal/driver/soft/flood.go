//go:build linux

package soft

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	// A post is quick if it comes within floodGap of the end of the one before. If something has
	// arrived meanwhile it may be a reply, and has only replyGap.
	floodGap = 10 * time.Microsecond
	replyGap = 2 * time.Microsecond
	// A quick post adds 1 to the level, and any other takes off pauseCost. A flood starts at
	// floodLevel, and from maxLevel it outlasts one pause, such as a wait for credit.
	floodLevel = 3
	pauseCost  = 2
	maxLevel   = floodLevel + pauseCost
	// floodBytes is what a flood gathers for one write.
	floodBytes = 64 << 10
)

// A flood notices posts to a stream that come about as fast as a system call returns, so that they
// can share one. What it gathers waits for no timer and for no answer, only for the device's next turn.
type flood struct {
	level    int
	gathered int           // bytes, since the last transmit
	last     time.Duration // the end of the latest post
	heard    bool          // from the peer, since then
}

// gathers reports whether a post of n bytes, which begins now, is left for a later transmit.
func (f *flood) gathers(now time.Duration, n int) bool {
	if gap := now - f.last; gap <= replyGap || gap <= floodGap && !f.heard {
		f.level = min(f.level+1, maxLevel)
	} else {
		f.level = max(f.level-pauseCost, 0)
	}
	f.gathered += n
	f.last, f.heard = now, false
	return f.level >= floodLevel && f.gathered < floodBytes
}

// sendPosted is startSending for requests that have just been added to the queue.
func (q *qp) sendPosted(wrs []driver.SendWR) {
	d, l := q.dev, q.link
	if l == nil || !l.stream || l.err != nil || q.attr.State != driver.StateRTS {
		q.startSending()
		return
	}
	if l.flood.gathers(d.now(), postSize(wrs)) {
		q.schedule(l)
		d.kick()
		return
	}
	q.startSending()
	l.flood.last = d.now()
}

func postSize(wrs []driver.SendWR) (n int) {
	for i := range wrs {
		n += packetCost + len(wrs[i].Data)
		for _, sge := range wrs[i].SGEs {
			n += int(sge.Length)
		}
	}
	return n
}
