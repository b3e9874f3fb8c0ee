//go:build linux

package soft

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The peer of a fuzzed node may touch only this part of its memory, whose address is the same on
// every run so that an input can name it.
const (
	exposedAt, exposedSize = 4096, 4096
	exposedAddr            = 0x10000
	exposedKey             = 2 << 8
	fuzzedQP               = firstQP
)

// expose opens the exposed part, and leaves requests of each kind outstanding within it.
func (n *node) expose(q driver.QP) {
	n.close(n.mr)
	mr, err := n.pd.Register(n.mem[exposedAt:][:exposedSize], rights)
	n.own(mr, err)
	n.EqualValues(exposedKey, mr.RKey())
	mr.(*region).base = exposedAddr
	at := func(length uint32) []driver.SGE {
		return []driver.SGE{{Addr: exposedAddr, Length: length, LKey: exposedKey}}
	}
	_, err = n.srq.PostRecv([]driver.RecvWR{{SGEs: at(exposedSize)}, {SGEs: at(exposedSize)}})
	n.NoError(err)
	n.post(q, text(1, "x"),
		driver.SendWR{ID: 2, Op: driver.OpRead, Flags: driver.Signaled, SGEs: at(100)},
		driver.SendWR{ID: 3, Op: driver.OpFetchAdd, Flags: driver.Signaled, SGEs: at(8)})
}

// checkUnharmed requires that each request completes once, and nothing outside the exposed part changed.
func (n *node) checkUnharmed(q driver.QP) {
	settle(n)
	n.NoError(q.Modify(driver.QPAttr{State: driver.StateError}, driver.AttrState))
	settle(n)
	var ids []uint64
	for _, wc := range n.polled {
		if wc.ID != 0 {
			ids = append(ids, wc.ID)
		}
	}
	n.Equal([]uint64{1, 2, 3}, ids)
	n.Equal(2, len(n.polled)-len(ids)+n.srq.(*srq).queue.posted)
	zero := make([]byte, exposedAt)
	n.True(bytes.Equal(zero, n.mem[:exposedAt]) && bytes.Equal(zero, n.mem[exposedAt+exposedSize:][:exposedAt]))
}

// addSeeds gives the fuzzer a sound packet of each kind, alone and all together.
func addSeeds(encode func(header, []byte) []byte, add func([]byte)) {
	var all []byte
	var psn uint32
	seed := func(h header, size int) {
		h.dest, h.source = fuzzedQP, rawQP
		h.flags |= flagReliable | flagHasAck
		add(encode(h, bytes.Repeat([]byte{7}, size)))
		if h.kind < kindAnswer {
			h.psn, psn = psn, psn+1
		}
		all = append(all, encode(h, bytes.Repeat([]byte{7}, size))...)
	}
	target := extension{key: exposedKey, addr: exposedAddr, operand: 8}
	for _, op := range []driver.Op{driver.OpSend, driver.OpWrite, driver.OpWriteImm} {
		seed(header{kind: uint8(op), flags: flagFirst | flagExtended | flagWantsAck, length: 3000, extension: target}, 3000)
	}
	for _, op := range []driver.Op{driver.OpRead, driver.OpCompareSwap, driver.OpFetchAdd, driver.OpAtomicWrite, driver.OpFlush} {
		seed(header{kind: uint8(op), flags: flagFirst | flagExtended, length: 8, extension: target}, 0)
	}
	seed(header{kind: kindAnswer, psn: 1, ack: 1}, 100)
	seed(header{kind: kindDatagram}, 10)
	for kind := kindAck; kind <= kindError; kind++ {
		seed(header{kind: kind, attempt: 1, code: 1, psn: 2, ack: 2}, 0)
	}
	add(all)
}

func FuzzStreamBytes(f *testing.F) {
	addSeeds(frame, func(input []byte) { f.Add(input, uint16(2500)) })
	f.Fuzz(func(t *testing.T, input []byte, piece uint16) {
		n := newNode(t, Options{NoListen: true})
		p := n.newRawPeer()
		n.expose(p.qp)
		for chunk := range slices.Chunk(input, int(piece)+1) {
			if _, err := unix.Write(p.fd, chunk); err != nil {
				break
			}
			n.events()
		}
		n.checkUnharmed(p.qp)
	})
}

// FuzzScribbledRing writes records, each given as a size and that many bytes, and then control words.
func FuzzScribbledRing(f *testing.F) {
	addSeeds(func(h header, payload []byte) []byte {
		b := packet(h, payload)
		return append(binary.LittleEndian.AppendUint32(nil, uint32(len(b))), b...)
	}, func(records []byte) { f.Add(records, []byte{0, 0, 0, 0, 1, 2, 3, 4}, uint32(ringLines-3)) })
	f.Fuzz(func(t *testing.T, records, control []byte, start uint32) {
		faults := new(Faults)
		faults.Describe(func(m *Model) { m.CounterStart, m.ReuseQPNumbers = uint64(start), true })
		n, peer := newNode(t, Options{Faults: faults}), newNode(t, Options{})
		q := n.newQP(driver.RC)
		n.connect(q, peer.dev.gid, rawQP)
		n.expose(q)
		w := q.(*qp).link.wire.(*ringWire)
		for position := start; len(records) >= 4; {
			size := int(binary.LittleEndian.Uint32(records) & (1<<31 - 1))
			record, body := w.in.record(position), records[4:min(len(records), 4+size)]
			copy(record[stampSize:], body)
			word(record).Store(stampFor(position, size))
			position, records = position+linesFor(size), records[4+len(body):]
		}
		for i, value := range slices.Collect(slices.Chunk(control, 4))[:min(len(control)/4, 7)] {
			copy(w.segment[i*2*lineSize:], value)
		}
		w.out.consumed -= ringLines // so that the next send reads the peer's position
		n.checkUnharmed(q)
	})
}
