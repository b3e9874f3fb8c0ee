//go:build linux

package soft

import (
	"bytes"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func newPair(t *testing.T, join joiner) (a, b *node, qa, qb driver.QP) {
	a, b = newNode(t, Options{}), newNode(t, Options{})
	qa, qb = join(a, b)
	return a, b, qa, qb
}

func TestPollTakesOnlyTheReceivesThatItCanReturn(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		a, b := newNode(t, Options{}), newNode(t, Options{})
		a.attr.RNRRetries = 0
		qa, _ := join(a, b)
		wc := make([]driver.WC, 4)
		for i := range wc {
			b.postRecv(64*i, 64)
		}
		const messages = 100
		for id := range messages {
			a.post(qa, text(uint64(id), "x"))
		}
		for received, deadline := 0, time.Now().Add(patience); received < messages; {
			n, _, err := b.cq.Poll(wc)
			b.NoError(err)
			b.True(time.Now().Before(deadline))
			for _, done := range wc[:n] {
				b.postRecv(int(done.ID), 64)
			}
			received += n
		}
		for id := range messages {
			a.expect(uint64(id), driver.StatusSuccess, b)
		}
	})
}

func TestSharedQueueUsesItsNewestReceive(t *testing.T) {
	a, b, qa, _ := newPair(t, joinByRing)
	b.postRecv(0, 64)
	b.postRecv(64, 64)
	a.post(qa, text(1, "x"))
	b.expect(64, driver.StatusSuccess)
}

func TestSlowPeerIsNotTimedOut(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		a, b, qa, _ := newPair(t, join)
		b.postRecv(0, 64)
		a.post(qa, text(1, "patient"))
		settle(a)
		a.Zero(a.dev.timers.deadline)
		a.Empty(a.polled)
		a.expect(1, driver.StatusSuccess, b)
	})
}

func TestRefusedSendIsRepeatedAndCounted(t *testing.T) {
	faults, a, b, qa, _ := faultyPair(t, joinByRing)
	a.post(qa, text(1, "again"))
	until(func() bool { return faults.Counts().RNRRetries >= 3 }, a, b)
	b.postRecv(0, 64)
	b.expectText("again", a)
	a.expect(1, driver.StatusSuccess, b)
	a.Zero(a.dev.timers.deadline)
}

func TestRNRTimerCodes(t *testing.T) {
	for code, want := range map[uint8]int64{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 31: 491520} {
		require.Equal(t, want, rnrDelay(code).Microseconds())
	}
}

func TestIdleLinksGoColdAndStillDeliver(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		a, b, qa, _ := newPair(t, join)
		a.delivers(qa, b)
		until(func() bool { return len(a.dev.hot)+len(b.dev.hot) == 0 }, a, b)
		a.delivers(qa, b)
	})
}

func TestDoorbellRingsOnlyForASleeper(t *testing.T) {
	a, b, qa, qb := newPair(t, joinByRing)
	settle(a, b)
	b.postRecv(0, 64)
	b.postRecv(0, 64)
	qb.(*qp).link.wake() // in case the test has been slow enough for it to go cold
	b.poll()
	a.post(qa, text(1, "awake"))
	b.False(readable(b.channel.FD(), 0))
	b.expectText("awake")

	b.NoError(b.cq.Arm(false))
	b.False(readable(b.channel.FD(), 0))
	a.post(qa, text(2, "asleep"))
	b.True(readable(b.channel.FD(), 0))
	b.Equal(1, b.events())
	b.False(readable(b.channel.FD(), 0))
}

func TestUnfinishedPostGoesOnWithoutArming(t *testing.T) {
	const size = 8 << 20
	onBothLinks(t, func(t *testing.T, join joiner) {
		a, b, qa, _ := newPair(t, join)
		settle(a, b)
		copy(a.mem, bytes.Repeat([]byte("0123456"), size/7))
		b.postRecv(0, size)
		a.post(qa, driver.SendWR{Op: driver.OpSend, SGEs: a.at(0, size)})
		until(func() bool {
			if readable(a.channel.FD(), 0) {
				a.events()
			}
			return len(b.polled) > 0
		}, b)
		b.True(bytes.Equal(a.mem, b.mem))
	})
}

func TestEveryChannelDrivesTheDevice(t *testing.T) {
	a, b, qa, _ := newPair(t, joinByRing)
	second, err := b.dev.CreateCompChannel()
	b.own(second, err)
	settle(a, b)
	b.postRecv(0, 64)
	b.NoError(b.cq.Arm(false))
	a.post(qa, text(1, "x"))
	b.True(readable(second.FD(), patience))
	n, err := second.Events(make([]uint32, 1))
	b.NoError(err)
	b.Zero(n)
	b.False(readable(second.FD(), 0))
	b.True(readable(b.channel.FD(), 0))
	b.Equal(1, b.events())
}

