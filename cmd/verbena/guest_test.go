//go:build linux

package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/selftest"
)

// guestPeer gives the address of a listener in a second guest. These tests change the system, so
// they run only where dev/rdma.d/doctor has said that it is a throwaway one.
func guestPeer(t *testing.T) string {
	peer := os.Getenv("VERBENA_TEST_GUEST_PEER")
	if peer == "" {
		t.Skip("needs two guests: make test-rdma STAGES=doctor")
	}
	return peer
}

func shell(t *testing.T, script string) {
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func cover(t *testing.T, dir string) { require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "")) }

func becomeNobody(t *testing.T) {
	const nobody = 65534
	require.NoError(t, syscall.Setgid(nobody))
	require.NoError(t, syscall.Setuid(nobody))
}

// breakages each spoil the set-up of a process that has its own mounts.
var breakages = map[string]struct {
	apply                func(*testing.T)
	check, cause, remedy string
}{
	"library": {
		func(t *testing.T) {
			files, _ := filepath.Glob("/usr/lib/*/libibverbs.so.1")
			require.NotEmpty(t, files)
			for _, file := range files {
				require.NoError(t, unix.Mount(os.DevNull, file, "", unix.MS_BIND, ""))
			}
		},
		"library", "the kernel has rxe0, but libibverbs cannot be loaded", "apt install libibverbs1",
	},
	"provider": {
		func(t *testing.T) { cover(t, "/etc/libibverbs.d") },
		"provider", "the kernel has rxe0, but libibverbs has no provider", "apt install ibverbs-providers",
	},
	"permission": {
		func(t *testing.T) {
			var node unix.Stat_t
			require.NoError(t, unix.Stat("/dev/infiniband/uverbs0", &node))
			cover(t, "/dev/infiniband")
			require.NoError(t, unix.Mknod("/dev/infiniband/uverbs0", unix.S_IFCHR|0o600, int(node.Rdev)))
			becomeNobody(t)
		},
		"permission", "no permission to open /dev/infiniband/uverbs0", "chmod a+rw /dev/infiniband/uverbs0",
	},
	"port": {
		func(t *testing.T) {
			shell(t, "ip link add spare0 type dummy; rdma link add rxe1 type rxe netdev spare0")
			t.Cleanup(func() { shell(t, "rdma link delete rxe1; ip link delete spare0") })
			t.Setenv("VERBENA_DEVICE", "rxe1")
		},
		"port", "port 1 of rxe1 is down", "ip link set spare0 up",
	},
	"memlock": {
		func(t *testing.T) {
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 4096, Max: 4096}))
			shell(t, "chmod a+rw /dev/infiniband/uverbs0")
			becomeNobody(t)
		},
		"memlock", "memlock limit of 4", "ulimit -l unlimited",
	},
}

func TestInAGuestEachBreakageIsNamedWithItsRemedy(t *testing.T) {
	peer := guestPeer(t)
	const variable = "VERBENA_TEST_BREAKAGE"
	if name := os.Getenv(variable); name != "" {
		examineBreakage(t, name, peer)
		return
	}
	awaitPeer(t, peer)
	for name := range breakages {
		t.Run(name, func(t *testing.T) {
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=EachBreakage")
			child.Env = append(os.Environ(), variable+"="+name)
			child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
			output, err := child.CombinedOutput()
			require.NoError(t, err, "%s", output)
			require.Contains(t, string(output), "--- PASS")
			t.Logf("%s", output)
		})
	}
}

func examineBreakage(t *testing.T, name, peer string) {
	b := breakages[name]
	b.apply(t)
	r, code := reported[doctorReport](t, "doctor")
	require.Equal(t, exitUnhealthy, code)
	f := r.find(t, b.check)
	require.Equal(t, failed, f.Status)
	require.Contains(t, f.Detail, b.cause)
	require.Contains(t, f.Remedy, b.remedy)
	require.Equal(t, "tcp", r.OtherHosts)
	sameWords := func(who, text string) {
		t.Logf("%s: %s", who, text)
		require.Contains(t, text, b.cause, who)
		require.Contains(t, text, f.Remedy, who)
	}

	_, err := channel.Open(&channel.Config{Transport: channel.RDMA})
	sameWords("Open", fmt.Sprint(err))

	ep, err := channel.Open(nil)
	require.NoError(t, err)
	defer ep.Close()
	listener, err := ep.Listen("127.0.0.1:0")
	require.NoError(t, err)
	_, err = channel.Dialer{Endpoint: ep, Transport: channel.RDMA}.Dial(t.Context(), listener.Addr().String())
	sameWords("Dial", fmt.Sprint(err))

	_, path, err := bench.Run(t.Context(), peer, bench.Job{Work: bench.RoundTrip, Via: bench.Messages, Size: 64, Conns: 1}, bench.Limit{Count: 1})
	require.NoError(t, err)
	require.Equal(t, "tcp", path.Transport)
	sameWords("a fallback", path.PassedOver[len(path.PassedOver)-1].Reason)
}

