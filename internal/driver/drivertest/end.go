package drivertest

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// An end is a queue pair, with the settings that a case may change before it is made and connected.
type end struct {
	*side
	qp     driver.QP
	config driver.QPConfig
	attr   driver.QPAttr
	ah     driver.AH // of a UD end, to the peer
}

func (s *side) newEnd(typ driver.QPType) *end {
	return &end{
		side: s,
		config: driver.QPConfig{
			Type: typ, SendCQ: s.cq, RecvCQ: s.cq, Extended: s.extended,
			Caps: driver.QPCaps{SendDepth: 32, RecvDepth: 32, SendSGE: 3, RecvSGE: 3, Inline: either(s.quirk(driver.QuirkNoInline), 0, 48)},
		},
		attr: driver.QPAttr{
			Port: 1, Access: s.remoteRights(), QKey: qKey, Path: s.toPeer, MTU: pathMTU,
			Timeout: 18, Retries: 6, RNRRetries: 7, MinRNRTimer: 12, MaxReadsIn: 4, MaxReadsOut: 4,
			SendPSN: 1<<24 - 3, RecvPSN: 1<<24 - 3, // so that every case crosses the wrap
		},
	}
}

func (e *end) create() *end {
	e.t.Helper()
	var err error
	e.qp, err = e.pd.CreateQP(e.config)
	e.own(e.qp, err)
	return e
}

func (e *end) advance(states ...driver.QPState) {
	e.t.Helper()
	for _, state := range states {
		e.NoError(driver.Advance(e.qp, e.config.Type, state, e.attr))
	}
}

func (e *end) connectTo(peer *end) {
	e.t.Helper()
	e.attr.DestQP = peer.qp.Num()
	e.advance(driver.StateInit, driver.StateRTR, driver.StateRTS)
	if e.config.Type == driver.UD {
		e.ah = e.newAH(e.toPeer)
	}
}

func (s *side) newAH(address driver.Address) driver.AH {
	s.t.Helper()
	ah, err := s.pd.CreateAH(address)
	s.own(ah, err)
	return ah
}

// connect makes an end on each side, after adjust has had its say, and connects them.
func (p *pair) connect(typ driver.QPType, adjust ...func(a, b *end)) (a, b *end) {
	p.t.Helper()
	a, b = p.a.newEnd(typ), p.b.newEnd(typ)
	for _, change := range adjust {
		change(a, b)
	}
	a.create().connectTo(b.create())
	b.connectTo(a)
	return a, b
}

func (e *end) moveTo(state driver.QPState) {
	e.t.Helper()
	e.NoError(e.qp.Modify(driver.QPAttr{State: state}, driver.AttrState))
}

func (e *end) state() driver.QPState {
	attr, err := e.qp.Query()
	e.NoError(err)
	return attr.State
}

// message is a signalled send to the peer.
func (e *end) message(id uint64, sges []driver.SGE) driver.SendWR {
	return driver.SendWR{
		ID: id, Op: driver.OpSend, Flags: driver.Signaled, SGEs: sges, AH: e.ah, DestQP: e.attr.DestQP, QKey: qKey,
	}
}

func (e *end) post(wrs ...driver.SendWR) {
	e.t.Helper()
	n, err := e.qp.PostSend(wrs)
	e.NoError(err)
	e.Equal(len(wrs), n)
}

func (e *end) postRecv(id uint64, sges []driver.SGE) {
	e.t.Helper()
	post := e.qp.PostRecv
	if e.config.SRQ != nil {
		post = e.config.SRQ.PostRecv
	}
	n, err := post([]driver.RecvWR{{ID: id, SGEs: sges}})
	e.NoError(err)
	e.Equal(1, n)
}

// expect claims the end's next completion, which must have the given ID and status.
func (e *end) expect(id uint64, status driver.Status) driver.WC {
	e.t.Helper()
	wc := e.claim(func(wc driver.WC) bool { return wc.QP == e.qp.Num() })
	e.Equal(status.String(), wc.Status.String(), "%+v", wc)
	e.Equal(id, wc.ID)
	return wc
}

func (s *side) claim(match func(driver.WC) bool) driver.WC {
	s.t.Helper()
	s.until("a completion", func() bool { return slices.ContainsFunc(s.polled, match) })
	i := slices.IndexFunc(s.polled, match)
	wc := s.polled[i]
	s.polled = slices.Delete(s.polled, i, i+1)
	return wc
}

// succeeds is like expect, for a success.
func (e *end) succeeds(id uint64, op driver.WCOp) driver.WC {
	e.t.Helper()
	wc := e.expect(id, driver.StatusSuccess)
	e.Equal(op, wc.Op)
	return wc
}

// do posts a request and waits for it to succeed.
func (e *end) do(wr driver.SendWR, op driver.WCOp) driver.WC {
	e.t.Helper()
	e.post(wr)
	return e.succeeds(wr.ID, op)
}

// fails posts a request that must fail, and take the queue pair with it.
func (e *end) fails(wr driver.SendWR, status driver.Status) {
	e.t.Helper()
	e.post(wr)
	e.expect(wr.ID, status)
	e.awaitError()
}

// failsLocally is like fails, for a request that the device rejects before it sends anything.
func (e *end) failsLocally(wr driver.SendWR, status driver.Status) {
	e.t.Helper()
	e.fails(wr, either(e.is(ReportsLocalErrorsAsFlushes), driver.StatusFlushed, status))
}

func (e *end) awaitError() {
	e.t.Helper()
	e.until("the error state", func() bool { return e.state() == driver.StateError })
}

// refuses posts a request that must not enter the queue.
func (e *end) refuses(wr driver.SendWR) error {
	e.t.Helper()
	n, err := e.qp.PostSend([]driver.SendWR{wr})
	e.Error(err, "%v", wr.Op)
	e.NotErrorIs(err, driver.ErrDoorbell)
	e.Zero(n)
	return err
}

// delivers shows that the connection works, and that neither end had another completion due.
func (e *end) delivers(to *end) {
	e.t.Helper()
	const id, offset, size = 0xd0, 4096, 100
	header := either(e.config.Type == driver.UD, driver.GRHSize, 0)
	clear(to.mem[offset : offset+header+size])
	to.postRecv(id, to.at(offset, header+size))
	e.do(e.message(id, e.at(2*offset, size)), driver.WCSend)
	e.EqualValues(header+size, to.succeeds(id, driver.WCRecv).Length)
	e.Equal(e.mem[2*offset:][:size], to.mem[offset+header:][:size])
}
