//go:build linux

package selftest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

func TestAGoodCardPassesEveryCheck(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	o := between(t, card(nil), card(nil))
	o.Perftest = true
	var announced []string
	o.Starting = func(check string, r Report) error {
		require.Equal(t, []string{check}, r.Faults(), "a crash would be laid to the check that runs: %+v", r.Checks)
		require.False(t, r.Passed)
		announced = append(announced, check)
		return nil
	}
	r, err := Run(t.Context(), o)
	require.NoError(t, err)
	require.True(t, r.Passed, "%+v", r.Checks)
	require.Len(t, announced, len(r.Checks))
	for _, c := range append(verbsChecks, channelChecks...) {
		require.Equal(t, Passed, r.find(t, c.name).Status, c.name)
	}
	require.Len(t, r.Measurements, len(workloads))
	for i, w := range workloads {
		require.NotZero(t, r.Measurements[i].Verbena)
		require.Nil(t, r.Measurements[i].Perftest)
		require.Equal(t, Skipped, r.find(t, w.perftestName()).Status)
		require.Contains(t, r.find(t, w.perftestName()).Detail, "perftest is not installed")
	}
	require.Equal(t, "built-in", r.Server.Cards[0].Firmware)
	require.NotEmpty(t, r.Server.Kernel)
}

func TestEachFamilyOfCardsPassesTheVerbsChecks(t *testing.T) {
	t.Parallel()
	for _, family := range soft.Families {
		r := connected(t, between(t, card(family.Play), card(family.Play)))
		for _, c := range verbsChecks {
			r.checkVerbs(c)
		}
		require.Empty(t, r.report.Faults(), "%s: %+v", family.Name, r.report.Checks)
	}
}

func TestABadSettingIsNamedBeforeAnyCheck(t *testing.T) {
	for variable, value := range map[string]string{"VERBENA_GID_INDEX": "third", "VERBENA_SHM_DIR": "/no/home/someone"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			r, err := Run(t.Context(), between(t, card(nil), card(nil)))
			require.NoError(t, err)
			require.Len(t, r.Checks, 1)
			require.Contains(t, r.find(t, clientSetUp).Detail, variable)
			require.NotContains(t, r.find(t, clientSetUp).Detail, "someone")
		})
	}
}

func TestWhatEitherCardDoesNotClaimIsSkipped(t *testing.T) {
	t.Parallel()
	lesser := card(func(m *soft.Model) { m.Attr.Capabilities, m.Attr.MaxSRQDepth, m.Attr.MaxSGE, m.MaxInline = 0, 0, 1, 0 })
	for _, o := range []Options{between(t, lesser, card(nil)), between(t, card(nil), lesser)} {
		r := connected(t, o)
		var skipped []string
		for _, c := range verbsChecks {
			if r.checkVerbs(c); r.report.find(t, c.name).Status == Skipped {
				skipped = append(skipped, c.name)
			}
		}
		require.Empty(t, r.report.Faults(), "%+v", r.report.Checks)
		require.Equal(t, []string{"verbs/inline", "verbs/extended", "verbs/atomics", "verbs/windows", "verbs/window-bounds", "verbs/srq"}, skipped)
	}
}

// misplaces has requests of one operation take or put their bytes one further on.
func misplaces(op driver.Op, over uint32) driver.Driver {
	return fault{send: func(wr *driver.SendWR) {
		if last := len(wr.SGEs) - 1; wr.Op == op && last >= 0 && wr.SGEs[last].Length > over {
			if op == driver.OpSend {
				wr.SGEs[last].Addr++
			} else {
				wr.SGEs[last].Length--
			}
		}
	}}.planted()
}

