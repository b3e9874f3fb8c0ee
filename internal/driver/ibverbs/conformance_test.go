//go:build linux && cgo

package ibverbs

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/drivertest"
	"github.com/verbena-rdma/verbena/internal/track"
)

func openFirst(t *testing.T) driver.Device {
	t.Helper()
	needRDMA(t)
	names, err := Driver{}.List()
	require.NoError(t, err)
	require.NotEmpty(t, names, "VERBENA_TEST_RDMA=1 needs a device")
	dev, err := Driver{}.Open(names[0])
	require.NoError(t, err)
	return dev
}

func kernelBefore(t *testing.T, major, minor int) bool {
	var name unix.Utsname
	require.NoError(t, unix.Uname(&name))
	version := make([]int, 2)
	_, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &version[0], &version[1])
	require.NoError(t, err)
	return slices.Compare(version, []int{major, minor}) < 0
}

// traits are those seen on Soft-RoCE in Linux 6.1 and 6.12, and those that the standard gives a NIC.
func traits(t *testing.T) drivertest.Trait {
	dev := openFirst(t)
	defer func() { require.NoError(t, dev.Close()) }()
	if dev.Attr().Provider != "rxe" {
		return drivertest.DropsCompletionsOfResetQP | drivertest.DetailsReceiveErrors
	}
	traits := drivertest.FreesSendSlotsEarly | drivertest.FlushesLateReceivesOnModify | drivertest.DropsOversizedDatagrams
	if kernelBefore(t, 6, 2) {
		return traits | drivertest.NoLastWQEEvent | drivertest.HasUnreportedSlots |
			drivertest.ReportsBadKeyAsOperationError
	}
	return traits | drivertest.ReportsLocalErrorsAsFlushes
}

// routableGID is the entry that the suite uses.
func routableGID(t *testing.T, dev driver.Device) driver.GIDEntry {
	gids, err := dev.GIDs(1)
	require.NoError(t, err)
	require.NotEmpty(t, gids)
	return gids[max(0, slices.IndexFunc(gids, func(e driver.GIDEntry) bool { return !e.GID.Addr().IsLinkLocalUnicast() }))]
}

// joinGroup joins an IP group, which RoCE leaves to the host's own stack.
func joinGroup(t *testing.T, member driver.Device) driver.GID {
	entry := routableGID(t, member)
	group := netip.MustParseAddr("ff15::7471")
	if entry.GID.Addr().Is4() {
		group = netip.MustParseAddr("239.255.74.71")
	}
	if entry.IfIndex != 0 {
		link, err := net.InterfaceByIndex(entry.IfIndex)
		require.NoError(t, err)
		socket, err := net.ListenMulticastUDP("udp", link, &net.UDPAddr{IP: group.AsSlice()})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, socket.Close()) })
	}
	return group.As16()
}

func TestConformance(t *testing.T) {
	needRDMA(t)
	t.Log(Version())
	stop := track.Watch()
	drivertest.Run(t, drivertest.Target{Open: openFirst, Group: joinGroup, Traits: traits(t)})
	require.Empty(t, stop())
}
