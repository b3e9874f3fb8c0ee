//go:build linux

package soft

import (
	"errors"
	"io"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// faultyPair connects a, which obeys the switchboard, to b, which does not.
func faultyPair(t *testing.T, join joiner) (faults *Faults, a, b *node, qa, qb driver.QP) {
	faults = new(Faults)
	a, b = newNode(t, Options{Faults: faults}), newNode(t, Options{})
	qa, qb = join(a, b)
	return faults, a, b, qa, qb
}

func TestHeldSendCompletionsKeepTheirSlotsAndOrder(t *testing.T) {
	faults, a, b, qa, qb := faultyPair(t, joinByRing)
	faults.HoldCompletions(SendCompletions)
	for id := range qa.Caps().SendDepth {
		b.postRecv(0, 64)
		a.post(qa, text(uint64(id), "x"))
		b.expectText("x", a)
	}
	b.delivers(qb, a)
	a.Empty(a.polled)
	_, err := qa.PostSend([]driver.SendWR{text(0, "x")})
	a.ErrorIs(err, syscall.ENOMEM)
	a.EqualValues(1, faults.Counts().PostsRejected)

	faults.ReleaseCompletions()
	for id := range qa.Caps().SendDepth {
		a.expect(uint64(id), driver.StatusSuccess)
	}
	a.delivers(qa, b)
}

func TestHeldCompletionsOutliveTheirQueuePairUnlessPurged(t *testing.T) {
	for _, purge := range []bool{false, true} {
		faults := new(Faults)
		faults.Describe(func(m *Model) { m.PurgeCompletions = purge })
		a, b := newNode(t, Options{Faults: faults}), newNode(t, Options{})
		qa, _ := joinByRing(a, b)
		faults.HoldCompletions(AllCompletions)
		b.postRecv(0, 64)
		a.post(qa, text(1, "x"))
		until(func() bool { return len(a.dev.held) == 1 }, a, b)
		a.close(qa)
		faults.ReleaseCompletions()
		settle(a)
		a.Equal(purge, len(a.polled) == 0)
	}
}

func TestCancelledFailureDoesNotFire(t *testing.T) {
	faults := new(Faults)
	fired := faults.FailNth(CallRegister, 1, syscall.ENOSPC)
	faults.CancelFailures()
	require.NoError(t, build(faults, make([]byte, 8)))
	require.False(t, fired())
}

func TestDelayedCompletionWakesASleeper(t *testing.T) {
	const delay = 20 * time.Millisecond
	faults, a, b, _, qb := faultyPair(t, joinByRing)
	faults.DelayCompletions(AllCompletions, delay)
	a.postRecv(0, 64)
	start := time.Now()
	b.post(qb, text(1, "late"))
	a.sleepUntil(func() bool { return len(a.polled) > 0 })
	a.GreaterOrEqual(time.Since(start), delay)
	a.expectText("late")
	counts := faults.Counts()
	a.Equal(counts.EventsFetched, counts.EventsAcked)
}

func TestHeldOrStalledTrafficArrivesLater(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		faults, a, b, qa, qb := faultyPair(t, join)
		a.postRecv(0, 64)
		faults.HoldIncoming()
		b.post(qb, text(1, "held"))
		settle(a, b)
		a.Empty(slices.Concat(a.polled, b.polled))
		faults.ReleaseIncoming()
		a.sleepUntil(func() bool { return len(a.polled) > 0 })
		a.expectText("held")
		b.expect(1, driver.StatusSuccess, a)

		b.postRecv(0, 64)
		faults.StallLink()
		a.post(qa, text(2, "stalled"))
		settle(a, b)
		a.Empty(slices.Concat(a.polled, b.polled))
		a.Zero(a.dev.timers.deadline)
		faults.RestoreLink()
		b.expectText("stalled", a)
		a.expect(2, driver.StatusSuccess, b)
	})
}

func TestCutLinkTimesOutBothEnds(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		faults, a, b, qa, qb := faultyPair(t, join)
		a.postRecv(0, 64)
		b.postRecv(0, 64)
		faults.CutLink()
		b.post(qb, text(1, "lost"))
		b.expect(1, driver.StatusRetriesExceeded, a)
		a.post(qa, text(2, "lost"))
		a.expect(2, driver.StatusRetriesExceeded, b)
		a.Empty(slices.Concat(a.polled, b.polled))
	})
}

func TestAPlayedNICLearnsThatItsPeerHasGoneOnlyByATimeout(t *testing.T) {
	a, b := newNode(t, Options{Faults: new(Faults)}), newNode(t, Options{})
	early, _ := joinByRing(a, b)
	late, _ := joinByRing(a, b)
	a.attr.Timeout = 0 // for ever
	patient, _ := joinByRing(a, b)
	a.post(patient, text(1, "in flight"))
	a.post(early, text(2, "in flight"))
	b.closeAll()
	a.expect(2, driver.StatusRetriesExceeded)
	until(func() bool { return patient.(*qp).link.err != nil }, a)
	a.post(late, text(3, "too late"))
	a.expect(3, driver.StatusRetriesExceeded)
	a.Empty(a.polled)
}