func TestEachCheckFindsAFaultAtEitherEnd(t *testing.T) {
	t.Parallel()
	// As Broadcom's builders do, when they take only the last request of a list.
	staleOpcodes := fault{list: func(wrs []driver.SendWR) {
		for i := range wrs[1:] {
			if wrs[i].Op == driver.OpWrite {
				wrs[i].SGEs = nil
			}
		}
	}}.planted()
	onCompletion := func(change func(*driver.WC)) driver.Driver { return fault{complete: change}.planted() }
	onSend := func(change func(*driver.SendWR)) driver.Driver { return fault{send: change}.planted() }
	for _, c := range []struct {
		check, detail string
		faulty        driver.Driver
	}{
		{"verbs/sends", "sending 4097 bytes: byte", misplaces(driver.OpSend, 4096)},
		{"verbs/sends", "immediate", onSend(func(wr *driver.SendWR) { wr.Imm >>= 8 })},
		{"verbs/inline", "sending 1 bytes inline: byte 0", card(func(m *soft.Model) { m.CorruptsInline = true })},
		{"verbs/batches", "as one list: byte", staleOpcodes},
		{"verbs/extended", "as one list: byte", staleOpcodes},
		{"verbs/late-receive", "sending before the receive is posted", misplaces(driver.OpSend, 0)},
		{"verbs/writes", "writing 4096 bytes: byte", misplaces(driver.OpWrite, 4095)},
		{"verbs/reads", "reading 4095 bytes: byte", misplaces(driver.OpRead, 64)},
		{"verbs/atomics", "is 0x00000000_05060708, and not 0x01020304_05060708", onSend(func(wr *driver.SendWR) { wr.Swap &= 1<<32 - 1 })},
		{"verbs/windows", "window bind error", card(func(m *soft.Model) { m.FailsBinds = true })},
		{"verbs/window-bounds", `completed with "success"`, onSend(func(wr *driver.SendWR) { wr.Length *= 2 })},
		{"verbs/srq", "not in the queue", onCompletion(func(wc *driver.WC) { wc.ID &^= 1 })},
		{"verbs/events", "after an event", onCompletion(func(wc *driver.WC) { wc.ID = 0 })},
		{"verbs/errors", "writing without the right", fault{register: func(a driver.Access) driver.Access { return a | driver.AccessRemoteWrite }}.planted()},
		{"verbs/flushes", "completed in place of", onCompletion(func(wc *driver.WC) { wc.ID = 0 })},
		{"channel/messages", "65537 bytes each way: byte", misplaces(driver.OpRead, 64<<10)},
		{"channel/grants", "writing to a grant: byte", misplaces(driver.OpWrite, 1000)},
		{"channel/blocks", "writing 256 blocks: byte", misplaces(driver.OpWrite, 1000)},
		{"channel/batches", "at a time: byte", corruptsPayloads()},
		{"channel/streams", "each way: byte", corruptsPayloads()},
		{"channel/rpc", "goroutines: byte", misplaces(driver.OpRead, 64<<10)},
		{"channel/close", "peer that closes: byte", corruptsPayloads()},
		{"channel/connections", "at once: byte", corruptsPayloads()},
	} {
		t.Run(c.check, func(t *testing.T) {
			good := card(nil)
			for _, o := range []Options{between(t, c.faulty, good), between(t, good, c.faulty)} {
				r := newRun(t.Context(), o)
				r.route = r.setUp()[0]
				r.check(named(t, c.check))
				require.Equal(t, []string{c.check}, r.report.Faults())
				require.Equal(t, Failed, r.report.find(t, c.check).Status)
				require.Contains(t, r.report.redacted(nil).find(t, c.check).Detail, c.detail)
			}
		})
	}
}

// corruptsPayloads spoils the middle of long sends, and so neither their frames' headers nor a connection's probe.
func corruptsPayloads() driver.Driver {
	return fault{send: func(wr *driver.SendWR) {
		i := slices.IndexFunc(wr.SGEs, func(sge driver.SGE) bool { return sge.Length > 4500 })
		if i >= 0 && (wr.Op == driver.OpSend || wr.Op == driver.OpSendImm) {
			sge := wr.SGEs[i]
			wr.SGEs = slices.Replace(wr.SGEs, i, i+1,
				driver.SGE{Addr: sge.Addr, Length: 2000, LKey: sge.LKey},
				driver.SGE{Addr: sge.Addr + 2001, Length: 100, LKey: sge.LKey},
				driver.SGE{Addr: sge.Addr + 2100, Length: sge.Length - 2100, LKey: sge.LKey})
		}
	}}.planted()
}

