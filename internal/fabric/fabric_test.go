package fabric

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// described is a device that only answers queries.
type described struct {
	driver.Device
	iwarp  bool
	ports  []driver.PortAttr
	table  []driver.GIDEntry
	pkeys  []uint16
	quirks driver.Quirk
	err    error
}

func (d *described) Attr() driver.DeviceAttr {
	return driver.DeviceAttr{Name: "card0", IWARP: d.iwarp, Ports: len(d.ports), MaxReadsIn: 16, MaxReadsOut: 128, Quirks: d.quirks}
}
func (d *described) Port(n uint8) (driver.PortAttr, error) { return d.ports[n-1], d.err }
func (d *described) GIDs(uint8) ([]driver.GIDEntry, error) { return d.table, nil }
func (d *described) PKeys(uint8) ([]uint16, error)         { return d.pkeys, nil }

var (
	ethernet = driver.PortAttr{State: driver.PortActive, LinkLayer: driver.LinkEthernet, MTU: 1024}
	down     = driver.PortAttr{State: driver.PortDown, LinkLayer: driver.LinkEthernet, MTU: 1024}
)

func gid(addr string) driver.GID { return netip.MustParseAddr(addr).As16() }

// both lists each address as RoCE v1 and then v2, as a NIC does. An empty one leaves a gap.
func both(addrs ...string) (table []driver.GIDEntry) {
	for i, addr := range addrs {
		if addr != "" {
			table = append(table,
				driver.GIDEntry{Index: 2 * i, GID: gid(addr), Type: driver.GIDRoCEv1},
				driver.GIDEntry{Index: 2*i + 1, GID: gid(addr), Type: driver.GIDRoCEv2})
		}
	}
	return table
}

func roce(table []driver.GIDEntry) *described {
	return &described{ports: []driver.PortAttr{ethernet}, table: table}
}

func at(local string) host {
	return host{local: netip.MustParseAddr(local), subnets: func() map[netip.Addr]int {
		return map[netip.Addr]int{
			netip.MustParseAddr("10.1.0.5"): 24, netip.MustParseAddr("10.2.0.5"): 24,
			netip.MustParseAddr("2001:db8::5"): 64, netip.MustParseAddr("fe80::5"): 64,
		}
	}}
}

func TestSelectorsAreReadAsTyped(t *testing.T) {
	for list, want := range map[string][]Selector{
		" ":                     nil,
		" mlx5_0, mlx5_1 ":      {{"mlx5_0", 0}, {"mlx5_1", 0}},
		"mlx5_0:1,mlx5_0 : 1,":  {{"mlx5_0", 1}},
		"rocep1s0f0:2,rxe-test": {{"rocep1s0f0", 2}, {"rxe-test", 0}},
	} {
		got, err := ParseSelectors(list)
		require.NoError(t, err, list)
		require.Equal(t, want, got, list)
	}
	for _, list := range []string{":1", "a:", "a:0", "a:256", "a:x", "a:1:2", "a b", "/dev/a"} {
		_, err := ParseSelectors(list)
		require.ErrorContains(t, err, "NAME:PORT", list)
	}
}

func TestSelectKeepsTheUsersOrderAndNamesWhatExists(t *testing.T) {
	got, err := Select([]string{"a", "b", "c"}, []Selector{{"c", 1}, {"x", 0}, {"a", 0}, {"c", 2}})
	require.NoError(t, err)
	require.Equal(t, []string{"c", "a"}, got)
	_, err = Select([]string{"a", "b"}, []Selector{{"x", 0}})
	require.ErrorIs(t, err, driver.ErrNoDevice)
	require.ErrorContains(t, err, "x is not among this host's devices: a, b")
}

