//go:build linux

package soft

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// post reports whether n bytes, posted after a gap, are gathered.
func (f *flood) post(gap time.Duration, n int) bool {
	gathered := f.gathers(f.last+gap, n)
	if !gathered {
		f.gathered = 0
	}
	return gathered
}

func TestOnlyPostsInQuickSuccessionAreGatheredAndOnlySoMany(t *testing.T) {
	var f flood
	for range 2 * maxLevel {
		require.False(t, f.post(floodGap+1, 100))
	}
	for range floodLevel - 1 {
		require.False(t, f.post(floodGap, 100))
	}
	for range 2 {
		for range 3 {
			require.True(t, f.post(floodGap, floodBytes/4))
		}
		require.False(t, f.post(floodGap, floodBytes/4))
	}
}

func TestAFloodOutlastsOnePauseButNotTwo(t *testing.T) {
	f := flood{level: maxLevel}
	require.True(t, f.post(time.Second, 100))
	require.False(t, f.post(time.Second, 100))
}

func TestRoundTripsAreNoFlood(t *testing.T) {
	var f flood
	for range 2 * maxLevel {
		f.heard = true
		require.False(t, f.post(replyGap+1, 100), "a header")
		require.False(t, f.post(0, 100), "its body")
	}
}

func TestAStreamTellsItsFloodOfArrivals(t *testing.T) {
	a, b, qa, qb := newPair(t, joinByStream)
	b.postRecv(0, 64)
	a.post(qa, text(1, "ping"))
	b.expectText("ping")
	b.True(qb.(*qp).link.flood.heard)
}

func TestTheEndOfAFloodLeavesWithNoFurtherPostOrPoll(t *testing.T) {
	const messages = floodLevel + 2
	a, b := newNode(t, Options{}), newNode(t, Options{})
	q, _ := joinByStream(a, b)
	settle(a, b)
	l := q.(*qp).link
	for i := range messages {
		b.postRecv(64*i, 64)
		l.flood.last = a.dev.now() + time.Hour // however slow this test is
		a.post(q, text(uint64(i), fmt.Sprint(i)))
	}
	require.True(t, l.hasOutput())
	require.True(t, readable(a.channel.FD(), 0))

	a.events()
	for i := range messages {
		b.expectText(fmt.Sprint(i))
	}
}
