//go:build linux

package main

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

// find gives the worst finding of a check.
func (r doctorReport) find(t *testing.T, check string) finding {
	for _, s := range []status{failed, warned, skipped, passed} {
		if i := slices.IndexFunc(r.Findings, func(f finding) bool { return f.Check == check && f.Status == s }); i >= 0 {
			return r.Findings[i]
		}
	}
	require.FailNow(t, "no finding", "for %s in %v", check, r.Findings)
	return finding{}
}

func TestTheDoctorTriesEachTransportToAPeer(t *testing.T) {
	r, code := reported[doctorReport](t, "doctor", listen(t, "doctor"))
	for _, check := range []string{"loopback shm", "loopback tcp", "peer", "peer shm", "peer tcp"} {
		require.Equal(t, passed, r.find(t, check).Status, r.find(t, check))
	}
	require.Equal(t, "shm", r.SameHost)
	require.Equal(t, "shm", r.PeerPath.Transport)
	if r.find(t, "loopback rdma").Status == passed {
		require.Equal(t, "rdma", r.OtherHosts)
	} else {
		require.Equal(t, "tcp", r.OtherHosts)
		require.Equal(t, exitUnhealthy, code)
	}
	for _, f := range r.Findings {
		require.True(t, f.Status != failed || f.Remedy != "", "no remedy in %v", f)
	}
}

func TestTheDoctorNamesAPeerThatDoesNotListen(t *testing.T) {
	r, code := reported[doctorReport](t, "doctor", unusedAddress(t))
	require.Equal(t, exitUnhealthy, code)
	require.Contains(t, r.find(t, "peer").Detail, "connection refused")
	require.Contains(t, r.find(t, "peer").Remedy, "verbena doctor -listen")
	require.Nil(t, r.PeerPath)
}

func TestTheDoctorNamesABadSetting(t *testing.T) {
	t.Setenv("VERBENA_SPIN", "soon")
	r, code := reported[doctorReport](t, "doctor")
	require.Equal(t, exitUnhealthy, code)
	require.Contains(t, r.find(t, "default").Detail, "VERBENA_SPIN")
	require.Empty(t, r.SameHost+r.OtherHosts)
}

func TestTheDoctorSaysWhatSharedMemoryLacks(t *testing.T) {
	r, _ := reported[doctorReport](t, "doctor")
	require.Contains(t, r.find(t, "shm folder").Remedy, "VERBENA_SHM_DIR")
	require.Contains(t, r.find(t, "shm users").Remedy, "VERBENA_SHM_USERS")

	t.Setenv("VERBENA_SHM_DIR", t.TempDir())
	t.Setenv("VERBENA_SHM_USERS", "1337")
	r, _ = reported[doctorReport](t, "doctor")
	require.Equal(t, [2]status{passed, passed}, [2]status{r.find(t, "shm folder").Status, r.find(t, "shm users").Status})

	t.Setenv("VERBENA_SHM_DIR", "/no/such/folder")
	r, _ = reported[doctorReport](t, "doctor")
	require.Contains(t, r.find(t, "loopback shm").Detail, "name a folder that exists")
}

func TestTheDoctorPromisesSharedMemoryOnlyAsFarAsItReaches(t *testing.T) {
	summary := func() string {
		var text strings.Builder
		r, _ := reported[doctorReport](t, "doctor")
		r.print(&text, false)
		return text.String()
	}
	require.Regexp(t, "this user's processes in this network namespace will use shm. Others within this host will use (tcp|rdma)", summary())
	t.Setenv("VERBENA_SHM_DIR", t.TempDir())
	require.Contains(t, summary(), "this user's processes on this host will use shm.")
	t.Setenv("VERBENA_SHM_USERS", "any")
	require.Contains(t, summary(), "Connections within this host will use shm.")
}

func TestOnlyTheRequiredTransportsHaveToWork(t *testing.T) {
	r, code := reported[doctorReport](t, "doctor", "-device", "absent0", "-require", " TCP, shm", listen(t, "doctor"))
	require.Zero(t, code, r.Findings)
	require.Equal(t, warned, r.find(t, "peer rdma").Status)
	require.Equal(t, passed, r.find(t, "require shm").Status)

	r, code = reported[doctorReport](t, "doctor", "-device", "absent0", "-require", "tcp,rdma")
	require.Equal(t, exitUnhealthy, code)
	require.Equal(t, [2]status{passed, failed}, [2]status{r.find(t, "require tcp").Status, r.find(t, "require rdma").Status})

	r, code = reported[doctorReport](t, "doctor", "-require", "shm", unusedAddress(t))
	require.Equal(t, exitUnhealthy, code)
	require.Contains(t, r.find(t, "require shm").Detail, "does not work to")

	for _, bad := range []string{"", "auto", "shm,udp"} {
		require.ErrorContains(t, new(requirements).parse(bad), "one or more of rdma, shm and tcp")
	}
}