func TestTheBestGIDIsChosenByContent(t *testing.T) {
	for name, c := range map[string]struct {
		table []driver.GIDEntry
		local string
		want  int
	}{
		"the socket's address":         {both("fe80::5", "10.1.0.5", "10.2.0.5"), "10.2.0.5", 5},
		"private IPv4 over link-local": {both("fe80::5", "10.1.0.5"), "192.0.2.9", 3},
		"IPv6 only":                    {both("fe80::5", "2001:db8::5"), "192.0.2.9", 3},
		"the socket's IPv6 address":    {both("10.1.0.5", "2001:db8::5"), "2001:db8::5", 3},
		"gaps":                         {both("fe80::5", "", "", "10.1.0.5"), "10.1.0.5", 7},
		"another container's first":    {both("10.1.0.77", "10.1.0.5"), "192.0.2.9", 3},
		"only link-local":              {both("fe80::5"), "192.0.2.9", 1},
		"only RoCE v1":                 {both("10.1.0.5")[:1], "10.1.0.5", 0},
		"the socket's interface": {[]driver.GIDEntry{
			{Index: 0, GID: gid("10.1.0.5"), Type: driver.GIDRoCEv2, IfIndex: 2},
			{Index: 1, GID: gid("10.2.0.5"), Type: driver.GIDRoCEv2, IfIndex: 3},
			{Index: 2, GID: gid("2001:db8::5"), Type: driver.GIDRoCEv1, IfIndex: 3},
		}, "2001:db8::5", 1},
	} {
		got, err := candidates(roce(c.table), nil, at(c.local))
		require.NoError(t, err, name)
		require.Equal(t, c.want, got[0].GIDIndex, name)
		require.Equal(t, 16, got[0].Reads, name)
	}
}

func TestACrowdedPortOffersEachFamily(t *testing.T) {
	dev := roce(both("10.1.0.1", "10.1.0.2", "10.1.0.3", "10.1.0.4", "10.1.0.5", "2001:db8::5", "fe80::5"))
	got, err := candidates(dev, nil, at("10.1.0.5"))
	require.NoError(t, err)
	var indices []int
	for _, c := range offer(got, nil, 4) {
		indices = append(indices, c.GIDIndex)
	}
	require.Equal(t, []int{9, 11, 13, 8}, indices)
	require.Equal(t, 24, got[0].Prefix)
}

func TestAGIDThatMovesIsFoundAgain(t *testing.T) {
	dev := roce(both("10.1.0.5"))
	local := netip.MustParseAddr("::ffff:10.1.0.5")
	for _, want := range []int{1, 5} {
		got, err := Candidates(dev, nil, local)
		require.NoError(t, err)
		require.Equal(t, want, got[0].GIDIndex)
		require.Equal(t, rankOwn, got[0].Rank)
		dev.table = both("", "", "10.1.0.5")
	}
}

func TestAnUnusableDeviceSaysWhy(t *testing.T) {
	for want, c := range map[string]struct {
		dev       *described
		selectors []Selector
	}{
		"iWARP":                          {dev: &described{iwarp: true}},
		"port 1 is down; port 2 is down": {dev: &described{ports: []driver.PortAttr{down, down}}},
		"empty GID table":                {dev: roce(nil)},
		"[0 fe80:: (RoCE v1), 1 fe80::":  {dev: roce(both("fe80::"))},
		"cannot be queried":              {dev: &described{ports: []driver.PortAttr{ethernet}, err: syscall.EIO}},
		"none is among [card0:2]":        {roce(both("10.1.0.5")), []Selector{{"card0", 2}}},
		"card0 port 2 is down": {
			&described{ports: []driver.PortAttr{ethernet, down}, table: both("10.1.0.5")}, []Selector{{"card0", 2}},
		},
	} {
		_, err := candidates(c.dev, c.selectors, at("10.1.0.5"))
		require.ErrorIs(t, err, driver.ErrNoDevice, want)
		require.ErrorContains(t, err, want)
	}
}

