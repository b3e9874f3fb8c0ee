package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/units"
)

// transferTime bounds one trial. It outlasts the library's own limits, whose errors say more.
const transferTime = 30 * time.Second

// A stage is how far a trial got.
type stage int

const (
	preparing stage = iota
	connecting
	sendingSmall
	fillingMTU
	sendingLarge
)

// A trial is an attempt at one transport.
type trial struct {
	path  bench.Path
	stage stage
	size  int
	err   error
}

// try echoes checked messages of growing size, each on a new connection, until one fails.
func try(ctx context.Context, server string, settings bench.Settings) trial {
	var t trial
	for _, next := range []stage{sendingSmall, fillingMTU, sendingLarge} {
		t.size = map[stage]int{sendingSmall: 64, fillingMTU: t.path.MTU, sendingLarge: 1 << 20}[next]
		if t.size == 0 {
			continue // only rdma has an MTU
		}
		if t.err = t.echo(ctx, server, settings, next); t.err != nil {
			break
		}
	}
	return t
}

func (t *trial) echo(ctx context.Context, server string, settings bench.Settings, next stage) (err error) {
	ctx, cancel := context.WithTimeout(ctx, transferTime)
	defer cancel()
	t.stage = preparing
	s, err := bench.Open(ctx, server, bench.Job{Work: bench.RoundTrip, Via: bench.Messages, Size: t.size, Conns: 1, Settings: settings})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	t.stage = connecting
	if err := s.Connect(ctx); err != nil {
		return err
	}
	t.stage, t.path = next, s.Path()
	_, err = s.Pass(ctx, bench.Limit{Count: 2})
	return err
}

// record adds the finding of a trial.
func (d *doctor) record(check string, t trial, remedy string) {
	const narrowPath = "small packets arrive, but those that fill the MTU do not"
	const widen = `a link on the path has a smaller MTU than both hosts: find it with "tracepath REMOTE" and raise it, ` +
		`or lower this end's with "sudo ip link set INTERFACE mtu 1500"`
	switch {
	case t.err == nil && t.path.MTULowered:
		d.Findings = append(d.Findings, finding{check, warned, fmt.Sprintf("%s, so connections step down to %d", narrowPath, t.path.MTU), widen})
	case t.err == nil && t.path.MTU == 0:
		d.pass(check, "echoed 64B and 1MiB over %v", t.path)
	case t.err == nil:
		d.pass(check, "echoed 64B, %s and 1MiB over %v", units.Size(t.path.MTU), t.path)
	case t.stage == preparing:
		d.fault(check, t.err, remedy)
	case t.stage == connecting:
		d.fault(check, fmt.Errorf("cannot connect: %w", t.err), remedy)
	case t.stage == sendingSmall:
		d.fault(check, fmt.Errorf("connects, but a message of 64B fails: %w", t.err), remedy)
	case t.stage == fillingMTU:
		d.fault(check, fmt.Errorf("%s: %w", narrowPath, t.err), widen)
	default:
		d.fault(check, fmt.Errorf("single packets arrive, but a message of 1MiB fails: %w", t.err),
			`the path loses bursts: look for drops with "ethtool -S INTERFACE", and give -traffic-class the class that the switches keep lossless`)
	}
	if t.err == nil {
		d.working = append(d.working, check)
	}
}

func (d *doctor) try(ctx context.Context, server, transport, device string) trial {
	d.console.progress(fmt.Sprintf("trying %s to %s", cmp.Or(transport, "the default transport"), server))
	settings := d.settings
	settings.Transport, settings.Device = transport, device
	return try(ctx, server, settings)
}

// tryRDMA tells a path that drops large packets from one that drops all. Both stop a connection,
// whose first message fills the MTU, so one that fails is tried again with the smallest MTU.
func (d *doctor) tryRDMA(ctx context.Context, peer string) trial {
	t := d.try(ctx, peer, "rdma", d.settings.Device)
	if t.err == nil || t.stage != connecting {
		return t
	}
	settings := d.settings
	settings.Transport, settings.Hooks = "rdma", &hooks.Set{RDMA: narrowDriver{d.driver}}
	if narrow := (trial{size: 64}); narrow.echo(ctx, peer, settings, sendingSmall) == nil {
		t.stage = fillingMTU
	}
	return t
}

