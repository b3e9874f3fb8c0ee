package drivertest

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// lacks checks the refusal of a request that the queue pair cannot do, unless it can.
func (e *end) lacks(supported bool, wr driver.SendWR, peer *end) bool {
	e.t.Helper()
	if !supported {
		_ = e.refuses(wr)
		e.delivers(peer)
	}
	return !supported
}

var remoteCases = []testCase{
	{"a write changes exactly its range and completes only at the writer", func(p *pair) {
		for _, typ := range p.types(connectedTypes...) {
			a, b := p.connect(typ)
			for i, size := range sizes {
				want := bytes.Clone(b.mem[:size+10])
				copy(want[5:], a.mem[i:][:size])
				a.do(b.remote(driver.OpWrite, 5, a.at(i, size)), driver.WCWrite)
				b.postRecv(1, nil)
				a.do(a.message(1, nil), driver.WCSend)
				b.succeeds(1, driver.WCRecv)
				p.True(bytes.Equal(want, b.mem[:size+10]), "%v, %d bytes", typ, size)
			}
		}
	}},
	{"a write with an immediate consumes a receive and leaves its memory", func(p *pair) {
		for _, typ := range p.types(connectedTypes...) {
			a, b := p.connect(typ)
			before := bytes.Clone(b.mem[:64])
			b.postRecv(1, b.at(0, 64))
			wr := b.remote(driver.OpWriteImm, 1000, a.at(int(typ), 3000))
			wr.Imm = 0x01020304
			a.do(wr, driver.WCWrite)
			wc := b.succeeds(1, driver.WCRecvWriteImm)
			p.NotZero(wc.Flags & driver.WCHasImm)
			p.Equal(wr.Imm, wc.Imm)
			p.EqualValues(3000, wc.Length)
			p.Equal(a.mem[typ:][:3000], b.mem[1000:4000])
			p.Equal(before, b.mem[:64])
		}
	}},
	{"a write can be inline or gathered", func(p *pair) {
		a, b := p.connect(driver.RC)
		inline := a.inlined(b.remote(driver.OpWrite, 0, nil), 5000, 6)
		inline.Flags &^= driver.Signaled
		a.post(inline)
		a.do(b.remote(driver.OpWrite, 6, a.at(100, 10, 0, 2000)), driver.WCWrite)
		p.Equal(slices.Concat(a.mem[5000:5006], a.mem[100:110], a.mem[:2000]), b.mem[:2016])
	}},
	{"a read fills exactly its ranges", func(p *pair) {
		a, b := p.connect(driver.RC)
		for i, size := range append(slices.Clone(sizes), memorySize/2) {
			want := bytes.Clone(a.mem[:size+10])
			copy(want[5:], b.mem[i:][:size])
			p.EqualValues(size, a.do(b.remote(driver.OpRead, i, a.at(5, size)), driver.WCRead).Length)
			p.True(bytes.Equal(want, a.mem[:size+10]), "%d bytes", size)
		}
		a.do(b.remote(driver.OpRead, 77, a.at(4000, 10, 0, 2000)), driver.WCRead)
		p.Equal(b.mem[77:2087], slices.Concat(a.mem[4000:4010], a.mem[:2000]))
		b.quiet()
	}},
	{"more reads than the depth wait their turn", func(p *pair) {
		a, b := p.connect(driver.RC)
		var wrs []driver.SendWR
		for i := range 16 {
			wr := b.remote(driver.OpRead, 100*i, a.at(100*i, 100))
			wr.ID = uint64(i)
			wrs = append(wrs, wr)
		}
		a.post(wrs...)
		for _, wr := range wrs {
			a.succeeds(wr.ID, driver.WCRead)
		}
		p.Equal(b.mem[:1600], a.mem[:1600])
	}},
	{"a read sees the write before it", func(p *pair) {
		a, b := p.connect(driver.RC)
		a.post(b.remote(driver.OpWrite, 0, a.at(0, 5000)), b.remote(driver.OpRead, 0, a.at(8000, 5000)))
		a.succeeds(0, driver.WCWrite)
		a.succeeds(0, driver.WCRead)
		p.Equal(a.mem[:5000], a.mem[8000:13000])
	}},
	{"a fenced write carries what the read before it fetched", func(p *pair) {
		a, b := p.connect(driver.RC)
		write := b.remote(driver.OpWrite, 8000, a.at(0, 5000))
		write.Flags |= driver.Fence
		a.post(b.remote(driver.OpRead, 0, a.at(0, 5000)), write)
		a.succeeds(0, driver.WCRead)
		a.succeeds(0, driver.WCWrite)
		p.Equal(b.mem[:5000], b.mem[8000:13000])
	}},
	{"an empty read or write needs no key", func(p *pair) {
		a, _ := p.connect(driver.RC)
		a.do(driver.SendWR{Op: driver.OpWrite, Flags: driver.Signaled}, driver.WCWrite)
		a.do(driver.SendWR{Op: driver.OpRead, Flags: driver.Signaled}, driver.WCRead)
	}},
	{"atomics return the old value", func(p *pair) {
		a, b := p.connect(driver.RC)
		if a.lacks(p.has(driver.CapAtomics), b.remote(driver.OpFetchAdd, 8, a.at(0, 8)), b) {
			return
		}
		binary.NativeEndian.PutUint64(b.mem[8:], 40)
		for _, step := range []struct {
			op                       driver.Op
			done                     driver.WCOp
			operand, swap, old, next uint64
		}{
			{driver.OpFetchAdd, driver.WCFetchAdd, 2, 0, 40, 42},
			{driver.OpCompareSwap, driver.WCCompareSwap, 41, 7, 42, 42},
			{driver.OpCompareSwap, driver.WCCompareSwap, 42, 1<<64 - 1, 42, 1<<64 - 1},
			{driver.OpFetchAdd, driver.WCFetchAdd, 2, 0, 1<<64 - 1, 1},
		} {
			wr := b.remote(step.op, 8, a.at(0, 8))
			wr.Operand, wr.Swap = step.operand, step.swap
			p.EqualValues(8, a.do(wr, step.done).Length)
			p.Equal(step.old, binary.NativeEndian.Uint64(a.mem))
			p.Equal(step.next, binary.NativeEndian.Uint64(b.mem[8:]))
		}
	}},
	{"an atomic write stores its operand", func(p *pair) {
		a, b := p.connect(driver.RC)
		wr := b.remote(driver.OpAtomicWrite, 16, nil)
		wr.Operand = 0x0102030405060708
		if a.lacks(p.extended && p.has(driver.CapAtomicWrite), wr, b) {
			return
		}
		a.post(b.remote(driver.OpWrite, 100, a.at(0, 10, 50, 30)), wr)
		a.succeeds(0, driver.WCWrite)
		a.succeeds(0, driver.WCAtomicWrite)
		p.Equal(wr.Operand, binary.NativeEndian.Uint64(b.mem[16:]))
		p.Equal(slices.Concat(a.mem[:10], a.mem[50:80]), b.mem[100:140])
	}},
	{"a flush follows a write and needs its right", func(p *pair) {
		a, b := p.connect(driver.RC, func(_, b *end) {
			b.attr.Access |= either(p.has(driver.CapFlushVisibility), driver.AccessFlushVisibility, 0)
		})
		flush := func(r *region) driver.SendWR {
			wr := r.remote(driver.OpFlush, 0, nil)
			wr.Access, wr.Length = driver.AccessFlushVisibility, 100
			return wr
		}
		if a.lacks(p.extended && p.has(driver.CapFlushVisibility), flush(b.region), b) {
			return
		}
		r := b.register(b.pd, 4096, driver.AccessLocalWrite|driver.AccessRemoteWrite|driver.AccessFlushVisibility)
		write := r.remote(driver.OpWrite, 0, a.at(0, 100))
		write.Flags = 0
		a.post(write, flush(r))
		a.succeeds(0, driver.WCFlush)
		p.Equal(a.mem[:100], r.mem[:100])
		a.fails(flush(b.region), driver.StatusRemoteAccess)
	}},
}
