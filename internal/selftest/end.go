package selftest

import (
	"context"
	"runtime"
	"slices"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/noise"
)

const (
	regionSize = 128 << 10
	queueDepth = 32
	// unreachableAfter is about how long a request to a silent peer takes to fail.
	unreachableAfter = 4 * time.Second
)

// An end is one side of a verbs check. Data moves from either end's source to the other's sink.
type end struct {
	*side
	dev          driver.Device
	ours, theirs fabric.Candidate
	pd           driver.PD
	cq           driver.CQ
	polled       []driver.WC // not yet claimed

	source, sink           region
	theirSource, theirSink target
	theirBytes             []byte // in their source
	want                   []byte // in our sink
}

// A region is registered memory.
type region struct {
	driver.MR
	memory []byte
}

// A target is where the other end finds a region or a window.
type target struct {
	Addr uint64
	Key  uint32
}

func onVerbs(run func(*end)) func(*side) {
	return func(s *side) {
		e := &end{side: s}
		e.open()
		run(e)
		e.meet() // neither tears down under the other's requests
	}
}

func (e *end) open() {
	e.dev, e.ours, e.theirs = e.openPort()
	e.note("allocating a protection domain")
	var err error
	e.pd, err = e.dev.AllocPD()
	e.own(e.pd, err)
	e.cq = e.newCQ(nil)
	e.pollUntil = e.until
	e.cleanup(func() { e.pollUntil = nil })

	e.source, e.sink = e.register(driver.AccessRemoteRead), e.register(e.remoteRights())
	seed, theirSeed := e.seeds(0)
	noise.Fill(e.source.memory, seed)
	e.theirBytes, e.want = noise.Bytes(theirSeed, regionSize), make([]byte, regionSize)
	theirs := swap(e.trial, [2]target{e.source.target(), e.sink.target()})
	e.theirSource, e.theirSink = theirs[0], theirs[1]
}

func (e *end) remoteRights() driver.Access {
	rights := driver.AccessRemoteRead | driver.AccessRemoteWrite
	if e.dev.Attr().Capabilities.Has(driver.CapAtomics) {
		rights |= driver.AccessRemoteAtomic
	}
	return rights
}

func (e *end) newCQ(events driver.CompChannel) driver.CQ {
	e.note("creating a completion queue")
	cq, err := e.dev.CreateCQ(driver.CQConfig{Entries: 8 * queueDepth, Channel: events, Tag: eventTag})
	e.own(cq, err)
	return cq
}

func (e *end) register(rights driver.Access) region {
	e.note("registering memory for %v", rights)
	memory := make([]byte, regionSize)
	e.cleanup(func() { runtime.KeepAlive(memory) })
	mr, err := e.pd.Register(memory, driver.AccessLocalWrite|rights)
	e.own(mr, err)
	return region{mr, memory}
}

func (r region) target() target {
	return target{uint64(uintptr(unsafe.Pointer(&r.memory[0]))), r.RKey()}
}

func (r region) at(offset, n int) []driver.SGE {
	return []driver.SGE{{Addr: r.target().Addr + uint64(offset), Length: uint32(n), LKey: r.LKey()}}
}

// request is a signalled one-sided request.
func (t target) request(op driver.Op, offset int, local []driver.SGE) driver.SendWR {
	return driver.SendWR{Op: op, Flags: driver.Signaled, SGEs: local, RemoteAddr: t.Addr + uint64(offset), RKey: t.Key}
}

// message is a signalled send from the source.
func (e *end) message(offset, n int) driver.SendWR {
	wr := driver.SendWR{Op: driver.OpSend, Flags: driver.Signaled}
	if n > 0 {
		wr.SGEs = e.source.at(offset, n)
	}
	return wr
}

func (e *end) mtu() int { return min(e.ours.MTU, e.theirs.MTU) }

