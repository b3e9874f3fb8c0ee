package drivertest

import (
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var objectCases = []testCase{
	{"the device describes itself", func(p *pair) {
		attr := p.a.dev.Attr()
		p.NotEmpty(attr.Name)
		for _, limit := range []int{
			attr.Ports, attr.CompVectors, attr.MaxQP, attr.MaxQPDepth, attr.MaxSGE, attr.MaxCQEntries,
			attr.MaxReadsIn, attr.MaxReadsOut,
		} {
			p.Positive(limit, "%+v", attr)
		}
		p.Equal(p.hasSRQ(), attr.MaxSRQSGE > 0)
		p.Zero(attr.Capabilities & attr.Quirks.Withheld())
		p.Equal(p.has(driver.CapMulticast), attr.MaxMulticastSets > 0)
		port := p.a.port()
		p.Equal(driver.PortActive, port.State)
		p.Contains([]int{256, 512, 1024, 2048, 4096}, port.MTU)
		p.GreaterOrEqual(port.MaxMTU, port.MTU)
		p.GreaterOrEqual(port.MaxMessage, int64(memorySize))
		p.NotZero(p.a.gid().GID)
		keys, err := p.a.dev.PKeys(1)
		p.NoError(err)
		p.True(slices.ContainsFunc(keys, func(key uint16) bool { return key&0x7fff != 0 }), "no partition in %#x", keys)
	}},
	{"a port that does not exist is refused", func(p *pair) {
		for _, port := range []uint8{0, uint8(p.a.dev.Attr().Ports + 1)} {
			_, err := p.a.dev.Port(port)
			p.ErrorIs(err, syscall.EINVAL)
			_, err = p.a.dev.GIDs(port)
			p.ErrorIs(err, syscall.EINVAL)
			_, err = p.a.dev.PKeys(port)
			p.ErrorIs(err, syscall.EINVAL)
		}
	}},
	{"sizes granted cover the request", func(p *pair) {
		p.GreaterOrEqual(p.a.newCQ(driver.CQConfig{Entries: 100}).Entries(), 100)
		if p.hasSRQ() {
			p.GreaterOrEqual(p.a.newSRQ(100, 0).Depth(), 100)
		}
		e := p.a.newEnd(driver.RC).create()
		asked, got := e.config.Caps, e.qp.Caps()
		p.GreaterOrEqual(got.SendDepth, asked.SendDepth)
		p.GreaterOrEqual(got.RecvDepth, asked.RecvDepth)
		p.GreaterOrEqual(got.SendSGE, asked.SendSGE)
		p.GreaterOrEqual(got.RecvSGE, asked.RecvSGE)
		p.GreaterOrEqual(got.Inline, asked.Inline)
		p.NotEqual(e.qp.Num(), p.a.newEnd(driver.RC).create().qp.Num())
		p.Less(e.qp.Num(), uint32(1<<24))
	}},
	{"sizes beyond the limits are refused", func(p *pair) {
		attr := p.a.dev.Attr()
		for _, config := range []driver.CQConfig{
			{Entries: 0}, {Entries: -1}, {Entries: attr.MaxCQEntries + 1}, {Entries: 1, Vector: attr.CompVectors},
		} {
			_, err := p.a.dev.CreateCQ(config)
			p.ErrorIs(err, syscall.EINVAL, "%+v", config)
		}
		for _, config := range []driver.SRQConfig{
			{Depth: 0, MaxSGE: 1}, {Depth: attr.MaxSRQDepth + 1, MaxSGE: 1}, {Depth: 1, MaxSGE: attr.MaxSRQSGE + 1},
		} {
			_, err := p.a.pd.CreateSRQ(config)
			p.ErrorIs(err, either(p.hasSRQ(), syscall.EINVAL, syscall.EOPNOTSUPP), "%+v", config)
		}
		for _, change := range []func(*driver.QPConfig){
			func(c *driver.QPConfig) { c.Caps.SendDepth = attr.MaxQPDepth + 1 },
			func(c *driver.QPConfig) { c.Caps.RecvDepth = attr.MaxQPDepth + 1 },
			func(c *driver.QPConfig) { c.Caps.SendDepth = -1 },
			func(c *driver.QPConfig) { c.Caps.SendSGE = attr.MaxSGE + 1 },
			func(c *driver.QPConfig) { c.Caps.RecvSGE = attr.MaxSGE + 1 },
			func(c *driver.QPConfig) { c.Caps.Inline = 1 << 20 },
			func(c *driver.QPConfig) { c.Type = 0 },
			func(c *driver.QPConfig) { c.SendCQ = nil },
			func(c *driver.QPConfig) { c.RecvCQ = p.b.cq },
		} {
			config := p.a.newEnd(driver.RC).config
			change(&config)
			_, err := p.a.pd.CreateQP(config)
			p.ErrorIs(err, syscall.EINVAL, "%+v", config)
		}
	}},
	{"an extended queue pair needs the capability", func(p *pair) {
		e := p.a.newEnd(driver.RC)
		p.False(e.create().qp.Extended())
		e.config.Extended = true
		if p.has(driver.CapExtendedQP) {
			p.True(e.create().qp.Extended())
			return
		}
		_, err := e.pd.CreateQP(e.config)
		p.ErrorIs(err, syscall.EOPNOTSUPP)
	}},
	{"registration checks range and rights", func(p *pair) {
		_, err := p.a.pd.Register(nil, 0)
		p.ErrorIs(err, syscall.EINVAL)
		for _, access := range []driver.Access{driver.AccessRemoteWrite, driver.AccessRemoteAtomic} {
			_, err := p.a.pd.Register(p.a.mem, access)
			p.ErrorIs(err, syscall.EINVAL, "%v without local write", access)
		}
		again, err := p.a.pd.Register(p.a.mem, driver.AccessRemoteRead|driver.AccessRelaxedOrdering)
		p.a.own(again, err)
		p.NotEqual(p.a.mr.LKey(), again.LKey())
		p.NotEqual(p.a.mr.RKey(), again.RKey())
	}},
	{"an object in use refuses to close and stays usable", func(p *pair) {
		channel := p.b.newChannel()
		sendCQ := p.b.newCQ(driver.CQConfig{Entries: 8, Channel: channel})
		var srq driver.SRQ
		if p.hasSRQ() {
			srq = p.b.newSRQ(4, 0)
		}
		a, b := p.connect(driver.RC, func(_, b *end) { b.config.SendCQ, b.config.SRQ = sendCQ, srq })
		p.ErrorIs(channel.Close(), syscall.EBUSY)
		p.ErrorIs(sendCQ.Close(), syscall.EBUSY)
		p.ErrorIs(b.cq.Close(), syscall.EBUSY)
		if srq != nil {
			p.ErrorIs(srq.Close(), syscall.EBUSY)
		}
		p.ErrorIs(b.pd.Close(), syscall.EBUSY)
		p.ErrorIs(b.dev.Close(), syscall.EBUSY)
		a.delivers(b)
	}},
	{"each state needs exactly its attributes", func(p *pair) {
		for _, typ := range p.types(driver.RC, driver.UC, driver.UD) {
			e := p.a.newEnd(typ).create()
			e.attr.DestQP = p.b.newEnd(typ).create().qp.Num()
			for to := driver.StateInit; to <= driver.StateRTS; to++ {
				required, optional, _ := driver.Transition(typ, to-1, to)
				e.attr.State = to
				for bit := driver.AttrAccess; bit <= driver.AttrDestQP; bit <<= 1 {
					if optional&bit == 0 && everyAttr&bit != 0 {
						p.ErrorIs(e.qp.Modify(e.attr, required^bit), syscall.EINVAL, "%v to %v, %v", typ, to, bit)
					}
				}
				p.Equal(to-1, e.state())
				p.NoError(e.qp.Modify(e.attr, required|optional), "%v to %v", typ, to)
				p.Equal(to, e.state())
			}
		}
	}},
	{"a state cannot be skipped", func(p *pair) {
		e := p.a.newEnd(driver.RC).create()
		p.ErrorIs(driver.Advance(e.qp, driver.RC, driver.StateRTR, e.attr), syscall.EINVAL)
		e.advance(driver.StateInit)
		p.ErrorIs(driver.Advance(e.qp, driver.RC, driver.StateRTS, e.attr), syscall.EINVAL)
		e.moveTo(driver.StateError)
		p.ErrorIs(driver.Advance(e.qp, driver.RC, driver.StateInit, e.attr), syscall.EINVAL)
		p.Equal(driver.StateError, e.state())
	}},
	{"bad attribute values are refused", func(p *pair) {
		e := p.a.newEnd(driver.RC).create()
		e.attr.DestQP = p.b.newEnd(driver.RC).create().qp.Num()
		attr := e.attr
		attr.Port = uint8(e.dev.Attr().Ports + 1)
		p.ErrorIs(driver.Advance(e.qp, driver.RC, driver.StateInit, attr), syscall.EINVAL)
		e.advance(driver.StateInit)
		attr = e.attr
		attr.MTU = 1500
		p.ErrorIs(driver.Advance(e.qp, driver.RC, driver.StateRTR, attr), syscall.EINVAL)
		attr = e.attr
		attr.Path.SourceIndex = 255
		p.Error(driver.Advance(e.qp, driver.RC, driver.StateRTR, attr))
		e.advance(driver.StateRTR)
	}},
	{"a query reads back what was set", func(p *pair) {
		a, _ := p.connect(driver.RC, func(a, _ *end) { a.attr.RNRRetries, a.attr.MaxReadsIn = 5, 2 })
		a.attr.MinRNRTimer = 3
		p.NoError(a.qp.Modify(a.attr, driver.AttrMinRNRTimer))
		got, err := a.qp.Query()
		p.NoError(err)
		p.Equal(a.attr.Path.GID, got.Path.GID)
		want := a.attr
		want.State, want.Path, want.QKey = driver.StateRTS, got.Path, got.QKey
		p.Equal(want, got)
	}},
	{"posting too early is refused", func(p *pair) {
		a, b := p.a.newEnd(driver.RC).create(), p.b.newEnd(driver.RC).create()
		n, err := b.qp.PostRecv([]driver.RecvWR{{SGEs: b.at(0, 8)}})
		p.ErrorIs(err, syscall.EINVAL)
		p.Zero(n)
		a.attr.DestQP, b.attr.DestQP = b.qp.Num(), a.qp.Num()
		for state := driver.StateInit; state <= driver.StateRTS; state++ {
			p.ErrorIs(a.refuses(a.message(1, nil)), syscall.EINVAL)
			a.advance(state)
		}
		b.advance(driver.StateInit)
		b.postRecv(2, b.at(0, 8))
		b.advance(driver.StateRTR) // enough to receive
		a.do(a.message(3, a.at(0, 8)), driver.WCSend)
		b.succeeds(2, driver.WCRecv)
	}},
}

const everyAttr = driver.AttrAccess | driver.AttrPKeyIndex | driver.AttrPort | driver.AttrQKey |
	driver.AttrPath | driver.AttrMTU | driver.AttrTimeout | driver.AttrRetries | driver.AttrRNRRetries |
	driver.AttrRecvPSN | driver.AttrMaxReadsOut | driver.AttrMinRNRTimer | driver.AttrSendPSN |
	driver.AttrMaxReadsIn | driver.AttrDestQP
