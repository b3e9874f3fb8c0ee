//go:build linux

package soft

import (
	"encoding/binary"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// jamLimit is how long a datagram waits for room in a ring, and so holds up those to other peers.
const jamLimit = time.Second

// The fields of a global routing header.
const (
	grhLength      = 4
	grhNextHeader  = 6
	grhHopLimit    = 7
	grhSource      = 8
	grhDestination = 24
)

type ah struct {
	pd      *pd
	address driver.Address
	link    *link                // nil for a multicast group
	members map[driver.GID]*link // of a multicast group
	item    *track.Item
	closed  bool
}

func (p *pd) CreateAH(to driver.Address) (driver.AH, error) {
	d := p.dev
	if err := p.begin(CallCreateAH); err != nil {
		return nil, err
	}
	defer d.finish(CallCreateAH)
	a := &ah{pd: p, address: to}
	var err error
	if isMulticast(to.GID) {
		err = d.checkAddress(to)
	} else {
		d.catchUp()
		a.link, err = d.resolve(to)
	}
	if err != nil {
		return nil, err
	}
	a.countDomain(1)
	p.users++
	a.item = track.Begin("address handle")
	return a, nil
}

// countDomain keeps the record of which domains a stream's datagrams may enter.
func (a *ah) countDomain(delta int) {
	l := a.link
	if l == nil || !l.stream {
		return
	}
	if l.domains == nil {
		l.domains = make(map[*pd]int)
	}
	if l.domains[a.pd] += delta; l.domains[a.pd] == 0 {
		delete(l.domains, a.pd)
	}
}

func (a *ah) Close() error {
	a.pd.dev.mu.Lock()
	defer a.pd.dev.unlock()
	if a.closed {
		return errClosed
	}
	a.closed = true
	if a.link != nil {
		a.countDomain(-1)
		a.link.release()
	}
	for _, l := range a.members {
		l.release()
	}
	a.pd.users--
	a.item.End()
	return nil
}

func (p *pd) ReplyAddress(wc driver.WC, grh []byte, port uint8) (driver.Address, error) {
	if err := checkPort(port); err != nil {
		return driver.Address{}, err
	}
	if wc.Flags&driver.WCHasGRH == 0 || len(grh) < driver.GRHSize || grh[0]>>4 != 6 {
		return driver.Address{}, invalid("a reply needs the %d bytes of a datagram's routing header", driver.GRHSize)
	}
	p.dev.mu.Lock()
	defer p.dev.mu.Unlock()
	flow := binary.BigEndian.Uint32(grh)
	return driver.Address{
		Port:         port,
		ServiceLevel: wc.ServiceLevel,
		Global:       true,
		GID:          driver.GID(grh[grhSource:]),
		SourceIndex:  p.dev.switches.gidIndex,
		HopLimit:     0xff,
		TrafficClass: uint8(flow >> 20),
		FlowLabel:    flow & 0xfffff,
	}, nil
}

// describeDatagram puts the Q_Key in the extension's key, the path in its addr, and the destination
// GID in its operand and swap.
func (q *qp) describeDatagram(r *request, wr *driver.SendWR) error {
	a, _ := wr.AH.(*ah)
	if a == nil || a.pd != q.pd || a.closed {
		return invalid("a datagram needs an open address handle of the queue pair's protection domain")
	}
	to := &a.address
	r.ah, r.destQP, r.key = a, wr.DestQP&psnMask, wr.QKey
	if wr.QKey>>31 != 0 {
		r.key = q.attr.QKey
	}
	r.addr = uint64(to.ServiceLevel)<<40 | uint64(to.HopLimit)<<32 | uint64(to.TrafficClass)<<20 | uint64(to.FlowLabel&0xfffff)
	r.operand, r.swap = binary.BigEndian.Uint64(to.GID[:8]), binary.BigEndian.Uint64(to.GID[8:])
	if int(r.length) > q.dev.model.MTU {
		r.status = driver.StatusLocalLength
	}
	return nil
}

// sendDatagrams sends until the queue is empty or a link is full. It reports whether that is the
// link whose turn this is, if any; on another, it takes its place by itself.
func (q *qp) sendDatagrams(turn *link) (more bool) {
	o := &q.out
	for o.head != nil {
		r := o.head
		if r.ah.closed {
			r.status = driver.StatusLocalOperation
		}
		if r.status == driver.StatusSuccess && q.load(r, 0, r.length) && !q.dev.cut && !q.sendDatagram(r) {
			if o.pause == running && !q.dev.switches.stalled {
				o.pause = jamWait
				q.startTimer(jamLimit)
			}
			if r.ah.link == turn {
				return true
			}
			q.schedule(r.ah.link)
			return false
		}
		o.pause = running
		q.stopTimer()
		q.unschedule()
		q.retire(r.status)
	}
	return false
}

// sendDatagram reports whether the datagram is disposed of.
func (q *qp) sendDatagram(r *request) bool {
	d := q.dev
	d.tx = header{kind: kindDatagram, code: uint8(r.op), flags: flagExtended, dest: r.destQP, source: q.num, extension: r.extension}
	if r.flags&driver.Solicited != 0 {
		d.tx.flags |= flagSolicited
	}
	if l := r.ah.link; l != nil {
		return l.sendNow(int(r.length)) || l.jammed
	}
	r.ah.findMembers()
	for _, l := range r.ah.members {
		l.sendNow(int(r.length)) // a member with no room goes without
	}
	return true
}

func (l *link) sendNow(n int) bool {
	if !l.send(n) {
		return false
	}
	if l.jammed = false; l.err == nil {
		l.wire.flush()
	}
	return true
}

func (l *link) deliverDatagram(h *header, payload []byte) {
	d := l.dev
	if d.cut || len(payload) > d.model.MTU {
		return
	}
	var grh [driver.GRHSize]byte
	binary.BigEndian.PutUint32(grh[:], 6<<28|uint32(h.addr)&(1<<28-1))
	binary.BigEndian.PutUint16(grh[grhLength:], uint16(len(payload)))
	grh[grhNextHeader], grh[grhHopLimit] = 0x1b, uint8(h.addr>>32)
	copy(grh[grhSource:], l.gid[:])
	binary.BigEndian.PutUint64(grh[grhDestination:], h.operand)
	binary.BigEndian.PutUint64(grh[grhDestination+8:], h.swap)

	if to := driver.GID(grh[grhDestination:]); !isMulticast(to) {
		if q := d.qps[h.dest]; q != nil {
			q.receiveDatagram(l, h, grh[:], payload)
		}
	} else if g := d.groups[to]; g != nil && h.dest == multicastQP {
		for _, q := range g.qps {
			q.receiveDatagram(l, h, grh[:], payload)
		}
	}
}

func (q *qp) receiveDatagram(l *link, h *header, grh, payload []byte) {
	size := uint32(len(grh) + len(payload))
	if q.typ != driver.UD || !q.receiving() || h.key != q.attr.QKey || l.stream && l.domains[q.pd] == 0 {
		return
	}
	r := q.rq.take()
	if q.in.receive = r; r == nil || r.room < uint64(size) {
		q.dropMessage()
		return
	}
	var offset uint32
	for _, part := range [...][]byte{grh, payload} {
		if !q.rq.pd.gather(r.sges, offset, uint32(len(part)), driver.AccessLocalWrite) {
			q.spoilReceive(driver.StatusLocalProtection, 0)
			return
		}
		scatter(q.dev.spans, part)
		offset += uint32(len(part))
	}
	e := entry{solicited: h.flags&flagSolicited != 0}
	e.wc = driver.WC{Op: driver.WCRecv, Flags: driver.WCHasGRH, Length: size, SourceQP: h.source, ServiceLevel: uint8(h.addr >> 40)}
	if driver.Op(h.code) == driver.OpSendImm {
		e.wc.Flags |= driver.WCHasImm
		e.wc.Imm = h.imm
	}
	q.completeReceive(&e)
}