func TestBulkDoesNotStarveItsNeighbour(t *testing.T) {
	const size = 7 << 20
	a, b, bulk, _ := newPair(t, joinByRing)
	small, _ := joinByRing(a, b)
	b.postRecv(size, 64)
	a.post(bulk, driver.SendWR{ID: 1, Op: driver.OpWrite, Flags: driver.Signaled, SGEs: a.at(0, size), RemoteAddr: b.addr(0), RKey: b.mr.RKey()})
	a.post(small, text(2, "overtakes"))
	a.expect(2, driver.StatusSuccess, b)
	a.expect(1, driver.StatusSuccess, b)
}

func TestClosedRegionIsLeftAloneMidTransfer(t *testing.T) {
	const size = 8 << 20
	for _, op := range []driver.Op{driver.OpRead, driver.OpWrite} {
		a, b, qa, _ := newPair(t, joinByRing)
		a.post(qa, driver.SendWR{ID: 1, Op: op, SGEs: a.at(0, size), RemoteAddr: b.addr(0), RKey: b.mr.RKey()})
		settle(b)
		b.close(b.mr)
		b.NoError(unix.Mprotect(b.mem, unix.PROT_NONE))
		a.expect(1, driver.StatusRemoteAccess, b)
		b.Contains(b.asyncEvents(), driver.EventQPAccessError)
	}
}

func TestResponderClosedMidReadFailsIt(t *testing.T) {
	a, b, qa, qb := newPair(t, joinByRing)
	a.post(qa, driver.SendWR{ID: 1, Op: driver.OpRead, SGEs: a.at(0, 8<<20), RemoteAddr: b.addr(0), RKey: b.mr.RKey()})
	settle(b)
	b.close(qb)
	a.expect(1, driver.StatusRetriesExceeded, b)
}

func TestReadOnlyMemoryIsNotRegisteredForWriting(t *testing.T) {
	n := newNode(t, Options{})
	if unix.Madvise(n.mem[:1], unix.MADV_POPULATE_WRITE) != nil {
		t.Skip("the check needs Linux 5.14")
	}
	n.NoError(unix.Mprotect(n.mem, unix.PROT_READ))
	_, err := n.pd.Register(n.mem, driver.AccessLocalWrite)
	n.ErrorIs(err, syscall.EFAULT)
	n.own(n.pd.Register(n.mem, driver.AccessRemoteRead))
}

func TestDeafPeerHoldsUpDatagramsOnlyForAWhile(t *testing.T) {
	a, deaf, b := newNode(t, Options{}), newNode(t, Options{}), newNode(t, Options{})
	qa, qb := a.newQP(driver.UD), b.newQP(driver.UD)
	a.connect(qa, driver.GID{}, 0)
	b.connect(qb, driver.GID{}, 0)
	datagramTo := func(to *node) driver.SendWR {
		handle, err := a.pd.CreateAH(addressOf(to.dev.gid))
		a.own(handle, err)
		return driver.SendWR{Op: driver.OpSend, Flags: driver.Signaled, SGEs: a.at(0, maxMTU), AH: handle, DestQP: qb.Num()}
	}
	for wr := datagramTo(deaf); qa.(*qp).out.head == nil; a.poll() {
		a.post(qa, wr)
	}
	b.postRecv(0, driver.GRHSize+maxMTU)
	a.post(qa, datagramTo(b))
	a.sleepUntil(func() bool { return qa.(*qp).out.head == nil })
	b.expect(0, driver.StatusSuccess)
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		for _, size := range []int{90, 16 << 10} {
			a, b, qa, qb := newPair(t, join)
			near, far := newPump(a, qa, size, 8), newPump(b, qb, size, 8)
			a.Zero(testing.AllocsPerRun(3, func() {
				for range 64 {
					roundTrip(near, far)
				}
			}))
		}
	})
}

func TestContextWithNoCQAnswersThroughItsChannel(t *testing.T) {
	a, b, qa, qb := newPair(t, joinByRing)
	a.delivers(qa, b)
	b.close(qb)
	b.close(b.cq)
	a.post(qa, text(1, "to nobody"))
	until(func() bool {
		if readable(b.channel.FD(), 0) {
			b.events()
		}
		return len(a.polled) > 0
	}, a)
	a.expect(1, driver.StatusRetriesExceeded)
}