// connect makes two connections: this end's requests go out on one, and the other's come in on the
// other. Adjust, if not nil, changes both queue pairs.
func (e *end) connect(adjust func(*driver.QPConfig)) (out, in driver.QP) {
	e.note("creating a queue pair")
	sges := min(2, e.dev.Attr().MaxSGE)
	config := driver.QPConfig{
		Type: driver.RC, SendCQ: e.cq, RecvCQ: e.cq,
		Caps: driver.QPCaps{SendDepth: queueDepth, RecvDepth: queueDepth, SendSGE: sges, RecvSGE: sges},
	}
	if adjust != nil {
		adjust(&config)
	}
	out, _, err := hardware.CreateQP(e.pd, config)
	e.own(out, err)
	in, _, err = hardware.CreateQP(e.pd, config)
	e.own(in, err)
	numbers := swap(e.trial, [2]uint32{in.Num(), out.Num()})

	e.note("connecting a queue pair")
	path, pkeyIndex := e.path(e.ours, e.theirs)
	reads := uint8(min(e.ours.Reads, e.theirs.Reads, 4))
	const psn = 1<<24 - 3 // so that every check crosses the wrap
	for i, qp := range []driver.QP{out, in} {
		attr := driver.QPAttr{
			Port: e.ours.Port, Access: e.remoteRights(), Path: path, PKeyIndex: pkeyIndex,
			MTU: e.mtu(), DestQP: numbers[i], SendPSN: psn, RecvPSN: psn, MaxReadsIn: reads, MaxReadsOut: reads,
			Timeout: hardware.AckTimeoutWithin(unreachableAfter, e.dev.Attr().Provider), Retries: hardware.Retries,
			RNRRetries: hardware.RNRForever, MinRNRTimer: hardware.RNRTimer,
		}
		for _, state := range []driver.QPState{driver.StateInit, driver.StateRTR, driver.StateRTS} {
			e.must(driver.Advance(qp, driver.RC, state, attr))
		}
	}
	e.meet()
	return out, in
}

// until polls until done. Some devices make progress only while they are polled.
func (e *end) until(done func() bool) {
	var wc [queueDepth]driver.WC
	for idle := 0; !done(); idle++ {
		if e.ctx.Err() != nil {
			e.fail(context.Cause(e.ctx))
		}
		n, busy, err := e.cq.Poll(wc[:])
		e.must(err)
		if e.polled = append(e.polled, wc[:n]...); len(e.polled) > 8*queueDepth {
			e.failf("there are more completions than requests")
		}
		if n > 0 || busy {
			idle = 0
		} else if idle > 20 {
			time.Sleep(min(time.Duration(idle)*5*time.Microsecond, time.Millisecond)) // Soft-RoCE needs the processor
		}
	}
}

func (e *end) post(qp driver.QP, wrs ...driver.SendWR) {
	_, err := qp.PostSend(wrs)
	e.must(err)
}

// A receiveQueue is a queue pair or an SRQ.
type receiveQueue interface {
	PostRecv([]driver.RecvWR) (int, error)
}

func (e *end) receive(queue receiveQueue, id int, into []driver.SGE) {
	_, err := queue.PostRecv([]driver.RecvWR{{ID: uint64(id), SGEs: into}})
	e.must(err)
}

// claim takes the queue pair's next completion, which must have the status.
func (e *end) claim(qp driver.QP, status driver.Status) driver.WC {
	var i int
	e.until(func() bool {
		i = slices.IndexFunc(e.polled, func(wc driver.WC) bool { return wc.QP == qp.Num() })
		return i >= 0
	})
	wc := e.polled[i]
	e.polled = slices.Delete(e.polled, i, i+1)
	if wc.Status != status {
		e.failf("request %d completed with %q (vendor code %#x), and not %q", wc.ID, wc.Status, wc.Vendor, status)
	}
	return wc
}

// expect is claim for a known request.
func (e *end) expect(qp driver.QP, id int, status driver.Status) driver.WC {
	wc := e.claim(qp, status)
	if wc.ID != uint64(id) {
		e.failf("request %d completed in place of %d", wc.ID, id)
	}
	return wc
}

// do posts a request, and waits for its success.
func (e *end) do(qp driver.QP, wr driver.SendWR, op driver.WCOp) {
	e.post(qp, wr)
	if wc := e.expect(qp, int(wr.ID), driver.StatusSuccess); wc.Op != op {
		e.failf("the completion of a %v has the opcode %d, and not %d", wr.Op, wc.Op, op)
	}
}

// received waits for a message of n bytes.
func (e *end) received(qp driver.QP, id, n int) driver.WC {
	wc := e.expect(qp, id, driver.StatusSuccess)
	if int(wc.Length) != n {
		e.failf("%d bytes arrived, and not %d", wc.Length, n)
	}
	return wc
}

// lands records that n bytes of the other end's source are due in the sink.
func (e *end) lands(from, to, n int) { copy(e.want[to:], e.theirBytes[from:from+n]) }

// verify compares the whole sink, so that a stray byte shows as well as a wrong one.
func (e *end) verify() { e.same(e.sink.memory, e.want) }