func TestShortCutLosesNothing(t *testing.T) {
	onBothLinks(t, func(t *testing.T, join joiner) {
		faults := new(Faults)
		a, b := newNode(t, Options{Faults: faults}), newNode(t, Options{})
		a.attr.Retries, b.attr.Retries = 7, 7
		a.attr.Timeout, b.attr.Timeout = 14, 14
		qa, qb := join(a, b)
		a.postRecv(0, 64)
		b.postRecv(0, 64)
		faults.CutLink()
		a.post(qa, text(1, "out"))
		b.post(qb, text(2, "in"))
		until(func() bool { return qb.(*qp).out.pause == lostWait }, a, b)
		faults.RestoreLink()
		until(func() bool { return len(a.polled) == 2 && len(b.polled) == 2 }, a, b)
		for _, wc := range slices.Concat(a.polled, b.polled) {
			a.Equal(driver.StatusSuccess, wc.Status)
		}
		a.Equal("in", string(a.mem[:2]))
		a.Equal("out", string(b.mem[:3]))
	})
}

func TestPortFlapMovesTheGID(t *testing.T) {
	faults, a, b, qa, _ := faultyPair(t, joinByRing)
	faults.PortDown()
	faults.RemoveGID()
	port, err := a.dev.Port(1)
	a.NoError(err)
	a.Equal(driver.PortDown, port.State)
	a.post(qa, text(1, "lost"))
	a.expect(1, driver.StatusRetriesExceeded, b)

	faults.PortUp()
	gids, err := a.dev.GIDs(1)
	a.NoError(err)
	a.Empty(gids)
	faults.MoveGID(3)
	gids, err = a.dev.GIDs(1)
	a.NoError(err)
	a.Equal([]driver.GIDEntry{{Index: 3, GID: a.dev.gid}}, gids)
	a.Equal([]driver.EventType{
		driver.EventPortError, driver.EventGIDChange, driver.EventLastWQEReached, driver.EventPortActive, driver.EventGIDChange,
	}, a.asyncEvents())

	to := addressOf(b.dev.gid)
	_, err = a.pd.CreateAH(to)
	a.ErrorIs(err, syscall.EINVAL)
	to.SourceIndex = 3
	a.own(a.pd.CreateAH(to))
}

func TestInjectedFailuresRaiseEvents(t *testing.T) {
	faults, a, b, qa, _ := faultyPair(t, joinByRing)
	other, _ := joinByRing(a, b)
	faults.InjectEvent(driver.Event{Type: driver.EventSMChange, Port: 1})
	faults.FailQP(qa.Num())
	a.True(readable(a.dev.AsyncFD(), 0))
	a.Equal([]driver.EventType{driver.EventSMChange, driver.EventQPFatal, driver.EventLastWQEReached}, a.asyncEvents())
	a.False(readable(a.dev.AsyncFD(), 0))
	a.Equal(driver.StateError, a.state(qa))
	a.delivers(other, b)

	faults.OverrunCQs()
	a.Equal([]driver.EventType{driver.EventCQError, driver.EventQPFatal, driver.EventLastWQEReached}, a.asyncEvents())
	_, _, err := a.cq.Poll(make([]driver.WC, 1))
	a.ErrorIs(err, syscall.EOVERFLOW)
}

func TestRemovedDeviceFlushesAndComesBack(t *testing.T) {
	faults, a, _, qa, _ := faultyPair(t, joinByRing)
	drv := Driver{Options{Faults: faults}}
	a.post(qa, text(1, "never received"))
	faults.RemoveDevice()
	a.Contains(a.asyncEvents(), driver.EventDeviceFatal)
	a.expect(1, driver.StatusFlushed)
	names, err := drv.List()
	a.NoError(err)
	a.Empty(names)
	_, err = drv.Open(Name)
	a.ErrorIs(err, syscall.ENODEV)

	faults.RestoreDevice()
	_, err = a.dev.AllocPD()
	a.ErrorIs(err, syscall.EIO)
	names, err = drv.List()
	a.NoError(err)
	a.Equal([]string{Name}, names)
	a.own(drv.Open(Name))
}

func TestMemlockLimitCoversRegionsAndQueues(t *testing.T) {
	faults := new(Faults)
	a := newNode(t, Options{Faults: faults})
	page := int(wholePages(1))
	most := faults.Counts().LockedBytes + int64(page)
	faults.LimitMemlock(most)
	var refused *driver.MemlockError
	_, err := a.pd.Register(a.mem[page-1:page+1], 0)
	a.ErrorAs(err, &refused)
	a.Equal(driver.MemlockError{Limit: uint64(most), Wanted: uint64(2 * page)}, *refused)
	a.own(a.pd.Register(a.mem[:page], 0))
	_, err = a.dev.CreateCQ(driver.CQConfig{Entries: 1})
	a.ErrorAs(err, &refused)
	a.closeAll()
	a.Equal(Counts{}, faults.Counts())
}