func TestOtherLinkLayersOfferOneGID(t *testing.T) {
	for _, link := range []driver.LinkLayer{driver.LinkInfiniBand, driver.LinkSoft} {
		got, err := Candidates(&described{
			ports: []driver.PortAttr{{State: driver.PortActive, LinkLayer: link, MTU: 4096, LID: 7, NeedsGRH: true}},
			table: []driver.GIDEntry{{GID: gid("fe80::7")}, {Index: 1, GID: gid("fe80::8")}},
		}, nil, netip.Addr{})
		require.NoError(t, err)
		require.Len(t, got, 1)
		require.Equal(t, []Pair{{0, 0}}, Pairs(got, got))
		require.True(t, Address(got[0], got[0], 0, 0).Global)
	}
}

func roceV2(device, prefix string, rank int) Candidate {
	p := netip.MustParsePrefix(prefix)
	return Candidate{
		Device: device, Port: 1, LinkLayer: driver.LinkEthernet, GIDType: driver.GIDRoCEv2,
		GID: p.Addr().As16(), Prefix: p.Bits(), MTU: 1024, Rank: rank,
	}
}

func TestBestKeepsEveryCard(t *testing.T) {
	all := []Candidate{roceV2("b", "fe80::1/64", 20), roceV2("a", "10.0.0.1/8", 0), roceV2("a", "10.0.0.2/8", 2), roceV2("a", "10.0.0.3/8", 4)}
	require.Equal(t, []Candidate{all[1], all[2], all[0]}, offer(all, nil, 3))
	require.Len(t, offer(all, nil, 9), 4)
	require.Empty(t, offer(all, nil, 0))
}

func TestBestLeavesOutTheSlowAndTheFar(t *testing.T) {
	own, slow, far := roceV2("own", "10.0.0.1/24", rankOwn), roceV2("slow", "10.0.0.2/24", rankSibling), roceV2("far", "10.0.0.3/24", rankSibling)
	own.Gbps, slow.Gbps, far.Gbps, far.Far = 25, 100, 400, true
	fast := flat(1, MaxCandidates-1, 400)
	all := slices.Concat([]Candidate{slow, far}, fast, []Candidate{own})
	require.Equal(t, slices.Concat([]Candidate{own}, fast), offer(all, nil, MaxCandidates))
	require.Equal(t, slices.Concat([]Candidate{own, far}, fast), offer(all, nil, MaxCandidates+1))
}

func TestPairs(t *testing.T) {
	rails := func(host int, subnets ...int) (list []Candidate) {
		for i, subnet := range subnets {
			list = append(list, roceV2(fmt.Sprint("mlx5_", i), fmt.Sprintf("10.%d.0.%d/24", subnet, host), rankIPv4))
		}
		return list
	}
	v1 := roceV2("a", "10.0.0.2/24", 0)
	v1.GIDType = driver.GIDRoCEv1
	for name, c := range map[string]struct {
		client, server []Candidate
		want           []Pair
	}{
		"eight rails":  {rails(1, 0, 1, 2, 3, 4, 5, 6, 7), rails(2, 0, 1, 2, 3, 4, 5, 6, 7), []Pair{{0, 0}, {1, 1}, {2, 2}}},
		"crossed":      {rails(1, 0, 1), rails(2, 1, 0), []Pair{{0, 1}, {1, 0}, {0, 0}}},
		"one to a few": {rails(1, 2), rails(2, 0, 1, 2), []Pair{{0, 2}, {0, 0}, {0, 1}}},
		"the sockets' addresses, though routed, equal one subnet": {
			[]Candidate{roceV2("a", "10.0.0.1/24", rankIPv4), roceV2("b", "10.8.0.1/24", rankOwn)},
			[]Candidate{roceV2("a", "10.0.0.2/24", rankIPv4), roceV2("c", "10.9.0.2/24", rankOwn)},
			[]Pair{{0, 0}, {1, 1}, {0, 1}},
		},
		"another card before another GID": {
			[]Candidate{roceV2("a", "10.0.0.1/24", 0), roceV2("a", "2001:db8::1/64", 2), roceV2("b", "10.1.0.1/24", 4)},
			[]Candidate{roceV2("a", "10.0.0.2/24", 0), roceV2("a", "2001:db8::2/64", 2), roceV2("b", "10.1.0.2/24", 4)},
			[]Pair{{0, 0}, {2, 2}, {1, 1}},
		},
		"nothing in common": {
			[]Candidate{roceV2("a", "10.0.0.1/24", 0), roceV2("a", "fe80::1/64", 20)},
			[]Candidate{v1, roceV2("a", "2001:db8::2/64", 5), roceV2("a", "127.0.0.1/8", 4), {LinkLayer: driver.LinkInfiniBand}},
			nil,
		},
	} {
		require.Equal(t, c.want, pairsAt(0, c.client, c.server), name)
	}
}