func TestAPortThatIsDownIsAFaultOnlyIfNoOtherServes(t *testing.T) {
	for device, want := range map[string]status{"mlx5_0": warned, "mlx5_0:2": failed} {
		d := doctor{driver: describedCard{}, host: describedHost(t)}
		d.settings.Device = device
		usable := d.checkSetUp()
		if diagnose.Build() != nil {
			require.Contains(t, d.find(t, "build").Remedy, "CGO_ENABLED=1")
			continue
		}
		require.Equal(t, want, d.find(t, "port").Status)
		require.Contains(t, d.find(t, "port").Remedy, "ip link set ens1d1 up")
		require.Equal(t, want == warned, slices.Equal(usable, []fabric.Selector{{Device: "mlx5_0", Port: 1}}))
	}
}

// mixedCards has describedCard, and one before it of another kind.
type mixedCards struct {
	describedCard
	other driver.DeviceAttr
}

type otherCard struct {
	describedCard
	attr driver.DeviceAttr
}

func (c otherCard) Attr() driver.DeviceAttr { return c.attr }

func (m mixedCards) List() ([]string, error) { return []string{m.other.Name, "mlx5_0"}, nil }

func (m mixedCards) Open(name string) (driver.Device, error) {
	if name == m.other.Name {
		return otherCard{attr: m.other}, nil
	}
	return m.describedCard, nil
}

func TestAnUnsupportedCardIsNamedAndHidesNoOther(t *testing.T) {
	for want, other := range map[string]driver.DeviceAttr{
		"iWARP is not supported": {Name: "cxgb4_0", Ports: 1, IWARP: true},
		"EFA is not supported":   {Name: "efa_0", Ports: 1, Provider: "efa", Quirks: driver.QuirkNoRC},
	} {
		cards, host := mixedCards{other: other}, describedHost(t)
		require.NoError(t, os.Mkdir(host.Root+"/sys/class/infiniband/"+other.Name, 0o755))
		require.Contains(t, listDevices(cards, host, netip.Addr{}).Devices[0].Ports[0].Unusable, want)
		for device, outcome := range map[string]status{"": warned, other.Name: failed} {
			d := doctor{driver: cards, host: host}
			d.settings.Device = device
			usable := d.checkSetUp()
			if diagnose.Build() != nil {
				require.Equal(t, failed, d.find(t, "build").Status)
				continue
			}
			require.Equal(t, outcome, d.find(t, "card").Status)
			require.Contains(t, d.find(t, "card").Detail, want)
			require.Equal(t, outcome == warned, slices.Equal(usable, []fabric.Selector{{Device: "mlx5_0", Port: 1}}))
		}
	}
}

type oldLibrary struct{ describedCard }

func (oldLibrary) List() ([]string, error) {
	return nil, &driver.OldLibraryError{Library: "libibverbs.so.1", Release: driver.Release{Major: 28}}
}

func TestALibraryThatIsTooOldIsRefusedByVersion(t *testing.T) {
	d := doctor{driver: oldLibrary{}, host: describedHost(t)}
	require.Empty(t, d.checkSetUp())
	if diagnose.Build() != nil {
		require.Equal(t, failed, d.find(t, "build").Status)
		return
	}
	f := d.find(t, "library")
	require.Equal(t, failed, f.Status)
	require.Regexp(t, `^refused: libibverbs.so.1 is from rdma-core 28.*too old$`, f.Detail)
	require.Regexp(t, `^install rdma-core \d+ or later`, f.Remedy)
}

func TestAFailedTrialSaysHowFarItGot(t *testing.T) {
	for reached, want := range map[stage]string{
		connecting: "cannot connect", sendingSmall: "64B fails", fillingMTU: "those that fill the MTU", sendingLarge: "1MiB fails",
	} {
		var d doctor
		d.record("peer rdma", trial{stage: reached, err: errors.New("timeout")}, "look")
		require.False(t, d.works("peer rdma"))
		require.Contains(t, d.find(t, "peer rdma").Detail, want)
	}
}
