package drivertest

import (
	"bytes"
	"math"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var (
	connectedTypes = []driver.QPType{driver.RC, driver.UC}
	sizes          = []int{0, 1, pathMTU - 1, pathMTU, pathMTU + 1, 20*pathMTU + 7}
)

var messageCases = []testCase{
	{"a send fills exactly its length", func(p *pair) {
		for _, typ := range p.types(connectedTypes...) {
			a, b := p.connect(typ)
			for i, size := range sizes {
				id, guard := uint64(1)<<63|uint64(i), b.mem[3+size]
				b.postRecv(id, b.at(3, size+1))
				a.do(a.message(id, a.at(i, size)), driver.WCSend)
				wc := b.succeeds(id, driver.WCRecv)
				p.EqualValues(size, wc.Length)
				p.Zero(wc.Flags & (driver.WCHasImm | driver.WCHasInvalidated))
				p.True(bytes.Equal(a.mem[i:][:size], b.mem[3:][:size]), "%v, %d bytes", typ, size)
				p.Equal(guard, b.mem[3+size])
			}
			b.delivers(a)
		}
	}},
	{"a large send arrives whole", func(p *pair) {
		a, b := p.connect(driver.RC)
		b.postRecv(1, b.at(0, memorySize))
		a.do(a.message(2, a.at(0, memorySize)), driver.WCSend)
		p.EqualValues(memorySize, b.succeeds(1, driver.WCRecv).Length)
		p.True(bytes.Equal(a.mem, b.mem))
	}},
	{"an empty send needs no range on either side", func(p *pair) {
		a, b := p.connect(driver.RC)
		b.postRecv(1, nil)
		a.do(a.message(2, nil), driver.WCSend)
		p.Zero(b.succeeds(1, driver.WCRecv).Length)
	}},
	{"an immediate arrives in host order", func(p *pair) {
		for _, typ := range p.types(driver.RC, driver.UC, driver.UD) {
			a, b := p.connect(typ)
			b.postRecv(1, b.at(0, 64))
			wr := a.message(2, a.at(0, 8))
			wr.Op, wr.Imm = driver.OpSendImm, 0x01020304
			a.do(wr, driver.WCSend)
			wc := b.succeeds(1, driver.WCRecv)
			p.NotZero(wc.Flags & driver.WCHasImm)
			p.Equal(wr.Imm, wc.Imm)
		}
	}},
	{"ranges are gathered and scattered", func(p *pair) {
		a, b := p.connect(driver.RC)
		b.postRecv(1, b.at(9000, 5, 100, 2000, 5000, 3000))
		a.do(a.message(2, a.at(7000, 1500, 0, 3, 2000, 1000)), driver.WCSend)
		p.EqualValues(2503, b.succeeds(1, driver.WCRecv).Length)
		p.Equal(slices.Concat(a.mem[7000:8500], a.mem[:3], a.mem[2000:3000]),
			slices.Concat(b.mem[9000:9005], b.mem[100:2100], b.mem[5000:5498]))
	}},
	{"each request of a batch keeps its own payload", func(p *pair) {
		a, b := p.connect(driver.RC)
		inline := func(offset, length int) driver.SendWR { return a.inlined(a.message(0, nil), offset, length) }
		most := a.qp.Caps().Inline
		payloads := [][]byte{{}, a.mem[1:8], a.mem[100:300], a.mem[400:][:most], a.mem[2000:2001]}
		for i := range payloads {
			b.postRecv(uint64(i), b.at(i*2048, 2048))
		}
		a.post(inline(0, 0), inline(1, 7), a.message(0, a.at(100, 50, 150, 150)), inline(400, most), inline(2000, 1))
		for i, want := range payloads {
			a.succeeds(0, driver.WCSend)
			p.Equal(want, b.mem[i*2048:][:b.succeeds(uint64(i), driver.WCRecv).Length])
		}
	}},
	{"a spin ends at the first completions, or after its tries", func(p *pair) {
		cq := p.b.newCQ(driver.CQConfig{Entries: 64})
		a, b := p.connect(driver.RC, func(_, b *end) { b.config.RecvCQ = cq })
		wc := make([]driver.WC, 2)
		for _, tries := range []int{-1, 0, 1, 100} {
			p.Zero(p.spin(cq, wc, tries))
		}
		for id := range uint64(3) {
			b.postRecv(id, b.at(0, 8))
			wr := a.message(id, a.at(0, 8))
			wr.Op, wr.Imm = driver.OpSendImm, 0x01020300+uint32(id)
			a.do(wr, driver.WCSend)
		}
		var got []driver.WC
		for len(got) < 3 { // a spin that went on to fill wc would not end
			got = append(got, wc[:p.spin(cq, wc, math.MaxInt)]...)
		}
		for id, c := range got {
			p.Equal(driver.StatusSuccess, c.Status)
			p.EqualValues(id, c.ID)
			p.EqualValues(0x01020300+id, c.Imm)
			p.EqualValues(8, c.Length)
		}
		p.empty(cq)
	}},
	{"inline data is taken during the post", withInline(func(p *pair) {
		a, b := p.connect(driver.RC)
		for _, size := range []int{0, 1, a.qp.Caps().Inline} {
			data := bytes.Clone(a.mem[:size])
			a.post(driver.SendWR{ID: 1, Op: driver.OpSend, Flags: driver.Inline | driver.Signaled, Data: data})
			clear(data)
			b.postRecv(2, b.at(0, size+1))
			a.succeeds(1, driver.WCSend)
			p.EqualValues(size, b.succeeds(2, driver.WCRecv).Length)
			p.Equal(a.mem[:size], b.mem[:size])
		}
	})},
	{"a batch arrives in order and only signalled requests complete", func(p *pair) {
		a, b := p.connect(driver.RC)
		var recvs []driver.RecvWR
		var sends []driver.SendWR
		for i := range 24 {
			recvs = append(recvs, driver.RecvWR{ID: uint64(i), SGEs: b.at(16*i, 16)})
			wr := driver.SendWR{ID: uint64(i), Op: driver.OpSend, SGEs: a.at(16*i, 16)}
			if i%3 == 0 {
				wr = a.inlined(wr, 16*i, 16)
			}
			if i%8 == 7 {
				wr.Flags |= driver.Signaled
			}
			sends = append(sends, wr)
		}
		n, err := b.qp.PostRecv(recvs)
		p.NoError(err)
		p.Equal(len(recvs), n)
		a.post(sends...)
		for i := range uint64(24) {
			b.succeeds(i, driver.WCRecv)
			if i%8 == 7 {
				a.succeeds(i, driver.WCSend)
			}
		}
		p.Equal(a.mem[:16*24], b.mem[:16*24])
		a.quiet()
	}},
	{"an empty batch does nothing", func(p *pair) {
		a, b := p.connect(driver.RC)
		a.post()
		n, err := b.qp.PostRecv(nil)
		p.NoError(err)
		p.Zero(n)
		a.delivers(b)
	}},
	{"queues wrap round", func(p *pair) {
		a, b := p.connect(driver.RC, func(a, b *end) { a.config.Caps.SendDepth, b.config.Caps.RecvDepth = 2, 2 })
		for range 2*max(a.qp.Caps().SendDepth, b.qp.Caps().RecvDepth) + 3 {
			a.delivers(b)
		}
	}},
	{"a send waits for its receive", func(p *pair) {
		a, b := p.connect(driver.RC)
		a.post(a.message(1, a.at(0, 8)), a.message(2, a.at(8, 8)))
		b.delivers(a) // by now the first attempt has been refused
		a.quiet()
		for id := range uint64(2) {
			b.postRecv(id, b.at(8*int(id), 8))
			b.succeeds(id, driver.WCRecv)
			a.succeeds(id+1, driver.WCSend)
		}
		p.Equal(a.mem[:16], b.mem[:16])
	}},
	{"sends and receives can complete on separate queues", func(p *pair) {
		sendCQ := p.a.newCQ(driver.CQConfig{Entries: 8})
		a, b := p.connect(driver.RC, func(a, _ *end) { a.config.SendCQ = sendCQ })
		b.postRecv(1, b.at(0, 8))
		a.post(a.message(2, a.at(0, 8)))
		p.EqualValues(2, p.take(sendCQ, 1)[0].ID)
		b.succeeds(1, driver.WCRecv)
		b.delivers(a)
		p.empty(sendCQ)
	}},
	{"queue pairs share a receive queue", withSRQ(func(p *pair) {
		srq := p.b.newSRQ(8, 0)
		for _, typ := range p.types(driver.RC, driver.RC, driver.UD) {
			a, b := p.connect(typ, func(_, b *end) { b.config.SRQ = srq })
			n, err := b.qp.PostRecv([]driver.RecvWR{{SGEs: b.at(0, 8)}})
			p.ErrorIs(err, syscall.EINVAL)
			p.Zero(n)
			a.delivers(b)
		}
	})},
	{"an unreliable send with no receive is lost", withType(driver.UC, func(p *pair) {
		a, b := p.connect(driver.UC)
		a.do(a.message(1, a.at(0, 8)), driver.WCSend)
		p.Equal(driver.StateRTS, a.state())
		b.delivers(a)
	})},
}
