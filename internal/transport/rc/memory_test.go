//go:build linux

package rc

import (
	"reflect"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	offer     = transport.Use{Rights: driver.AccessRemoteRead, Partial: true}
	readOnly  = transport.Use{Rights: driver.AccessRemoteRead}
	readWrite = transport.Use{Rights: driver.AccessRemoteRead | driver.AccessRemoteWrite}
)

// inPoll reports whether its caller runs under router.Complete.
func inPoll() bool { return runsUnder(reflect.ValueOf((*router).Complete)) }

func runsUnder(function reflect.Value) bool {
	name := runtime.FuncForPC(function.Pointer()).Name()
	callers := make([]uintptr, 64)
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers)])
	for {
		frame, more := frames.Next()
		if frame.Function == name || !more {
			return frame.Function == name
		}
	}
}

// A callCount counts a node's calls into its device.
type callCount struct{ slow, slowInPoll, postsInPoll atomic.Int64 }

func countCalls(n *node) *callCount {
	c := new(callCount)
	slow := func() {
		if c.slow.Add(1); inPoll() && !runsUnder(reflect.ValueOf((*receiveQueue).overtakeRefill)) {
			c.slowInPoll.Add(1)
		}
	}
	n.nic.deregisters.Store(&slow)
	n.faults.Hook(func(call soft.Call, phase soft.Phase) {
		switch {
		case phase != soft.Before:
		case call == soft.CallRegister, call == soft.CallAllocWindow:
			slow()
		case call == soft.CallPostRecv && inPoll():
			c.postsInPoll.Add(1)
		}
	})
	return c
}

// mixedTraffic sends small and long messages to a slow reader, and has it reach exposed memory.
func mixedTraffic(t *testing.T, a, b *transporttest.End) {
	const count = 40
	b.KeepBlocks() // so that its slots need new memory
	for _, size := range []int{64, short, wire.MaxPayload} {
		for n := range count {
			if size <= wire.MaxTiny {
				a.SendTiny(pattern(n, size))
			} else {
				a.Send(a.Alloc(pattern(n, size)))
			}
		}
		for n := range count {
			b.Expect(n, size)
		}
	}
	b.ReleaseBlocks()
	for _, use := range []transport.Use{offer, readOnly, readWrite} {
		target, local := a.Alloc(pattern(0, 128<<10)), b.Foreign(make([]byte, 128<<10))
		exposure := a.Expose(target, use)
		pin, err := b.Remote.Pin(local, transport.Use{Partial: true}) // a region for this read alone
		require.NoError(t, err)
		b.Push(transport.Now, func() { require.True(t, b.Remote.Post(transporttest.At(driver.OpRead, local, target, exposure), pin)) })
		require.NoError(t, b.NextOutcome().Err)
		a.Invalidate(exposure)
		target.Block.Unref()
	}
}

func TestAPollMakesNoSlowCallButToOvertakeTheRefill(t *testing.T) {
	for name, s := range map[string]setup{"fast NIC": {gbps: fastGbps}, "Soft-RoCE": {model: likeSoftRoCE}} {
		t.Run(name, func(t *testing.T) {
			from, to := newNode(t, s), newNode(t, s)
			a, b := connect(from, to)
			counts := []*callCount{countCalls(from), countCalls(to)}
			for range 2 {
				mixedTraffic(t, a, b)
				mixedTraffic(t, b, a)
			}
			for _, c := range counts {
				require.Positive(t, c.slow.Load(), "the traffic needs slow calls")
				require.Positive(t, c.postsInPoll.Load(), "a poll can be told")
				require.Zero(t, c.slowInPoll.Load())
			}
		})
	}
}

func isRelaxed(access driver.Access) bool { return access&driver.AccessRelaxedOrdering != 0 }

func TestOrderingIsRelaxedOnlyWhereNoPeerWrites(t *testing.T) {
	for name, c := range map[string]struct {
		setup
		relaxed bool
	}{
		"fast NIC":        {setup{gbps: fastGbps}, true},
		"slow NIC":        {setup{}, false},
		"a memlock limit": {setup{gbps: fastGbps, lockLimited: true}, false},
	} {
		t.Run(name, func(t *testing.T) {
			n, a, _ := newPair(t, c.setup)
			view := a.Alloc(make([]byte, 5000))
			defer view.Block.Unref()
			pools := n.nic.seen().registered
			require.NotEmpty(t, pools)
			for _, access := range pools {
				require.Equal(t, c.relaxed, isRelaxed(access))
			}

			for _, use := range []transport.Use{offer, readOnly, readWrite, {Rights: driver.AccessRemoteAtomic}} {
				a.Invalidate(a.Expose(view, use))
			}
			var relaxed []bool
			for _, access := range n.nic.seen().boundOver {
				relaxed = append(relaxed, isRelaxed(access))
			}
			require.Equal(t, []bool{c.relaxed, c.relaxed, false, false}, relaxed)
			for _, access := range n.nic.seen().registered {
				require.Zero(t, access&(readWrite.Rights|driver.AccessRemoteAtomic), "a peer gets in only through a window")
			}
		})
	}
}