func TestACheckThatHangsIsTimedOutAndNamed(t *testing.T) {
	t.Parallel()
	release := make(chan struct{})
	stuck := fault{send: func(wr *driver.SendWR) {
		if wr.Op == driver.OpRead {
			<-release
		}
	}}.planted()
	defer close(release)
	runs := map[*run]string{
		connected(t, between(t, stuck, card(nil))):                       "verbs/reads",
		connected(t, between(t, card(nil), stuck)):                       "verbs/reads",
		connected(t, between(t, fault{deaf: true}.planted(), card(nil))): "verbs/events",
	}
	var running sync.WaitGroup
	for r, name := range runs {
		c := named(t, name)
		running.Go(func() {
			r.Timeout = 500 * time.Millisecond
			r.check(c)
			r.Timeout = time.Minute
			r.check(connectCheck)
		})
	}
	running.Wait()
	for r, name := range runs {
		require.Equal(t, []string{name}, r.report.Faults(), "the next check passes: %+v", r.report.Checks)
		require.Equal(t, TimedOut, r.report.find(t, name).Status)
		require.Contains(t, r.report.find(t, name).Detail, "timed out after 500ms, while ")
	}
}

func TestChecksAreSkippedAfterSeveralHangs(t *testing.T) {
	r := newRun(t.Context(), Options{})
	hang := func() (string, error) { return "", &hangError{ours: new("reading"), theirs: new("writing")} }
	for range maxTimeouts {
		require.Equal(t, "timed out after 0s, while reading; the server was writing", r.step("hangs", hang).Detail)
	}
	require.Equal(t, Skipped, r.step("next", hang).Status)
}

func TestAPanicOrAFailedCloseFailsTheCheck(t *testing.T) {
	r := connected(t, between(t, fault{send: func(wr *driver.SendWR) {
		if wr.Op == driver.OpRead {
			panic("no reads")
		}
	}}.planted(), card(nil)))
	require.EqualError(t, r.play(named(t, "verbs/reads"), r.order("verbs/reads")), "panic while reading 1 bytes: no reads")

	_, err := attempt(t.Context(), time.Minute, func(t *trial) bool {
		t.own(busyObject{}, nil)
		return true
	})
	require.EqualError(t, err, "closing a selftest.busyObject: busy")
}

type busyObject struct{}

func (busyObject) Close() error { return errors.New("busy") }

func TestAnEndWithNoCardSaysSo(t *testing.T) {
	for check, o := range map[string]Options{
		clientSetUp: between(t, soft.Host{}, card(nil)),
		serverSetUp: between(t, card(nil), soft.Host{}),
	} {
		r, err := Run(t.Context(), o)
		require.NoError(t, err)
		require.False(t, r.Passed)
		require.Equal(t, []string{check}, r.Faults())
		require.Contains(t, r.find(t, check).Detail, "there is no card to test")
	}
}

func TestAnUnsupportedCardDoesNotHideAGoodOne(t *testing.T) {
	host := soft.NewHost(new(soft.Faults), new(soft.Faults))
	host[0].Describe(func(m *soft.Model) { m.Attr.IWARP, m.Gbps = true, 400 })
	r := connected(t, between(t, host, host)).report
	require.Equal(t, [2]string{"soft1:1", "soft1:1"}, [2]string{r.Route.Client, r.Route.Server})
	require.Contains(t, r.Client.Cards[0].Unusable, "iWARP")
}

func TestARouteThatFailsIsPassedOver(t *testing.T) {
	r := newRun(t.Context(), between(t, card(nil), card(nil)))
	good := r.setUp()[0]
	bad := good
	bad.Server.Port = 2
	r.connect([]route{bad, good})
	require.Equal(t, good, r.route)
	require.Empty(t, r.report.Faults())
	require.Contains(t, r.report.find(t, "verbs/connect").Detail, "passed over soft0:1 to soft0:2")

	r = newRun(t.Context(), r.Options)
	r.connect([]route{bad})
	r.checkVerbs(verbsChecks[0])
	require.Equal(t, []string{"verbs/connect"}, r.report.Faults())
	require.Equal(t, Skipped, r.report.find(t, verbsChecks[0].name).Status)
}

func TestAListenerThatOnlyMeasuresNamesTheRightOne(t *testing.T) {
	r, err := Run(t.Context(), Options{Local: Local{Driver: card(nil)}, Server: serve(t, bench.Server{}), Timeout: time.Minute})
	require.NoError(t, err)
	require.Contains(t, r.find(t, serverSetUp).Detail, "verbena selftest -listen")
}

func TestAnInterruptedRunDoesNotPass(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r, err := Run(ctx, between(t, fault{send: func(wr *driver.SendWR) {
		if wr.Op == driver.OpSendImm {
			cancel()
		}
	}}.planted(), card(nil)))
	require.ErrorIs(t, err, context.Canceled)
	require.False(t, r.Passed)
	require.Equal(t, "verbs/sends", r.Checks[len(r.Checks)-1].Check)
}
