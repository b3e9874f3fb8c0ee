//go:build linux

package soft

import (
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func playing(t *testing.T, edit func(*Model)) *node {
	faults := new(Faults)
	faults.Describe(edit)
	return newNode(t, Options{Faults: faults})
}

func TestAQueuePairTakesOnlyAnIndexOfThePartitionTable(t *testing.T) {
	n := playing(t, func(m *Model) { m.PKeys = []uint16{0x7fff, 0x8001} })
	keys, err := n.dev.PKeys(1)
	n.NoError(err)
	n.Equal([]uint16{0x7fff, 0x8001}, keys)
	q := n.newQP(driver.RC)
	n.ErrorIs(driver.Advance(q, driver.RC, driver.StateInit, driver.QPAttr{Port: 1, PKeyIndex: 2}), syscall.EINVAL)
	n.NoError(driver.Advance(q, driver.RC, driver.StateInit, driver.QPAttr{Port: 1, PKeyIndex: 1}))
}

func TestCorruptsInlineSparesRegisteredMemory(t *testing.T) {
	a, b := playing(t, func(m *Model) { m.CorruptsInline = true }), newNode(t, Options{})
	qa, _ := joinByRing(a, b)
	b.postRecv(0, 64)
	a.post(qa, text(1, "hello"))
	a.expect(1, driver.StatusSuccess, b)
	b.expect(0, driver.StatusSuccess)
	b.NotEqual("hello", string(b.mem[:5]))

	b.postRecv(0, 64)
	a.post(qa, driver.SendWR{Op: driver.OpSend, SGEs: a.at(0, copy(a.mem, "hello"))})
	b.expectText("hello", a)
}

func TestFailsBindsEndsTheQueuePair(t *testing.T) {
	for _, fails := range []bool{false, true} {
		n := playing(t, func(m *Model) { m.FailsBinds = fails })
		q := n.newQP(driver.RC)
		n.connect(q, n.dev.gid, q.Num())
		region, err := n.pd.Register(n.mem, rights|driver.AccessWindowBind)
		n.own(region, err)
		w, err := n.pd.AllocWindow()
		n.own(w, err)
		n.post(q, driver.SendWR{
			Op: driver.OpBind, Flags: driver.Signaled, Window: w, Region: region, RKey: driver.NextKey(w.RKey()),
			RemoteAddr: n.addr(0), Length: 8, Access: driver.AccessRemoteRead,
		})
		n.Equal(fails, n.next().Status == driver.StatusWindowBind)
		n.Equal(fails, n.state(q) == driver.StateError)
	}
}

func TestPathMTULosesOnlyLargerPackets(t *testing.T) {
	narrow := func(m *Model) { m.PathMTU = 512 }
	long := func(n *node) driver.SendWR {
		return driver.SendWR{ID: 1, Op: driver.OpSend, Flags: driver.Signaled, SGEs: n.at(1<<20, 4096)}
	}
	onBothLinks(t, func(t *testing.T, join joiner) {
		near, far := playing(t, narrow), newNode(t, Options{})
		for _, ends := range [][2]*node{{near, far}, {far, near}} {
			from, to := ends[0], ends[1]
			from.attr.MTU, to.attr.MTU = 512, 512
			q, _ := join(from, to)
			to.postRecv(0, 4096)
			from.post(q, long(from))
			from.expect(1, driver.StatusSuccess, to)
			to.expect(0, driver.StatusSuccess)

			from.attr.MTU, to.attr.MTU = 1024, 1024
			q, _ = join(from, to)
			to.postRecv(0, 4096)
			from.post(q, text(2, strings.Repeat("x", 512)), long(from))
			from.expect(2, driver.StatusSuccess, to)
			from.expect(1, driver.StatusRetriesExceeded, to)
			to.expect(0, driver.StatusSuccess)
		}
	})
	t.Run("within a context", func(t *testing.T) {
		n := playing(t, narrow)
		self := n.newQP(driver.RC)
		n.connect(self, n.dev.gid, self.Num())
		sibling, _ := joinByRing(n, n)
		for _, q := range []driver.QP{self, sibling} {
			n.postRecv(0, 4096)
			n.post(q, long(n))
			n.expect(0, driver.StatusSuccess)
			n.expect(1, driver.StatusSuccess)
		}
	})
}

func TestOnlyBroadcomLosesTheSharedReceiveOfABrokenMessage(t *testing.T) {
	for _, family := range Families[:2] {
		faults := new(Faults)
		faults.Describe(family.Play)
		a, b := newNode(t, Options{}), newNode(t, Options{Faults: faults})
		qa, qb := joinByRing(a, b)
		b.postRecv(0, 4<<20)
		a.post(qa, driver.SendWR{Op: driver.OpSend, SGEs: a.at(0, 4<<20)})
		until(func() bool { return qb.(*qp).in.receive != nil }, b)
		faults.FailQP(0)
		settle(b)
		b.Equal(family.Name == "broadcom", len(b.polled) == 0, family.Name)
		b.Zero(b.srq.(*srq).queue.slots.used)
	}
}
