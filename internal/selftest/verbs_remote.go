package selftest

import (
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// settle returns when both ends' earlier writes are visible. A write's own completion does not
// promise that, but the receipt of a later send does.
func (e *end) settle(out, in driver.QP) {
	e.receive(in, 0, nil)
	e.do(out, e.message(0, 0), driver.WCSend)
	e.received(in, 0, 0)
}

func checkWrites(e *end) {
	out, in := e.connect(nil)
	for i, n := range e.sizes() {
		e.note("writing %d bytes", n)
		e.do(out, e.theirSink.request(driver.OpWrite, 7*i, e.source.at(3*i, n)), driver.WCWrite)
		e.settle(out, in)
		e.lands(3*i, 7*i, n)
		e.verify()
		e.meet()
	}

	e.note("writing with an immediate")
	e.receive(in, 1, nil)
	wr := e.theirSink.request(driver.OpWriteImm, 0, e.source.at(100, 64))
	wr.Imm = immediate
	e.do(out, wr, driver.WCWrite)
	e.hasImmediate(e.received(in, 1, 64))
	e.lands(100, 0, 64)
	e.verify()
}

func checkReads(e *end) {
	out, _ := e.connect(nil)
	for i, n := range e.sizes() {
		e.note("reading %d bytes", n)
		e.do(out, e.theirSource.request(driver.OpRead, 3*i, e.sink.at(7*i, n)), driver.WCRead)
		e.lands(3*i, 7*i, n)
		e.verify()
	}

	e.note("posting more reads than may be in flight")
	var list []driver.SendWR
	for i := range queueDepth {
		wr := e.theirSource.request(driver.OpRead, 1000+i, e.sink.at(i*2048, 2000))
		wr.ID = uint64(i)
		list = append(list, wr)
		e.lands(1000+i, i*2048, 2000)
	}
	e.post(out, list...)
	for i := range list {
		e.expect(out, i, driver.StatusSuccess)
	}
	e.verify()
}

// halves writes a value so that the report does not take it for a GUID.
func halves(n uint64) string { return fmt.Sprintf("0x%08x_%08x", n>>32, uint32(n)) }

func checkAtomics(e *end) {
	out, in := e.connect(nil)
	const counter, result = 64, 128 // offsets in the sinks
	const big = 0x0102030405060708
	for _, step := range []struct {
		op                 driver.Op
		done               driver.WCOp
		operand, swap, old uint64
	}{
		{driver.OpFetchAdd, driver.WCFetchAdd, 0xff, 0, 0},
		{driver.OpFetchAdd, driver.WCFetchAdd, 1, 0, 0xff},
		{driver.OpCompareSwap, driver.WCCompareSwap, 0xff, 7, 0x100},
		{driver.OpCompareSwap, driver.WCCompareSwap, 0x100, big, 0x100},
		{driver.OpFetchAdd, driver.WCFetchAdd, 1, 0, big},
	} {
		e.note("posting a %v of %s", step.op, halves(step.operand))
		wr := e.theirSink.request(step.op, counter, e.sink.at(result, 8))
		wr.Operand, wr.Swap = step.operand, step.swap
		e.do(out, wr, step.done)
		if old := binary.NativeEndian.Uint64(e.sink.memory[result:]); old != step.old {
			e.failf("the old value is %s, and not %s", halves(old), halves(step.old))
		}
	}
	e.settle(out, in)
	binary.NativeEndian.PutUint64(e.want[counter:], big+1)
	binary.NativeEndian.PutUint64(e.want[result:], big)
	e.verify()
}

// The range of its region that a window opens.
const windowOffset, windowLength = 4096, 512

// A window is one of this end's, over a copy of the source that has no remote rights of its own.
type window struct {
	driver.Window
	under region
}

// newWindow must follow connect: some cards keep a queue pair until its windows are closed.
func (e *end) newWindow() window {
	under := e.register(driver.AccessWindowBind)
	copy(under.memory, e.source.memory)
	e.note("allocating a window")
	w, err := e.pd.AllocWindow()
	e.own(w, err)
	return window{w, under}
}

// bind opens the window to the other end, and returns the other's. Offsets in that count from the
// start of the region under it.
func (e *end) bind(in driver.QP, w window, rights driver.Access) target {
	e.note("binding a window for %v", rights)
	ours := target{w.under.target().Addr, driver.NextKey(w.RKey())}
	wr := ours.request(driver.OpBind, windowOffset, nil)
	wr.Window, wr.Region, wr.Length, wr.Access = w.Window, w.under.MR, windowLength, rights
	e.do(in, wr, driver.WCBind)
	return swap(e.trial, ours)
}

func (e *end) invalidate(in driver.QP, w window) {
	e.meet()
	e.note("invalidating a window")
	e.do(in, driver.SendWR{Op: driver.OpLocalInvalidate, Flags: driver.Signaled, RKey: w.RKey()}, driver.WCLocalInvalidate)
	e.meet()
}

func checkWindows(e *end) {
	out, in := e.connect(nil)
	w := e.newWindow()

	theirs := e.bind(in, w, driver.AccessRemoteRead)
	e.note("reading through a window")
	e.do(out, theirs.request(driver.OpRead, windowOffset, e.sink.at(0, windowLength)), driver.WCRead)
	e.lands(windowOffset, 0, windowLength)
	e.verify()
	e.invalidate(in, w)

	theirs = e.bind(in, w, driver.AccessRemoteRead|driver.AccessRemoteWrite)
	e.note("writing through a window that was bound again")
	e.do(out, theirs.request(driver.OpWrite, windowOffset, e.source.at(0, windowLength)), driver.WCWrite)
	e.settle(out, in)
	e.same(w.under.memory[windowOffset:][:windowLength], e.theirBytes[:windowLength])
	e.invalidate(in, w)

	e.note("reading through a window that was invalidated")
	e.denied(out, theirs.request(driver.OpRead, windowOffset, e.sink.at(0, windowLength)))
}

func checkWindowBounds(e *end) {
	out, in := e.connect(nil)
	w := e.newWindow()
	theirs := e.bind(in, w, driver.AccessRemoteRead)
	e.note("reading a byte past a window")
	e.denied(out, theirs.request(driver.OpRead, windowOffset+windowLength, e.sink.at(0, 1)))
}
