package selftest

import (
	"bytes"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// immediate differs in every byte, so that a swap of their order shows.
const immediate = 0x01020304

// sizes lie round the edges of a packet, and end with many packets.
func (e *end) sizes() []int {
	return []int{1, 64, e.mtu() - 1, e.mtu(), e.mtu() + 1, regionSize - 4099}
}

// exchange sends n bytes each way, and verifies them.
func (e *end) exchange(out, in driver.QP, wr driver.SendWR, from, to, n int) driver.WC {
	e.receive(in, n, e.sink.at(to, n+1))
	e.do(out, wr, driver.WCSend)
	wc := e.received(in, n, n)
	e.lands(from, to, n)
	e.verify()
	return wc
}

func (e *end) hasImmediate(wc driver.WC) {
	if wc.Flags&driver.WCHasImm == 0 || wc.Imm != immediate {
		e.failf("the completion has the flags %#x and the immediate %#x, and not %#x", wc.Flags, wc.Imm, immediate)
	}
}

func checkFirstSend(e *end) {
	out, in := e.connect(nil)
	e.note("sending 64 bytes")
	e.exchange(out, in, e.message(0, 64), 0, 0, 64)
}

func checkSends(e *end) {
	out, in := e.connect(nil)
	for i, n := range append(e.sizes(), 0) {
		e.note("sending %d bytes", n)
		e.exchange(out, in, e.message(3*i, n), 3*i, 7*i, n)
	}

	e.note("sending with an immediate")
	wr := e.message(100, 64)
	wr.Op, wr.Imm = driver.OpSendImm, immediate
	e.hasImmediate(e.exchange(out, in, wr, 100, 0, 64))

	if !swap(e.trial, e.dev.Attr().MaxSGE > 1) || e.dev.Attr().MaxSGE < 2 {
		return
	}
	e.note("sending from two ranges into two")
	e.receive(in, 0, slices.Concat(e.sink.at(0, 150), e.sink.at(1000, 150)))
	wr = e.message(5000, 100)
	wr.SGEs = append(wr.SGEs, e.source.at(9000, 200)...)
	e.do(out, wr, driver.WCSend)
	e.received(in, 0, 300)
	e.lands(5000, 0, 100)
	e.lands(9000, 100, 50)
	e.lands(9050, 1000, 150)
	e.verify()
}

// checkInline tries every length, since providers copy short payloads by several paths.
func checkInline(e *end) {
	const wanted = 256
	out, in := e.connect(func(c *driver.QPConfig) { c.Caps.Inline = wanted })
	most := min(out.Caps().Inline, swap(e.trial, out.Caps().Inline), wanted)
	if most <= 0 {
		e.skipped = "a card sends nothing inline"
		return
	}
	for first := 1; first <= most; first += queueDepth {
		last := min(first+queueDepth-1, most)
		e.note("sending %d to %d bytes inline", first, last)
		for n := first; n <= last; n++ {
			e.receive(in, n, e.sink.at(n*wanted, wanted))
		}
		e.meet()
		for n := first; n <= last; n++ {
			data := bytes.Clone(e.source.memory[n:][:n])
			e.post(out, driver.SendWR{ID: uint64(n), Op: driver.OpSend, Flags: driver.Signaled | driver.Inline, Data: data})
			clear(data) // the post has copied it
		}
		for n := first; n <= last; n++ {
			e.note("sending %d bytes inline", n)
			e.expect(out, n, driver.StatusSuccess)
			e.received(in, n, n)
			e.same(e.sink.memory[n*wanted:][:n], e.theirBytes[n:][:n])
			e.lands(n, n*wanted, n)
		}
		e.verify()
	}
}

func checkBatches(e *end) { e.postBatches(e.connect(nil)) }

func checkExtended(e *end) {
	e.postBatches(e.connect(func(c *driver.QPConfig) { c.Extended = true }))
}

// postBatches posts lists of unlike requests, of which only the last is signalled, until the send
// queue has wrapped several times.
func (e *end) postBatches(out, in driver.QP) {
	const slot, length = 512, 15 // so a list ends with a send, which shows that its writes have landed
	size := func(i int) int { return 1 + i*37%slot }
	for first := 0; first < 4*queueDepth; first += length {
		e.note("posting requests %d to %d as one list", first, first+length-1)
		var list []driver.SendWR
		for i := first; i < first+length; i++ {
			wr := e.theirSink.request(driver.OpWrite, i*slot, e.source.at(i, size(i)))
			if (i-first)%2 == 0 {
				wr = e.message(i, size(i))
				e.receive(in, i, e.sink.at(i*slot, slot))
			}
			wr.ID, wr.Flags = uint64(i), 0
			list = append(list, wr)
			e.lands(i, i*slot, size(i))
		}
		list[length-1].Flags = driver.Signaled
		e.meet()
		e.post(out, list...)
		e.expect(out, first+length-1, driver.StatusSuccess)
		for i := first; i < first+length; i += 2 {
			e.received(in, i, size(i))
		}
		e.verify()
	}
}

// checkLateReceive has a send arrive before its receive is posted, so that the card must try again.
func checkLateReceive(e *end) {
	out, in := e.connect(nil)
	e.note("sending before the receive is posted")
	e.post(out, e.message(0, 64))
	e.meet()
	e.receive(in, 1, e.sink.at(0, 64))
	e.expect(out, 0, driver.StatusSuccess)
	e.received(in, 1, 64)
	e.lands(0, 0, 64)
	e.verify()
}