// awaitPeer waits for the other guest's listener, which checks its own card first.
func awaitPeer(t *testing.T, peer string) {
	require.Eventually(t, func() bool {
		conn, err := net.DialTimeout("tcp", peer, time.Second)
		return err == nil && conn.Close() == nil
	}, 2*time.Minute, 100*time.Millisecond)
}

func TestInAGuestTheDoctorFindsNothingWrongWithAPeer(t *testing.T) {
	peer := guestPeer(t)
	awaitPeer(t, peer)
	r, code := reported[doctorReport](t, "doctor", peer)
	require.Equal(t, exitOK, code, r.Findings)
	require.Equal(t, "rdma", r.OtherHosts)
	require.Equal(t, "rdma", r.PeerPath.Transport)
	require.Contains(t, r.find(t, "peer rdma").Detail, "64B, 4KiB and 1MiB over rxe0")
	require.Equal(t, skipped, r.find(t, "peer shm").Status)
}

// An image with no development package has the library under its versioned name alone.
func TestInAGuestTheVersionedLibraryIsEnough(t *testing.T) {
	guestPeer(t)
	links, _ := filepath.Glob("/usr/lib/*/libibverbs.so")
	for _, link := range links {
		require.NoError(t, os.Rename(link, link+"-hidden"))
		t.Cleanup(func() { require.NoError(t, os.Rename(link+"-hidden", link)) })
	}
	// This process has loaded the library already.
	output, err := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=FindsNothingWrong").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS")
}

func TestInAGuestTheDoctorFindsAPathThatDropsLargePackets(t *testing.T) {
	peer := guestPeer(t)
	awaitPeer(t, peer)
	const routes = "for to in 192.0.2.2 2001:db8::2 fe80::ff:fe00:2; do ip route %s $to dev rx0 mtu lock 1500; done"
	shell(t, fmt.Sprintf(routes, "add"))
	defer shell(t, fmt.Sprintf(routes, "delete"))
	r, code := reported[doctorReport](t, "doctor", peer)
	t.Log(r.find(t, "peer rdma"))
	require.Equal(t, exitOK, code)
	require.Equal(t, warned, r.find(t, "peer rdma").Status)
	require.Contains(t, r.find(t, "peer rdma").Detail, "small packets arrive, but those that fill the MTU do not")
	require.Equal(t, "rdma", r.PeerPath.Transport)
	require.Equal(t, 1024, r.PeerPath.MTU)
}

func TestInAGuestBenchNamesTheDeviceLinkAndMTU(t *testing.T) {
	peer := guestPeer(t)
	awaitPeer(t, peer)
	code, stdout, stderr := verbena(t, "bench", peer, "-sizes", "64,1MiB", "-conns", "2", "-duration", "100ms")
	require.Equal(t, exitOK, code, stderr)
	t.Log("\n" + stdout)
	for _, want := range []string{"Transport  rdma", "not shm: the peer is on another host", "rxe0 port 1, Ethernet", "192.0.2.1, MTU 4096"} {
		require.Contains(t, stdout, want)
	}
}

func TestInAGuestDevicesMarksTheGIDOfTheAddress(t *testing.T) {
	guestPeer(t)
	for _, from := range []string{"192.0.2.1", "2001:db8::1"} {
		r, code := reported[devicesReport](t, "devices", "-from", from)
		require.Equal(t, exitOK, code)
		require.Len(t, r.Devices, 1)
		var chosen []string
		for _, gid := range r.Devices[0].Ports[0].GIDs {
			if gid.Chosen {
				chosen = append(chosen, gid.GID.Addr().String(), gid.Interface)
			}
		}
		require.Equal(t, []string{from, "rx0"}, chosen)
	}
}

func TestInAGuestTheSelftestPassesAndKeepsAddressesOut(t *testing.T) {
	peer := guestPeer(t)
	awaitPeer(t, peer)
	name := filepath.Join(t.TempDir(), "report")
	code, stdout, stderr := verbena(t, "selftest", peer, "-duration", "20ms", "-timeout", "2m", "-perftest=false", "-report", name)
	t.Log("\n" + stdout)
	require.Equal(t, exitOK, code, stderr)
	r, both := savedReport(t, name)
	var skips []string
	for _, c := range r.Checks {
		if c.Status != selftest.Passed && !strings.HasPrefix(c.Check, "perftest/") {
			skips = append(skips, c.Check)
		}
	}
	require.Equal(t, []string{"verbs/window-bounds"}, skips, "Soft-RoCE claims all else")
	for _, host := range []*selftest.Host{r.Client, r.Server} {
		require.Equal(t, "rxe", host.Cards[0].Provider)
		require.Contains(t, host.Library, "libibverbs.so.1.")
		require.NotEmpty(t, host.Kernel)
	}
	for _, address := range []string{"192.0.2.", "2001:db8", "fe80", "02:00:00"} {
		require.NotContains(t, both, address)
	}
}