// A narrowDriver makes every port seem to have the smallest MTU.
type narrowDriver struct{ driver.Driver }

func (d narrowDriver) Open(name string) (driver.Device, error) {
	dev, err := d.Driver.Open(name)
	if err != nil {
		return nil, err
	}
	return narrowDevice{dev}, nil
}

type narrowDevice struct{ driver.Device }

func (d narrowDevice) Port(n uint8) (driver.PortAttr, error) {
	port, err := d.Device.Port(n)
	port.MTU = 256
	return port, err
}

// overLoopback makes a trial against a server in this process.
func (d *doctor) overLoopback(ctx context.Context, transport, device string) trial {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return trial{err: err}
	}
	ctx, cancel := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() { served <- bench.Server{Device: device}.Serve(ctx, listener) }()
	t := d.try(ctx, listener.Addr().String(), transport, device)
	cancel()
	t.err = errors.Join(t.err, <-served)
	return t
}

func (d *doctor) checkTransfers(ctx context.Context, usable []fabric.Selector) {
	const settingsRemedy = `correct what "env | grep VERBENA_" shows, or unset it; this user must be able to write to VERBENA_SHM_DIR`
	first := len(d.Findings)
	for _, port := range usable {
		remedy := fmt.Sprintf(`see whether "ibv_rc_pingpong -d %s -i %d" works, and what "dmesg" says`, port.Device, port.Port)
		d.record("loopback rdma", d.overLoopback(ctx, "rdma", port.String()), remedy)
	}
	if d.works("loopback rdma") {
		d.excuse(first, warned)
	} else if len(usable) == 0 {
		d.Findings = append(d.Findings, finding{"loopback rdma", skipped, "there is no usable port", ""})
	}
	for _, transport := range []string{"shm", "tcp"} {
		d.record("loopback "+transport, d.overLoopback(ctx, transport, d.settings.Device), settingsRemedy)
	}
	if d.works("loopback shm") {
		d.checkSharing()
	}
	if t := d.overLoopback(ctx, "", d.settings.Device); t.err == nil {
		d.SameHost = t.path.Transport
	} else {
		d.record("default", t, settingsRemedy)
	}
	asked := strings.ToLower(strings.TrimSpace(os.Getenv("VERBENA_TRANSPORT")))
	for _, transport := range []string{"tcp", "rdma"} {
		if d.works("loopback "+transport) && (asked == "" || asked == "auto" || asked == transport) {
			d.OtherHosts = transport
		}
	}
}

func (d *doctor) checkPeer(ctx context.Context, peer string) {
	d.Peer = peer
	d.console.progress("calling " + peer)
	if _, _, err := bench.Run(ctx, peer, bench.Job{Work: bench.RoundTrip, Via: bench.TCP, Size: 64, Conns: 1}, bench.Limit{Count: 1}); err != nil {
		_, port, _ := net.SplitHostPort(peer)
		d.fault("peer", err, fmt.Sprintf(`run "verbena doctor -listen :%s" there, and let that TCP port and the next through its firewall`, port))
		return
	}
	d.pass("peer", "%s answers over plain TCP", peer)
	const readPeer = "see what the peer's doctor printed"
	d.record("peer rdma", d.tryRDMA(ctx, peer), readPeer+
		`; if both hosts pass, check the route with "ping -I LOCAL REMOTE" on their GIDs' addresses, and that UDP port 4791 is open`)
	first := len(d.Findings)
	shared := d.try(ctx, peer, "shm", d.settings.Device)
	d.record("peer shm", shared, sharingRemedy(shared.err))
	d.excuse(first, skipped) // it is only for one host
	d.record("peer tcp", d.try(ctx, peer, "tcp", d.settings.Device), readPeer)
	if t := d.try(ctx, peer, "", d.settings.Device); t.err == nil {
		d.PeerPath = &t.path
	} else {
		d.record("peer default", t, readPeer)
	}
}