func TestAddressCarriesTheSourceIndexAndClass(t *testing.T) {
	local, remote := roceV2("a", "10.0.0.1/24", 0), roceV2("b", "10.0.0.2/24", 0)
	local.GIDIndex, remote.GIDIndex, remote.Port = 3, 5, 2
	require.Equal(t, driver.Address{
		Port: 1, ServiceLevel: 3, Global: true, GID: remote.GID, SourceIndex: 3, HopLimit: 64, TrafficClass: 106,
	}, Address(local, remote, 106, 3))
}

func TestACandidateSurvivesJSON(t *testing.T) {
	const golden = `{"dev":"a","port":1,"link":2,"gid":"::ffff:10.0.0.1","idx":0,"type":2,"mtu":1024,"pfx":24,"reads":0,"rank":4}`
	text, err := json.Marshal(roceV2("a", "10.0.0.1/24", 4))
	require.NoError(t, err)
	require.Equal(t, golden, string(text))
	var got Candidate
	require.NoError(t, json.Unmarshal(text, &got))
	require.NoError(t, got.Validate())
	require.Equal(t, "a:1 (RoCE v2, GID 0 10.0.0.1, MTU 1024)", got.String())
}

func TestAPeersBadCandidateIsRefused(t *testing.T) {
	for want, spoil := range map[string]func(*Candidate){
		"device name":   func(c *Candidate) { c.Device = "a\x1b[2J" },
		"GID ::":        func(c *Candidate) { c.GID = driver.GID{} },
		"GID ff0e::1":   func(c *Candidate) { c.GID = gid("ff0e::1") },
		"port":          func(c *Candidate) { c.Port = 0 },
		"link layer":    func(c *Candidate) { c.LinkLayer = 9 },
		"GID type":      func(c *Candidate) { c.GIDType = 9 },
		"GID index":     func(c *Candidate) { c.GIDIndex = -1 },
		"LID":           func(c *Candidate) { c.LinkLayer = driver.LinkInfiniBand },
		"MTU":           func(c *Candidate) { c.MTU = 1500 },
		"prefix length": func(c *Candidate) { c.Prefix = 33 },
		"read limit":    func(c *Candidate) { c.Reads = 256 },
		"rank":          func(c *Candidate) { c.Rank = -1 },
	} {
		c := roceV2("a", "10.0.0.1/24", 0)
		spoil(&c)
		require.ErrorContains(t, c.Validate(), "invalid "+want)
	}
}

func TestAnInfiniBandPathIsGlobalIfThePeersGIDIsKnown(t *testing.T) {
	local := Candidate{Port: 1, LinkLayer: driver.LinkInfiniBand, GID: gid("fe80::1"), LID: 3}
	require.True(t, Address(local, Candidate{GID: gid("fe80::2"), LID: 4}, 0, 0).Global)
	require.Equal(t, driver.Address{Port: 1, LID: 4}, Address(local, Candidate{LID: 4}, 0, 0))
}
