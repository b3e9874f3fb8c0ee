package drivertest

import (
	"bytes"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// remoteOps are the one-sided operations that the device has.
func (p *pair) remoteOps() []driver.Op {
	ops := []driver.Op{driver.OpWrite, driver.OpRead}
	if p.has(driver.CapAtomics) {
		ops = append(ops, driver.OpFetchAdd)
	}
	return ops
}

// deniedCase tries each one-sided operation on a region that spoil has put out of its reach.
func deniedCase(name string, spoil func(b *end, op driver.Op) (*region, driver.SendWR)) testCase {
	return testCase{name, func(p *pair) {
		for _, op := range p.remoteOps() {
			a, b := p.connect(driver.RC)
			r, wr := spoil(b, op)
			wr.SGEs = a.at(0, 8)
			wr.Operand = 1
			local, remote := bytes.Clone(a.mem[:8]), bytes.Clone(r.mem)
			a.fails(wr, driver.StatusRemoteAccess)
			b.awaitError()
			p.Equal(local, a.mem[:8])
			p.True(bytes.Equal(remote, r.mem))
		}
	}}
}

func impatient(a, _ *end) { a.attr.Timeout, a.attr.Retries = 10, 1 }

var failureCases = []testCase{
	deniedCase("a wrong remote key is denied", func(b *end, op driver.Op) (*region, driver.SendWR) {
		wr := b.remote(op, 0, nil)
		wr.RKey = driver.NextKey(wr.RKey)
		return b.region, wr
	}),
	deniedCase("a range past the region is denied", func(b *end, op driver.Op) (*region, driver.SendWR) {
		return b.region, b.remote(op, memorySize, nil)
	}),
	deniedCase("a range before the region is denied", func(b *end, op driver.Op) (*region, driver.SendWR) {
		return b.region, b.remote(op, -8, nil)
	}),
	deniedCase("a region without the right is denied", func(b *end, op driver.Op) (*region, driver.SendWR) {
		needed := map[driver.Op]driver.Access{
			driver.OpWrite: driver.AccessRemoteWrite, driver.OpRead: driver.AccessRemoteRead,
			driver.OpFetchAdd: driver.AccessRemoteAtomic,
		}[op]
		r := b.register(b.pd, 64, driver.AccessLocalWrite|b.remoteRights()&^needed)
		return r, r.remote(op, 0, nil)
	}),
	deniedCase("a region of another domain is denied", func(b *end, op driver.Op) (*region, driver.SendWR) {
		r := b.register(b.newPD(), 64, driver.AccessLocalWrite|b.remoteRights())
		return r, r.remote(op, 0, nil)
	}),
	deniedCase("a closed region is denied", func(b *end, op driver.Op) (*region, driver.SendWR) {
		r := b.register(b.pd, 64, driver.AccessLocalWrite|b.remoteRights())
		wr := r.remote(op, 0, nil)
		b.close(r.mr)
		return r, wr
	}),
	{"a queue pair without the right rejects the request", func(p *pair) {
		for _, op := range p.remoteOps() {
			a, b := p.connect(driver.RC, func(_, b *end) { b.attr.Access = 0 })
			a.fails(b.remote(op, 0, a.at(0, 8)), driver.StatusRemoteInvalidRequest)
		}
	}},
	{"a bad local range fails a send", func(p *pair) {
		wrongKey := p.a.at(0, 8)
		wrongKey[0].LKey = driver.NextKey(wrongKey[0].LKey)
		badKey := either(p.is(ReportsBadKeyAsOperationError), driver.StatusLocalOperation, driver.StatusLocalProtection)
		for _, c := range []struct {
			sges   []driver.SGE
			status driver.Status
		}{
			{wrongKey, badKey},
			{p.a.register(p.a.newPD(), 64, 0).at(0, 8), badKey},
			{p.a.at(memorySize-4, 8), driver.StatusLocalProtection},
		} {
			a, b := p.connect(driver.RC)
			b.postRecv(1, b.at(0, 8))
			a.failsLocally(a.message(2, c.sges), c.status)
			b.quiet()
		}
	}},
	{"a read needs local write", func(p *pair) {
		a, b := p.connect(driver.RC)
		r := a.register(a.pd, 64, 0)
		before := bytes.Clone(r.mem)
		a.fails(b.remote(driver.OpRead, 0, r.at(0, 8)), driver.StatusLocalProtection)
		p.Equal(before, r.mem)
	}},
	{"a receive needs local write", func(p *pair) {
		a, b := p.connect(driver.RC)
		r := b.register(b.pd, 64, 0)
		before := bytes.Clone(r.mem)
		b.postRecv(1, r.at(0, 8))
		a.fails(a.message(2, a.at(0, 8)), driver.StatusRemoteOperation)
		b.expect(1, either(p.is(DetailsReceiveErrors), driver.StatusLocalProtection, driver.StatusLocalOperation))
		p.Equal(before, r.mem)
	}},
	{"a message larger than its receive fails both ends", func(p *pair) {
		a, b := p.connect(driver.RC)
		beyond := bytes.Clone(b.mem[8:64])
		b.postRecv(1, b.at(0, 8))
		b.postRecv(2, b.at(100, 64))
		byLength := p.is(DetailsReceiveErrors)
		a.fails(a.message(3, a.at(0, 64)),
			either(byLength, driver.StatusRemoteInvalidRequest, driver.StatusRemoteOperation))
		b.expect(1, either(byLength, driver.StatusLocalLength, driver.StatusLocalOperation))
		b.expect(2, driver.StatusFlushed)
		p.Equal(beyond, b.mem[8:64])
	}},
	{"retries for a missing receive run out", func(p *pair) {
		for _, retries := range []uint8{0, 2} {
			a, b := p.connect(driver.RC, func(a, _ *end) { a.attr.RNRRetries = retries })
			a.fails(a.message(1, a.at(0, 8)), driver.StatusRNRRetriesExceeded)
			p.Equal(driver.StateRTS, b.state())
		}
	}},
	{"retries to a destroyed peer run out", func(p *pair) {
		a, b := p.connect(driver.RC, impatient)
		b.close(b.qp)
		a.fails(a.message(1, a.at(0, 8)), driver.StatusRetriesExceeded)
	}},
	{"retries to a failed peer run out", func(p *pair) {
		a, b := p.connect(driver.RC, impatient)
		b.moveTo(driver.StateError)
		a.fails(b.remote(driver.OpRead, 0, a.at(0, 8)), driver.StatusRetriesExceeded)
	}},
	{"a failure flushes what follows it, signalled or not", func(p *pair) {
		recvCQ := p.a.newCQ(driver.CQConfig{Entries: 8})
		a, b := p.connect(driver.RC, func(a, _ *end) { a.config.RecvCQ = recvCQ })
		a.postRecv(9, a.at(0, 8))
		good := b.remote(driver.OpWrite, 0, a.at(0, 8))
		a.do(good, driver.WCWrite)
		bad, after := b.remote(driver.OpWrite, memorySize, a.at(0, 8)), b.remote(driver.OpWrite, 8, a.at(8, 8))
		bad.ID, bad.Flags, after.ID, after.Flags = 1, 0, 2, 0
		untouched := bytes.Clone(b.mem[8:16])
		a.post(bad, after)
		a.expect(1, driver.StatusRemoteAccess)
		a.expect(2, driver.StatusFlushed)
		wc := p.take(recvCQ, 1)[0]
		p.Equal([]any{uint64(9), driver.StatusFlushed, a.qp.Num()}, []any{wc.ID, wc.Status, wc.QP})
		p.Equal(untouched, b.mem[8:16])
	}},
	{"the error state flushes each queue in order", func(p *pair) {
		a, _ := p.connect(driver.RC)
		for id := range uint64(4) {
			a.post(a.message(id, a.at(0, 8)))
		}
		a.moveTo(driver.StateError)
		for id := range uint64(4) {
			a.expect(id, driver.StatusFlushed)
		}
		_, b := p.connect(driver.RC)
		for id := range uint64(4) {
			b.postRecv(id, b.at(0, 8))
		}
		b.moveTo(driver.StateError)
		for id := range uint64(4) {
			b.expect(id, driver.StatusFlushed)
		}
	}},
	{"requests posted after a failure are flushed", func(p *pair) {
		a, _ := p.connect(driver.RC)
		a.moveTo(driver.StateError)
		if p.quirk(driver.QuirkRefusesLatePosts) {
			p.ErrorIs(a.refuses(a.message(1, a.at(0, 8))), syscall.EINVAL)
			_, err := a.qp.PostRecv([]driver.RecvWR{{SGEs: a.at(0, 8)}})
			p.ErrorIs(err, syscall.EINVAL)
			return
		}
		a.fails(a.message(1, a.at(0, 8)), driver.StatusFlushed)
		a.postRecv(2, a.at(0, 8))
		if p.is(FlushesLateReceivesOnModify) {
			a.moveTo(driver.StateError)
		}
		a.expect(2, driver.StatusFlushed)
	}},
	{"a reset drops outstanding requests and allows reuse", func(p *pair) {
		a, b := p.connect(driver.RC)
		if p.quirk(driver.QuirkNoReset) {
			p.ErrorIs(a.qp.Modify(driver.QPAttr{State: driver.StateReset}, driver.AttrState), syscall.EOPNOTSUPP)
			a.delivers(b)
			return
		}
		a.postRecv(1, a.at(0, 8))
		a.post(a.message(2, a.at(0, 8)))
		a.moveTo(driver.StateReset)
		p.Equal(driver.StateReset, a.state())
		// A new peer, since a retry of the old send may still be on its way to the old one.
		b = b.newEnd(driver.RC).create()
		a.connectTo(b)
		b.connectTo(a)
		a.delivers(b)
		b.delivers(a)
	}},
	{"completions may outlast their queue pair", func(p *pair) {
		for _, destroy := range []bool{false, true} {
			cq := p.b.newCQ(driver.CQConfig{Entries: 8})
			a, b := p.connect(driver.RC, func(_, b *end) { b.config.RecvCQ = cq })
			b.postRecv(1, b.at(0, 8))
			a.do(a.message(2, a.at(0, 8)), driver.WCSend)
			a.do(b.remote(driver.OpRead, 0, a.at(0, 8)), driver.WCRead) // the receive has completed by now
			if destroy || p.quirk(driver.QuirkNoReset) {
				b.close(b.qp)
			} else {
				b.moveTo(driver.StateReset)
			}
			n, _, err := cq.Poll(make([]driver.WC, 2))
			p.NoError(err)
			p.Equal(either(p.is(DropsCompletionsOfResetQP), 0, 1), n)
		}
	}},
}
