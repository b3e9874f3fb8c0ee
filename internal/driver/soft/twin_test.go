//go:build linux

package soft

import (
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestASleeperAnswersOnOneRingWhatArrivedOnTheOther(t *testing.T) {
	for _, reversed := range []bool{false, true} {
		a, b, qa, _ := newPair(t, joinByTwoRings)
		a.delivers(qa, b)
		settle(a, b)
		b.NoError(b.cq.Arm(false))
		b.dev.hot, b.dev.cursor = b.dev.allLinks(), 0
		if reversed {
			slices.Reverse(b.dev.hot)
		}
		for _, l := range b.dev.hot {
			l.hot, l.listed, l.used = true, true, true
		}

		a.post(qa, driver.SendWR{ID: 9, Op: driver.OpRead, Flags: driver.Signaled, SGEs: a.at(0, 8), RemoteAddr: b.addr(0), RKey: b.mr.RKey()})
		for readable(b.channel.FD(), 0) {
			b.events()
		}
		for _, l := range b.dev.allLinks() {
			b.False(l.hasOutput(), "the answer is left unsent, and nothing will wake the device")
		}
		a.expect(9, driver.StatusSuccess)
	}
}

// The peer dials in the middle of our Modify, after that has caught up with what had arrived.
func TestASleeperIsWokenByARingThatCameWhileItWasDialling(t *testing.T) {
	a, b := newNode(t, Options{}), newNode(t, Options{})
	qa, qb := a.newQP(driver.RC), b.newQP(driver.RC)
	settle(b)
	b.NoError(b.cq.Arm(false))
	a.connect(qa, b.dev.gid, qb.Num())
	b.dev.mu.Lock()
	_, err := b.dev.neighbour(a.dev.gid)
	b.dev.unlock()
	b.NoError(err)
	b.False(readable(b.channel.FD(), 0))
	a.post(qa, text(1, "wake up"))
	b.True(readable(b.channel.FD(), 0))
}
