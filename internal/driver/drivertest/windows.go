package drivertest

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The range of its region that a grant opens.
const grantOffset, grantLength = 1024, 512

// A grant is a window of the owner's, over a region that has no remote rights.
type grant struct {
	*region
	user, owner *end
	window      driver.Window
}

// windowCase runs on a device that has windows, and checks that any other refuses them.
func windowCase(name string, run func(*pair, grant)) testCase {
	return testCase{name, func(p *pair) {
		if !p.has(driver.CapWindows) {
			_, err := p.b.pd.AllocWindow()
			p.ErrorIs(err, syscall.EOPNOTSUPP)
			return
		}
		var g grant
		g.user, g.owner = p.connect(driver.RC)
		g.region = p.b.register(p.b.pd, 4096, driver.AccessLocalWrite|driver.AccessWindowBind)
		var err error
		g.window, err = p.b.pd.AllocWindow()
		p.b.own(g.window, err)
		run(p, g)
	}}
}

func (g grant) binding(key uint32, access driver.Access) driver.SendWR {
	return driver.SendWR{
		Op: driver.OpBind, Flags: driver.Signaled, Window: g.window, Region: g.mr,
		RemoteAddr: g.addr(grantOffset), Length: grantLength, RKey: key, Access: access,
		Imm: 7, // left over in a request that is reused, and to be ignored
	}
}

func (g grant) bind(access driver.Access) uint32 {
	key := driver.NextKey(g.window.RKey())
	g.owner.do(g.binding(key, access), driver.WCBind)
	g.owner.Equal(key, g.window.RKey())
	return key
}

func invalidation(key uint32) driver.SendWR {
	return driver.SendWR{Op: driver.OpLocalInvalidate, Flags: driver.Signaled, RKey: key}
}

// through is a request of the user's for as many bytes as the grant has.
func (g grant) through(key uint32, op driver.Op, offset int) driver.SendWR {
	wr := g.remote(op, offset, g.user.at(0, grantLength))
	wr.RKey = key
	return wr
}

func (g grant) reads(key uint32) {
	g.user.t.Helper()
	clear(g.user.mem[:grantLength])
	g.user.do(g.through(key, driver.OpRead, grantOffset), driver.WCRead)
	g.user.Equal(g.mem[grantOffset:][:grantLength], g.user.mem[:grantLength])
}

func (g grant) denies(key uint32) {
	g.user.t.Helper()
	g.user.fails(g.through(key, driver.OpRead, grantOffset), driver.StatusRemoteAccess)
}

var windowCases = []testCase{
	windowCase("a window opens its range until it is invalidated", func(p *pair, g grant) {
		key := g.bind(driver.AccessRemoteRead | driver.AccessRemoteWrite)
		g.user.do(g.through(key, driver.OpWrite, grantOffset), driver.WCWrite)
		p.Equal(g.user.mem[:grantLength], g.mem[grantOffset:][:grantLength])
		g.reads(key)
		g.owner.do(invalidation(key), driver.WCLocalInvalidate)
		g.denies(key)
	}),
	windowCase("a window gives only its own rights", func(_ *pair, g grant) {
		key := g.bind(driver.AccessRemoteRead)
		g.user.fails(g.through(key, driver.OpWrite, grantOffset), driver.StatusRemoteAccess)
	}),
	windowCase("a window's bounds are checked if the device says so", func(p *pair, g grant) {
		g.user.post(g.through(g.bind(driver.AccessRemoteRead), driver.OpRead, grantOffset+1))
		g.user.expect(0, either(p.has(driver.CapWindowBounds), driver.StatusRemoteAccess, driver.StatusSuccess))
	}),
	windowCase("a window never reaches beyond its region", func(_ *pair, g grant) {
		wr := g.through(g.bind(driver.AccessRemoteRead), driver.OpRead, len(g.mem)-grantLength+1)
		g.user.fails(wr, driver.StatusRemoteAccess)
	}),
	windowCase("a window serves only the queue pair that bound it", func(p *pair, g grant) {
		key := g.bind(driver.AccessRemoteRead)
		stranger, _ := p.connect(driver.RC)
		stranger.fails(g.through(key, driver.OpRead, grantOffset), driver.StatusRemoteAccess)
		g.reads(key)
	}),
	windowCase("a batch can bind a window again and the old key ends", func(_ *pair, g grant) {
		first := driver.NextKey(g.window.RKey())
		second := driver.NextKey(first)
		g.owner.post(g.binding(first, driver.AccessRemoteRead), invalidation(first),
			g.binding(second, driver.AccessRemoteRead))
		for _, op := range []driver.WCOp{driver.WCBind, driver.WCLocalInvalidate, driver.WCBind} {
			g.owner.succeeds(0, op)
		}
		g.reads(second)
		g.denies(first)
	}),
	windowCase("a send can invalidate the receiver's window", func(p *pair, g grant) {
		key := g.bind(driver.AccessRemoteRead)
		g.owner.postRecv(1, g.owner.at(0, 8))
		wr := g.user.message(2, g.user.at(0, 8))
		wr.Op, wr.RKey = driver.OpSendInvalidate, key
		g.user.do(wr, driver.WCSend)
		wc := g.owner.succeeds(1, driver.WCRecv)
		p.Equal(driver.WCHasInvalidated, wc.Flags&(driver.WCHasInvalidated|driver.WCHasImm))
		p.Equal(key, wc.Imm)
		g.denies(key)
	}),
	windowCase("a bound window holds its region until it is closed", func(p *pair, g grant) {
		key := g.bind(driver.AccessRemoteRead)
		p.Error(g.mr.Close())
		g.reads(key)
		p.b.close(g.window)
		g.denies(key)
		p.b.close(g.mr)
	}),
	windowCase("a bound window cannot be bound again", func(_ *pair, g grant) {
		key := g.bind(driver.AccessRemoteRead)
		g.owner.failsLocally(g.binding(driver.NextKey(key), driver.AccessRemoteRead), driver.StatusWindowBind)
	}),
	windowCase("a bind needs the region's leave", func(_ *pair, g grant) {
		g.region = g.owner.region
		g.owner.failsLocally(g.binding(driver.NextKey(g.window.RKey()), driver.AccessRemoteRead), driver.StatusWindowBind)
	}),
	windowCase("a bind must lie within its region", func(_ *pair, g grant) {
		wr := g.binding(driver.NextKey(g.window.RKey()), driver.AccessRemoteRead)
		wr.Length = uint64(len(g.mem))
		g.owner.failsLocally(wr, driver.StatusWindowBind)
	}),
}
