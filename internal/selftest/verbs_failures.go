package selftest

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// denied posts a request that the other card must refuse, and which must move no byte.
func (e *end) denied(out driver.QP, wr driver.SendWR) {
	e.post(out, wr)
	e.expect(out, int(wr.ID), driver.StatusRemoteAccess)
	e.meet()
	e.verify()
}

func checkErrors(e *end) {
	wrongKey := target{e.theirSink.Addr, driver.NextKey(e.theirSink.Key)}
	for _, c := range []struct {
		doing string
		wr    driver.SendWR
	}{
		{"writing with a wrong key", wrongKey.request(driver.OpWrite, 0, e.source.at(0, 64))},
		{"reading past a region", e.theirSource.request(driver.OpRead, regionSize, e.sink.at(0, 64))},
		{"writing without the right", e.theirSource.request(driver.OpWrite, 0, e.source.at(64, 64))},
	} {
		out, _ := e.connect(nil)
		e.note("%s", c.doing)
		e.denied(out, c.wr)
	}
	seed, _ := e.seeds(0)
	e.same(e.source.memory, noise.Bytes(seed, regionSize))
}

func checkFlushes(e *end) {
	out, _ := e.connect(nil)
	const requests = 4
	// The other end has no receive, so these stay in the queue.
	for id := range requests {
		wr := e.message(0, 64)
		wr.ID = uint64(id)
		e.post(out, wr)
	}
	e.flushes(out, "sends", requests)
	e.meet()

	_, in := e.connect(nil)
	for id := range requests {
		e.receive(in, id, e.sink.at(0, 64))
	}
	e.flushes(in, "receives", requests)
	e.verify()
}

func (e *end) flushes(qp driver.QP, what string, requests int) {
	e.note("flushing %s by a move to the error state", what)
	e.must(qp.Modify(driver.QPAttr{State: driver.StateError}, driver.AttrState))
	for id := range requests {
		e.expect(qp, id, driver.StatusFlushed)
	}
}
