package drivertest

import (
	"errors"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func shallow(a, _ *end) { a.config.Caps.SendDepth = 4 }

// tooMany is one more range than limit allows.
func (r *region) tooMany(limit int) []driver.SGE { return slices.Repeat(r.at(0, 1), limit+1) }

// overflow times its size is more than any queue holds.
const overflow = 16

// filled checks that a queue took its size in requests, and then said that it was full.
func (p *pair) filled(size, taken int, err error) {
	p.t.Helper()
	p.ErrorIs(err, syscall.ENOMEM)
	if p.is(HasUnreportedSlots) {
		p.GreaterOrEqual(taken, size)
	} else {
		p.Equal(size, taken)
	}
}

var limitCases = []testCase{
	{"a full send queue refuses a request", func(p *pair) {
		a, b := p.connect(driver.RC, shallow)
		depth, taken := a.qp.Caps().SendDepth, 0
		var err error
		for n := 0; err == nil && taken < overflow*depth; taken += n {
			n, err = a.qp.PostSend([]driver.SendWR{a.message(uint64(taken), a.at(0, 8))})
		}
		p.filled(depth, taken, err)
		for id := range uint64(taken) {
			b.postRecv(id, b.at(0, 8))
			b.succeeds(id, driver.WCRecv)
			a.succeeds(id, driver.WCSend)
		}
		a.delivers(b)
	}},
	{"a batch that overflows is taken in part, or by the builders not at all", func(p *pair) {
		a, b := p.connect(driver.RC, shallow)
		depth := a.qp.Caps().SendDepth
		n, err := a.qp.PostSend(slices.Repeat([]driver.SendWR{a.message(1, a.at(0, 8))}, overflow*depth))
		if p.extended {
			p.ErrorIs(err, syscall.ENOMEM)
			p.Zero(n)
		} else {
			p.filled(depth, n, err)
		}
		for range n {
			b.postRecv(1, b.at(0, 8))
			b.succeeds(1, driver.WCRecv)
			a.succeeds(1, driver.WCSend)
		}
		a.delivers(b)
	}},
	{"a batch stops at an invalid request and what it took completes", func(p *pair) {
		a, b := p.connect(driver.RC)
		good := b.remote(driver.OpWrite, 0, a.at(0, 8))
		n, err := a.qp.PostSend([]driver.SendWR{good, a.message(1, a.tooMany(a.qp.Caps().SendSGE)), good})
		p.ErrorIs(err, syscall.EINVAL)
		p.Contains(either(p.extended, []int{0, 1}, []int{1}), n)
		for range n {
			a.succeeds(0, driver.WCWrite)
		}
		a.delivers(b)
	}},
	{"a send slot is freed by polling a later completion", func(p *pair) {
		cq := p.a.newCQ(driver.CQConfig{Entries: 256})
		a, b := p.connect(driver.RC, shallow, func(a, _ *end) { a.config.SendCQ = cq })
		depth := a.qp.Caps().SendDepth
		for i := range depth {
			wr := a.message(1, a.at(0, 8))
			wr.Flags = either(i == depth-1, driver.Signaled, 0)
			b.postRecv(1, b.at(0, 8))
			a.post(wr)
			b.succeeds(1, driver.WCRecv)
		}
		b.delivers(a) // by now every send has been acknowledged
		write := b.remote(driver.OpWrite, 0, a.at(0, 8))
		if p.is(FreesSendSlotsEarly) {
			p.until("a free slot", func() bool {
				_, err := a.qp.PostSend([]driver.SendWR{write})
				return !errors.Is(err, syscall.ENOMEM)
			})
			p.take(cq, 2)
		} else {
			p.ErrorIs(a.refuses(write), syscall.ENOMEM)
			p.take(cq, 1)
		}
		a.post(slices.Repeat([]driver.SendWR{write}, depth)...)
		p.take(cq, depth)
	}},
	{"a full receive queue takes part of a batch", func(p *pair) {
		_, b := p.connect(driver.RC)
		type recvQueue struct {
			post  func([]driver.RecvWR) (int, error)
			depth int
		}
		queues := []recvQueue{{b.qp.PostRecv, b.qp.Caps().RecvDepth}}
		if p.hasSRQ() {
			srq := b.newSRQ(4, 0)
			queues = append(queues, recvQueue{srq.PostRecv, srq.Depth()})
		}
		for _, queue := range queues {
			good := driver.RecvWR{SGEs: b.at(0, 8)}
			n, err := queue.post([]driver.RecvWR{good, {SGEs: b.tooMany(b.dev.Attr().MaxSGE)}, good})
			p.ErrorIs(err, syscall.EINVAL)
			p.Equal(1, n)
			n, err = queue.post(slices.Repeat([]driver.RecvWR{good}, overflow*queue.depth))
			p.filled(queue.depth, 1+n, err)
		}
	}},
	{"a malformed request is refused and the queue pair lives", func(p *pair) {
		a, b := p.connect(driver.RC)
		inlineRead := b.remote(driver.OpRead, 0, nil)
		inlineRead.Flags |= driver.Inline
		for _, wr := range []driver.SendWR{
			a.message(1, a.tooMany(a.qp.Caps().SendSGE)),
			{Op: driver.OpSend, Flags: driver.Inline, Data: make([]byte, a.qp.Caps().Inline+1)},
			inlineRead,
			b.remote(driver.OpFetchAdd, 4, a.at(0, 8)),
			b.remote(driver.OpCompareSwap, 0, a.at(0, 4)),
			{Op: driver.OpBind},
			{Op: driver.OpRecv},
			{Op: 200},
		} {
			p.ErrorIs(a.refuses(wr), syscall.EINVAL, "%v", wr.Op)
		}
		a.delivers(b)
	}},
	{"an operation that the type lacks is refused", func(p *pair) {
		lacking := map[driver.QPType][]driver.Op{
			driver.UC: {driver.OpRead, driver.OpFetchAdd, driver.OpCompareSwap},
			driver.UD: {driver.OpRead, driver.OpFetchAdd, driver.OpWrite, driver.OpWriteImm},
		}
		for _, typ := range p.types(driver.UC, driver.UD) {
			a, b := p.connect(typ)
			for _, op := range lacking[typ] {
				wr := a.message(1, a.at(0, 8))
				wr.Op, wr.RemoteAddr, wr.RKey = op, b.addr(0), b.mr.RKey()
				p.ErrorIs(a.refuses(wr), syscall.EINVAL, "%v on %v", op, typ)
			}
			a.delivers(b)
		}
	}},
}
