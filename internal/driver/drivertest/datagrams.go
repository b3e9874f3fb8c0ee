package drivertest

import (
	"net/netip"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	multicastQP  = 0xffffff
	multicastLID = 0xc001
)

var datagramCases = []testCase{
	{"a datagram lands behind the routing header", withType(driver.UD, func(p *pair) {
		a, b := p.connect(driver.UD)
		for i, size := range []int{0, 1, a.port().MTU} {
			b.postRecv(1, b.at(0, driver.GRHSize+size))
			a.do(a.message(2, a.at(i, size)), driver.WCSend)
			wc := b.succeeds(1, driver.WCRecv)
			p.EqualValues(driver.GRHSize+size, wc.Length)
			p.Equal(a.qp.Num(), wc.SourceQP)
			p.NotZero(wc.Flags & driver.WCHasGRH)
			p.Equal(a.mem[i:][:size], b.mem[driver.GRHSize:][:size])
		}
	})},
	{"a datagram can be answered from its completion", withType(driver.UD, func(p *pair) {
		a, b := p.connect(driver.UD)
		b.postRecv(1, b.at(0, 64))
		a.do(a.inlined(a.message(2, nil), 0, 12), driver.WCSend)
		wc := b.succeeds(1, driver.WCRecv)
		p.Equal(a.mem[:12], b.mem[driver.GRHSize:wc.Length])
		_, err := b.pd.ReplyAddress(wc, b.mem[:driver.GRHSize-1], 1)
		p.ErrorIs(err, syscall.EINVAL)
		sender, err := b.pd.ReplyAddress(wc, b.mem[:driver.GRHSize], 1)
		p.NoError(err)
		p.Equal(b.toPeer.GID, sender.GID)
		b.ah, b.attr.DestQP = b.newAH(sender), wc.SourceQP
		b.delivers(a)
	})},
	{"a datagram with the wrong key or queue pair is lost", withType(driver.UD, func(p *pair) {
		a, b := p.connect(driver.UD)
		gone := b.newEnd(driver.UD).create()
		wrongKey, wrongQP := a.message(1, a.at(0, 1)), a.message(1, a.at(0, 2))
		wrongKey.QKey++
		wrongQP.DestQP = gone.qp.Num()
		b.close(gone.qp)
		b.postRecv(2, b.at(0, 64))
		for _, wr := range []driver.SendWR{wrongKey, wrongQP, a.message(1, a.at(0, 3))} {
			a.do(wr, driver.WCSend)
		}
		p.EqualValues(driver.GRHSize+3, b.succeeds(2, driver.WCRecv).Length)
	})},
	{"a datagram larger than the MTU is not delivered", withType(driver.UD, func(p *pair) {
		a, b := p.connect(driver.UD)
		other, _ := p.connect(driver.UD)
		other.attr.DestQP = b.qp.Num()
		size := a.port().MTU + 1
		b.postRecv(1, b.at(0, driver.GRHSize+size))
		a.post(a.message(2, a.at(0, size)))
		a.expect(2, either(p.is(DropsOversizedDatagrams), driver.StatusSuccess, driver.StatusLocalLength))
		other.do(other.message(3, a.at(0, 3)), driver.WCSend)
		p.EqualValues(driver.GRHSize+3, b.succeeds(1, driver.WCRecv).Length)
	})},
	{"a datagram needs an address handle", withType(driver.UD, func(p *pair) {
		a, b := p.connect(driver.UD)
		wr := a.message(1, a.at(0, 8))
		wr.AH = nil
		p.ErrorIs(a.refuses(wr), syscall.EINVAL)
		a.delivers(b)
	})},
	{"a multicast reaches each member once", withType(driver.UD, func(p *pair) {
		a, first := p.connect(driver.UD)
		_, second := p.connect(driver.UD)
		group := driver.GID(netip.MustParseAddr("ff15::7471").As16())
		if p.target.Group != nil {
			group = p.target.Group(p.t, p.b.dev)
		}
		if !p.has(driver.CapMulticast) {
			p.Error(first.qp.AttachMulticast(group, multicastLID))
			return
		}
		p.ErrorIs(first.qp.AttachMulticast(first.toPeer.GID, 1), syscall.EINVAL, "not a group")
		to := a.toPeer
		to.GID, to.LID, to.HopLimit = group, multicastLID, 1
		wr := a.message(1, a.at(0, 8))
		wr.AH, wr.DestQP = a.newAH(to), multicastQP
		for i, member := range []*end{first, second} {
			p.NoError(member.qp.AttachMulticast(group, multicastLID))
			member.postRecv(2, member.at(64*i, 64))
			member.postRecv(3, member.at(1024, 64))
		}
		a.do(wr, driver.WCSend)
		for i, member := range []*end{first, second} {
			member.succeeds(2, driver.WCRecv)
			p.Equal(a.mem[:8], member.mem[64*i+driver.GRHSize:][:8])
		}
		p.NoError(first.qp.DetachMulticast(group, multicastLID))
		a.do(wr, driver.WCSend)
		second.succeeds(3, driver.WCRecv)
		a.do(a.message(4, a.at(0, 3)), driver.WCSend)
		p.EqualValues(driver.GRHSize+3, first.succeeds(3, driver.WCRecv).Length)
		p.NoError(second.qp.DetachMulticast(group, multicastLID))
	})},
}
