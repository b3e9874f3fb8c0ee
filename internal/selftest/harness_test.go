//go:build linux

package selftest

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
)

func TestMain(m *testing.M) {
	if name := filepath.Base(os.Args[0]); strings.HasPrefix(name, "ib_send_") {
		os.Exit(playPerftest(name, os.Args[1:]))
	}
	for _, name := range variables {
		_ = os.Unsetenv(name)
	}
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

// card is a host with one soft device, which edit may change.
func card(edit func(*soft.Model)) soft.Host {
	faults := new(soft.Faults)
	host := soft.NewHost(faults)
	if edit != nil {
		faults.Describe(edit)
	}
	return host
}

// serve starts a server on loopback, and returns its address.
func serve(t *testing.T, server bench.Server) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- server.Serve(ctx, listener) }()
	t.Cleanup(func() {
		cancel()
		assert.NoError(t, <-served)
	})
	return listener.Addr().String()
}

// between starts a server on one driver, and gives the options of a client on another.
func between(t *testing.T, client, server driver.Driver) Options {
	s := &Server{Local: Local{Driver: server}}
	return Options{Local: Local{Driver: client}, Server: serve(t, s.Extend(bench.Server{})), Timeout: 20 * time.Second, Duration: time.Millisecond}
}

// connected is a run that is ready for any check.
func connected(t *testing.T, o Options) *run {
	r := newRun(t.Context(), o)
	r.connect(r.setUp())
	require.NotNil(t, r.report.Route, "%+v", r.report.Checks)
	return r
}

func named(t *testing.T, name string) check {
	all := served()
	i := slices.IndexFunc(all, func(c check) bool { return c.name == name })
	require.GreaterOrEqual(t, i, 0, name)
	return all[i]
}

func (r Report) find(t *testing.T, check string) Result {
	i := slices.IndexFunc(r.Checks, func(c Result) bool { return c.Check == check })
	require.GreaterOrEqual(t, i, 0, "no %s in %+v", check, r.Checks)
	return r.Checks[i]
}

// A fault is a mistake in a driver. Each function that is not nil changes what passes through.
type fault struct {
	send     func(*driver.SendWR)
	list     func([]driver.SendWR)
	complete func(*driver.WC)
	register func(driver.Access) driver.Access
	modify   func(*driver.QPAttr) (ignore bool)
	deaf     bool // whether arming does nothing
}

type faultyDriver struct {
	driver.Driver
	*fault
}

type faultyDevice struct {
	driver.Device
	*fault
}

type faultyCQ struct {
	driver.CQ
	*fault
}

type faultyPD struct {
	driver.PD
	*fault
}

type faultyQP struct {
	driver.QP
	*fault
}

func (f fault) planted() driver.Driver { return faultyDriver{card(nil), &f} }

func (d faultyDriver) Open(name string) (driver.Device, error) {
	dev, err := d.Driver.Open(name)
	return faultyDevice{dev, d.fault}, err
}

func (d faultyDevice) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	cq, err := d.Device.CreateCQ(config)
	return faultyCQ{cq, d.fault}, err
}

func (d faultyDevice) AllocPD() (driver.PD, error) {
	pd, err := d.Device.AllocPD()
	return faultyPD{pd, d.fault}, err
}

func (c faultyCQ) Poll(wc []driver.WC) (int, bool, error) {
	n, busy, err := c.CQ.Poll(wc)
	for i := 0; i < n && c.complete != nil; i++ {
		c.complete(&wc[i])
	}
	return n, busy, err
}

func (c faultyCQ) Arm(solicitedOnly bool) error {
	if c.deaf {
		return nil
	}
	return c.CQ.Arm(solicitedOnly)
}

func (p faultyPD) Register(memory []byte, access driver.Access) (driver.MR, error) {
	if p.register != nil {
		access = p.register(access)
	}
	return p.PD.Register(memory, access)
}

func (p faultyPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	config.SendCQ, config.RecvCQ = config.SendCQ.(faultyCQ).CQ, config.RecvCQ.(faultyCQ).CQ
	qp, err := p.PD.CreateQP(config)
	return faultyQP{qp, p.fault}, err
}

func (q faultyQP) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	if q.modify != nil && q.modify(&attr) {
		return nil
	}
	return q.QP.Modify(attr, mask)
}

func (q faultyQP) PostSend(wrs []driver.SendWR) (int, error) {
	wrs = slices.Clone(wrs)
	for i := 0; i < len(wrs) && q.send != nil; i++ {
		wrs[i].SGEs = slices.Clone(wrs[i].SGEs)
		q.send(&wrs[i])
	}
	if q.list != nil {
		q.list(wrs)
	}
	return q.QP.PostSend(wrs)
}
