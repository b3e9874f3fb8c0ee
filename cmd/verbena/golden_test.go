//go:build linux

package main

import (
	"bytes"
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/selftest"
)

var update = flag.Bool("update", false, "rewrite the files in testdata")

// describedCard is a driver with one NIC, whose second port is down, that only answers queries.
type describedCard struct{ driver.Device }

func (describedCard) List() ([]string, error)              { return []string{"mlx5_0"}, nil }
func (c describedCard) Open(string) (driver.Device, error) { return c, nil }
func (describedCard) Close() error                         { return nil }

func (describedCard) Attr() driver.DeviceAttr {
	return driver.DeviceAttr{
		Name: "mlx5_0", Firmware: "1.2.3", GUID: 0x020000fffe000001, Ports: 2, CompVectors: 8, MaxQP: 1024,
		MaxQPDepth: 512, MaxSGE: 30, MaxCQEntries: 4096, MaxSRQDepth: 2048, MaxMRSize: 1 << 40,
		MaxReadsIn: 16, MaxReadsOut: 16, Capabilities: driver.CapAtomics | driver.CapWindows,
	}
}

func (describedCard) Port(n uint8) (driver.PortAttr, error) {
	if n == 2 {
		return driver.PortAttr{State: driver.PortDown, LinkLayer: driver.LinkEthernet, MTU: 1024, MaxMTU: 4096}, nil
	}
	return driver.PortAttr{State: driver.PortActive, LinkLayer: driver.LinkEthernet, MTU: 4096, MaxMTU: 4096, Gbps: 100}, nil
}

func (describedCard) GIDs(n uint8) (table []driver.GIDEntry, _ error) {
	for i, addr := range []string{"fe80::1", "fe80::1", "192.0.2.1", "192.0.2.1"} {
		if n == 1 {
			table = append(table, driver.GIDEntry{Index: i, GID: netip.MustParseAddr(addr).As16(), Type: driver.GIDRoCEv1 + driver.GIDType(i%2)})
		}
	}
	return table, nil
}

// describedHost is the sysfs of describedCard.
func describedHost(t *testing.T) diagnose.Host {
	host := diagnose.Host{Root: t.TempDir()}
	for name, text := range map[string]string{
		"/sys/class/infiniband/mlx5_0/device/numa_node":           "1",
		"/sys/class/infiniband/mlx5_0/device/net/ens1d1/dev_port": "1",
		"/sys/class/infiniband/mlx5_0/ports/2/state":              "1: DOWN",
		"/sys/class/infiniband/mlx5_0/ports/2/link_layer":         "Ethernet",
		"/sys/class/infiniband_verbs/uverbs0/ibdev":               "mlx5_0",
		"/dev/infiniband/uverbs0":                                 "",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(host.Root+name), 0o755))
		require.NoError(t, os.WriteFile(host.Root+name, []byte(text), 0o644))
	}
	return host
}

func inventedSelftest() selftestReport {
	host := selftest.Host{
		Verbena: "v1.2.3 go1.26.0", Platform: "linux/amd64", System: "Debian 12", Kernel: "6.12.9", Library: "libibverbs.so.1.14.44.0",
		PageSize: 4096, CPUs: 8, Memlock: new(uint64(8 << 20)), Settings: map[string]string{"VERBENA_DISABLE": "windows"},
		Cards: []selftest.Card{{
			Name: "mlx5_0", Provider: "mlx5", Part: "02c9:1021", Board: "MT_0000000001", Firmware: "1.2.3", SRQ: true,
			Capabilities: []string{"atomics"}, Quirks: []string{},
			Ports: []selftest.Port{{Port: 1, State: "active", LinkLayer: "Ethernet", Gbps: 100, MTU: 4096}},
		}, {
			Name: "efa_0", Provider: "efa", Part: "1d0f:efa1", Firmware: "0.0.0", Capabilities: []string{}, Quirks: []string{"no-rc"},
			Ports: []selftest.Port{}, Unusable: "it has no reliable connections",
		}},
	}
	return selftestReport{selftest.Report{
		Client: &host, Server: &host, Route: &selftest.Route{Client: "mlx5_0:1", Server: "mlx5_0:1", Link: "RoCE v2 on IPv4", MTU: 4096},
		Checks: []selftest.Result{
			{Check: "verbs/sends", Status: selftest.Passed, Elapsed: 20 * time.Millisecond},
			{Check: "verbs/windows", Status: selftest.Skipped, Detail: "mlx5_0 does not claim windows"},
			{Check: "verbs/events", Status: selftest.TimedOut, Elapsed: 30 * time.Second, Detail: "timed out after 30s, while waiting"},
		},
		Measurements: []selftest.Measurement{
			{Work: bench.RoundTrip, Size: 64, Verbena: selftest.Figure{RoundTrip: 3000}, Perftest: &selftest.Figure{RoundTrip: 2000}},
			{Work: bench.OneWay, Size: 1 << 20, Verbena: selftest.Figure{Rate: 1e4}},
		},
	}}
}

func TestReportsKeepTheirForm(t *testing.T) {
	made := versionReport{"v1.2.3", "go1.26.0", "linux/amd64", true}
	path := bench.Path{
		Transport: "rdma", Device: "mlx5_0", Port: 1, Link: "Ethernet", GID: "192.0.2.1", MTU: 4096,
		PassedOver: []bench.Rejection{{Transport: "shm", Reason: "the peer is on another host"}},
	}
	invented := func(rate float64, l *latency) *figures { return &figures{int64(rate), rate, 64 * rate, 100, 200, l} }
	examined := doctor{doctorReport: doctorReport{SameHost: "shm", OtherHosts: "rdma", Peer: "192.0.2.2:7471", PeerPath: &path}}
	examined.pass("library", "libibverbs loads")
	examined.fault("provider", diagnose.Provider("mlx5_1"), "")
	examined.checkMemlock(8<<20, true)

	for name, r := range map[string]report{
		"version":  made,
		"devices":  listDevices(describedCard{}, describedHost(t), netip.MustParseAddr("192.0.2.1")),
		"doctor":   examined.doctorReport,
		"selftest": inventedSelftest(),
		"bench": benchReport{
			Version: made, Server: "192.0.2.2:7471", Path: path, Processors: 8, Conns: 1, Duration: time.Second,
			Settings: bench.Settings{Transport: "auto", Device: "mlx5_0", Spin: new(20 * time.Microsecond), TrafficClass: 104, ServiceLevel: 3},
			Results: []comparison{
				{bench.RoundTrip, 64, invented(1e6, &latency{1e3, 2e3, 3e3, 4e3, 5e3}), invented(1e5, &latency{1e4, 2e4, 3e4, 4e4, 5e4})},
				{bench.OneWay, 64, invented(2e6, nil), invented(1e6, nil)},
				{bench.Batched, 64, invented(4e6, nil), nil},
				{bench.Blocks, 64, invented(8e6, nil), nil},
			},
		},
	} {
		for _, extension := range []string{".json", ".txt"} {
			var got bytes.Buffer
			require.NoError(t, (&console{stdout: &got, json: extension == ".json"}).show(r))
			file := filepath.Join("testdata", name+extension)
			if *update {
				require.NoError(t, os.WriteFile(file, got.Bytes(), 0o644))
			}
			want, err := os.ReadFile(file)
			require.NoError(t, err)
			require.Equal(t, string(want), got.String(), file)
		}
	}
}
