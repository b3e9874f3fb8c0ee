//go:build linux

package faulttest

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// These tests change the network and power a machine off, so they run only where
// dev/rdma.d/faults starts them: in a guest, cabled to another that runs the echo server.
const (
	guestInterface = "rx0"
	guestPeer      = "192.0.2.2:7471"
	guestVariable  = "VERBENA_TEST_FAULT_GUEST"
)

func inGuest() bool {
	_, err := net.InterfaceByName(guestInterface)
	return err == nil && os.Getenv(guestVariable) != ""
}

// guestEndpoint skips the test unless the script asked for its kind.
func guestEndpoint(t *testing.T, kind string, config *channel.Config) *channel.Endpoint {
	needGuest(t, kind)
	return verbenatest.Open(t, config)
}

func needGuest(t *testing.T, kind string) {
	if os.Getenv(guestVariable) != kind {
		t.Skip("runs in dev/rdma.d/faults")
	}
	require.True(t, inGuest(), "there is no interface %s", guestInterface)
	checkLeaks(t)
}

func dialPeer(t *testing.T, ep *channel.Endpoint) *channel.Conn {
	t.Helper()
	return dialGuest(t, ep, guestPeer)
}

// dialGuest waits for the peer's server, or the link, to be back.
func dialGuest(t *testing.T, ep *channel.Endpoint, address string) *channel.Conn {
	t.Helper()
	for ctx := bounded(t); ; time.Sleep(100 * time.Millisecond) {
		c, err := ep.Dial(ctx, address)
		if err == nil {
			return c
		}
		require.NoError(t, ctx.Err(), "the last dial: %v", err)
	}
}

func shell(t *testing.T, command string) string {
	t.Helper()
	output, err := exec.Command("sh", "-ec", command).CombinedOutput()
	require.NoError(t, err, "%s: %s", command, output)
	return string(output)
}

func alter(t *testing.T, change, undo string) {
	shell(t, change)
	t.Cleanup(func() { shell(t, undo) })
}

func order(t *testing.T, c *channel.Conn, what string) {
	require.NoError(t, c.SendMessage(bounded(t), []byte(what)))
}

func TestGuestsSurviveLossDelayAndReordering(t *testing.T) {
	needGuest(t, "network")
	for _, damage := range []string{"loss 3%", "delay 5ms", "delay 1ms reorder 5%"} {
		t.Run(damage, func(t *testing.T) {
			c := dialPeer(t, verbenatest.Open(t, &channel.Config{Transport: channel.RDMA}))
			alter(t, "tc qdisc add dev rx0 root netem limit 32000 "+damage, "tc qdisc del dev rx0 root")
			require.NoError(t, series{2 * len(everyPath), everyPath}.echoed(bounded(t), c))
			require.NoError(t, c.Close())

			counts := regexp.MustCompile(`(\d+) pkt \(dropped (\d+)`).FindStringSubmatch(shell(t, "tc -s qdisc show dev rx0"))
			require.Len(t, counts, 3)
			t.Log(counts[0] + ")")
			require.Greater(t, len(counts[1]), 2, "the traffic bypassed netem")
		})
	}
}

func TestGuestsWithUnequalMTUsUseTheLower(t *testing.T) {
	ep := guestEndpoint(t, "network", &channel.Config{Transport: channel.RDMA})
	require.Equal(t, 4096, dialPeer(t, ep).Choice().MTU)
	alter(t, "ip link set rx0 mtu 1500", "ip link set rx0 mtu 9000")
	c := dialPeer(t, ep)
	require.Equal(t, 1024, c.Choice().MTU)
	require.NoError(t, once(1, 1024, 1025, 1<<20).echoed(bounded(t), c))
}

func TestGuestsStepTheMTUDownWhenOnlyFullPacketsAreDropped(t *testing.T) {
	ep := guestEndpoint(t, "network", nil)
	alter(t, "tc qdisc add dev rx0 root tbf rate 1gbit burst 3000 limit 4m", "tc qdisc del dev rx0 root") // it drops what exceeds its burst
	c := dialPeer(t, ep)
	require.Equal(t, channel.RDMA, c.Transport(), "%v", c.Choice())
	require.Equal(t, 1024, c.Choice().MTU)
	require.NoError(t, once(1, 1024, 1025, 100_000).echoed(bounded(t), c))
}

// The kernel lets go of a Soft-RoCE device only when no process has it open.
func TestGuestsDeleteADeviceBesideAnEndpointThatHasStoppedUsingIt(t *testing.T) {
	ep := guestEndpoint(t, "removal", &channel.Config{Transport: channel.RDMA, Devices: "rxe1"})
	client, server := verbenatest.Connect(t, ep, ep)
	once(everyPath...).exchange(t, client, server)
	require.NoError(t, errors.Join(client.Close(), server.Close()))
	require.NoError(t, await(t, async(exec.Command("rdma", "link", "delete", "rxe1").Run)))

	c, err := channel.Dialer{Endpoint: ep, Devices: "rxe0"}.Dial(bounded(t), guestPeer)
	require.NoError(t, err)
	require.NoError(t, once(everyPath...).echoed(bounded(t), c))
}