func TestModelIsEnforced(t *testing.T) {
	faults := new(Faults)
	faults.Describe(func(m *Model) {
		m.MTU, m.MaxInline, m.ReuseQPNumbers = 1024, 0, true
		m.Attr.Capabilities &^= driver.CapWindows
	})
	a := newNode(t, Options{Faults: faults})
	_, err := a.pd.AllocWindow()
	a.ErrorIs(err, errors.ErrUnsupported)
	_, err = a.pd.CreateQP(driver.QPConfig{Type: driver.RC, SendCQ: a.cq, RecvCQ: a.cq, Caps: driver.QPCaps{Inline: 1}})
	a.ErrorContains(err, "the inline size is 1, and the device takes 0 to 0")

	first := a.newQP(driver.RC)
	a.close(first)
	q := a.newQP(driver.RC)
	a.Equal(first.Num(), q.Num())
	a.attr.MTU, a.attr.Path = 2048, addressOf(a.dev.gid)
	a.NoError(driver.Advance(q, driver.RC, driver.StateInit, a.attr))
	a.ErrorContains(driver.Advance(q, driver.RC, driver.StateRTR, a.attr), "MTU is 2048")
}

func TestHooksSeeCallsAndAddresses(t *testing.T) {
	faults, a, b, qa, qb := faultyPair(t, joinByRing)
	var posted []uint64
	faults.WatchPosts(func(_ driver.Op, sge driver.SGE) { posted = append(posted, sge.Addr) })
	a.postRecv(64, 64)
	b.postRecv(0, 64)
	a.post(qa, driver.SendWR{Op: driver.OpSend, SGEs: a.at(128, 1)})
	a.Equal([]uint64{a.addr(64), a.addr(128)}, posted)

	settle(a, b)
	faults.Hook(func(call Call, phase Phase) {
		if call == CallArm && phase == After {
			b.post(qb, text(1, "just after the arm"))
		}
	})
	const delay = 5 * time.Millisecond
	faults.DelayCalls(CallArm, delay)
	start := time.Now()
	a.NoError(a.cq.Arm(false))
	a.GreaterOrEqual(time.Since(start), delay)
	a.True(readable(a.channel.FD(), patience))
	a.Equal(1, a.events())
	a.EqualValues(1, faults.Counts().EventsFetched)
	a.expectText("just after the arm")
}

// build makes one of everything, and closes what it made.
func build(faults *Faults, memory []byte) (err error) {
	var open []io.Closer
	defer func() {
		for _, object := range slices.Backward(open) {
			err = errors.Join(err, object.Close())
		}
	}()
	made := func(object io.Closer, failure error) bool {
		if err = failure; err == nil {
			open = append(open, object)
		}
		return err == nil
	}
	dev, failure := Open(Options{Faults: faults})
	if !made(dev, failure) {
		return err
	}
	domain, failure := dev.AllocPD()
	if !made(domain, failure) || !made(dev.CreateCompChannel()) || !made(domain.Register(memory, 0)) ||
		!made(domain.AllocWindow()) || !made(domain.CreateSRQ(driver.SRQConfig{Depth: 1})) ||
		!made(domain.CreateAH(addressOf(dev.gid))) {
		return err
	}
	queue, failure := dev.CreateCQ(driver.CQConfig{Entries: 1})
	if !made(queue, failure) || !made(domain.CreateQP(driver.QPConfig{Type: driver.UD, SendCQ: queue, RecvCQ: queue})) {
		return err
	}
	return queue.Arm(false)
}

func TestEachCallCanFailAndLeavesNothing(t *testing.T) {
	const calls = 10
	before, stop := holdings(t), track.Watch()
	for n := 1; n <= calls+1; n++ {
		faults := new(Faults)
		fired := faults.FailNth(AnyCall, n, syscall.ENOSPC)
		err := build(faults, make([]byte, 8))
		require.Equal(t, n <= calls, fired())
		require.Equal(t, n <= calls, errors.Is(err, syscall.ENOSPC), "%v", err)
		require.Equal(t, Counts{}, faults.Counts())
	}
	require.Empty(t, stop())
	require.Equal(t, before, holdings(t))
}

func TestOpenObjectsAreTracked(t *testing.T) {
	stop := track.Watch()
	newNode(t, Options{}).newQP(driver.RC)
	require.Len(t, stop(), 7)
}

func TestCountersWrap(t *testing.T) {
	const messages = 10_000
	onBothLinks(t, func(t *testing.T, join joiner) {
		for _, bits := range []int{16, 24, 32} {
			faults := new(Faults)
			start := uint64(1)<<bits - messages/2
			faults.Describe(func(m *Model) { m.CounterStart = start })
			a, b := newNode(t, Options{Faults: faults}), newNode(t, Options{Faults: faults})
			for _, n := range []*node{a, b} {
				n.attr.SendPSN, n.attr.RecvPSN = uint32(start), uint32(start)
			}
			qa, qb := join(a, b)
			sender, receiver := newTraffic(a, qa, messages, 0, 200), newTraffic(b, qb, 0, messages, 200)
			until(func() bool { return sender.step() && receiver.step() || receiver.step() && sender.step() }, a, b)
		}
	})
}