func TestGuestsFallBackWhenOnlyRDMAIsDropped(t *testing.T) {
	ep := guestEndpoint(t, "network", &channel.Config{PeerTimeout: 3 * time.Second, HandshakeTimeout: 20 * time.Second})
	before := dialPeer(t, ep)
	require.Equal(t, channel.RDMA, before.Transport())

	// RoCE is UDP. The rule has to come before the one for local delivery, which starts as the first.
	alter(t,
		"for v in -4 -6; do ip $v rule add pref 20 lookup local; ip $v rule del pref 0; ip $v rule add pref 10 iif rx0 ipproto udp blackhole; done",
		"for v in -4 -6; do ip $v rule del pref 10; ip $v rule add pref 0 lookup local; ip $v rule del pref 20; done")
	after, err := ep.Dial(bounded(t), guestPeer)
	require.NoError(t, err)
	require.ErrorIs(t, whyNot(t, after, channel.RDMA), syscall.ETIMEDOUT)
	require.Contains(t, after.Choice().String(), "probe")
	require.NoError(t, once(everyPath...).echoed(bounded(t), after))
	require.ErrorIs(t, ending(t, before), syscall.ETIMEDOUT, "an idle connection whose socket still works")
}

// This test pulls the plug. After "ip link set down" there is no route, and Soft-RoCE then fails a queue pair
// at its first packet, with no retry.
func TestGuestsRideOutAFlapOfTheirOnlyPort(t *testing.T) {
	needGuest(t, "network")
	log := newJournal(t)
	c := dialPeer(t, verbenatest.Open(t, &channel.Config{Transport: channel.RDMA, Logger: log.logger()}))
	require.Len(t, c.Choice().Rails, 1)
	alter(t, "echo rx0 off >>$RXE_PLUGS", "echo rx0 on >>$RXE_PLUGS")
	log.await(t, "the port is down", func() bool { return log.has(driver.EventPortError.String()) })

	ctx, doorbells := bounded(t), c.Stats().Doorbells
	result := async(func() error { return series{2 * len(everyPath), everyPath}.echoed(ctx, c) })
	eventually(t, "messages are posted to the dead port", func() bool { return c.Stats().Doorbells > doorbells || c.Err() != nil })
	require.Zero(t, c.Stats().MessagesReceived)
	shell(t, "echo rx0 on >>$RXE_PLUGS")
	require.NoError(t, <-result)
	require.NoError(t, c.Close())
}

func TestGuestsReconnectAfterTheLinkWasDown(t *testing.T) {
	ep := guestEndpoint(t, "network", &channel.Config{Transport: channel.RDMA})
	err := interrupt(t, dialPeer(t, ep), func() { shell(t, "ip link set rx0 down") })
	shell(t, "ip link set rx0 up")
	var event *device.EventError
	require.ErrorAs(t, err, &event)
	require.NoError(t, once(everyPath...).echoed(bounded(t), dialPeer(t, ep)))
}

func TestGuestsNoticeAKilledPeerAtOnce(t *testing.T) {
	ep := guestEndpoint(t, "network", &channel.Config{Transport: channel.RDMA, PeerTimeout: time.Hour})
	control := dialPeer(t, ep)
	require.ErrorIs(t, interrupt(t, dialPeer(t, ep), func() { order(t, control, orderKill) }), syscall.ECONNRESET)
	require.NoError(t, once(everyPath...).echoed(bounded(t), dialPeer(t, ep)), "the server was started again")
}

func TestGuestsNoticeAPeerThatIsPoweredOff(t *testing.T) {
	ep := guestEndpoint(t, "power", &channel.Config{PeerTimeout: 4 * time.Second})
	control, idle, busy := dialPeer(t, ep), dialPeer(t, ep), dialPeer(t, ep)
	require.Equal(t, channel.RDMA, busy.Transport())
	onTCP, err := channel.Dialer{Endpoint: ep, Transport: channel.TCP}.Dial(bounded(t), guestPeer)
	require.NoError(t, err)
	require.ErrorIs(t, interrupt(t, busy, func() { order(t, control, orderPowerOff) }), syscall.ETIMEDOUT)
	require.ErrorIs(t, ending(t, idle), syscall.ETIMEDOUT)
	require.ErrorIs(t, ending(t, onTCP), syscall.ETIMEDOUT)
}

func TestGuestsWithoutRDMAReachAServerThatHasIt(t *testing.T) {
	c := dialPeer(t, guestEndpoint(t, "no-rdma", nil))
	reason := whyNot(t, c, channel.RDMA)
	t.Log(reason)
	require.True(t, errors.Is(reason, device.ErrNoDevice) || errors.Is(reason, errors.ErrUnsupported), "%v", reason)
	require.NoError(t, once(everyPath...).echoed(bounded(t), c))
	require.NoError(t, c.Close())
}

func TestGuestsOrdinaryUserWorksWithinTheMemlockLimit(t *testing.T) {
	needGuest(t, "memlock")
	require.NotZero(t, os.Geteuid(), "root is exempt from the limit")
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	require.LessOrEqual(t, limit.Cur, uint64(8<<20))

	ep, err := channel.Open(&channel.Config{Transport: channel.RDMA})
	if err != nil && limit.Cur < 8<<20 {
		requireMemlockError(t, err, int64(limit.Cur))
		c := dialPeer(t, verbenatest.Open(t, nil))
		requireMemlockError(t, whyNot(t, c, channel.RDMA), int64(limit.Cur))
		require.NoError(t, once(everyPath...).echoed(bounded(t), c))
		return
	}
	require.NoError(t, err)
	defer func() { require.NoError(t, ep.Close()) }()
	require.NoError(t, series{200, everyPath[:6]}.echoed(bounded(t), dialPeer(t, ep)))

	// Both ends of this connection share the limit.
	client, server := verbenatest.Connect(t, ep, ep)
	once(append(everyPath, 24<<20)...).exchange(t, client, server)
}
