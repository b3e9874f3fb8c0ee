package fabric

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func pairsAt(turn uint64, client, server []Candidate) []Pair {
	return pairs(client, server, func() uint64 { return turn })
}

// flat gives a host n equal ports on one subnet.
func flat(host, n int, gbps float64) (list []Candidate) {
	for i := range n {
		c := roceV2(fmt.Sprint("mlx5_", i), fmt.Sprintf("10.0.%d.%d/16", host, i+1), rankIPv4)
		c.Gbps = gbps
		list = append(list, c)
	}
	return list
}

// with edits the candidates at some indexes.
func with(list []Candidate, edit func(*Candidate), indexes ...int) []Candidate {
	for _, i := range indexes {
		edit(&list[i])
	}
	return list
}

func isFar(c *Candidate)    { c.Far = true }
func isOwn(c *Candidate)    { c.Rank = rankOwn }
func isSlow(c *Candidate)   { c.Gbps = 25 }
func isAside(c *Candidate)  { c.GID[13] = 9 } // on a subnet of its own
func isRoCEv1(c *Candidate) { c.GIDType, c.Rank = driver.GIDRoCEv1, c.Rank+penaltyRoCEv1 }
func isInfiniBand(c *Candidate) {
	c.LinkLayer, c.GIDType, c.Prefix, c.Rank = driver.LinkInfiniBand, driver.GIDInfiniBand, 0, rankNative
}

func TestEachMeritOutweighsThoseAfterIt(t *testing.T) {
	// An edit is given the port at each end in turn.
	type edits []func(*Candidate)
	routed := func(c *Candidate) { c.Prefix = 24 }
	foreign := func(c *Candidate) { c.Prefix, c.Rank = 0, c.Rank+penaltyForeign }
	linkLocal := func(c *Candidate) { c.GID[12], c.GID[13], c.Rank = 169, 254, rankLinkLocal }
	for name, c := range map[string]struct{ worse, better edits }{
		"speed over the sockets' addresses":      {edits{isSlow, isOwn}, edits{routed, isFar}},
		"speed over InfiniBand":                  {edits{isSlow, isInfiniBand}, nil},
		"InfiniBand over the sockets' addresses": {edits{isOwn}, edits{isInfiniBand, isFar}},
		"one subnet over routed":                 {edits{routed}, edits{isFar}},
		"the sockets' addresses over routed":     {edits{routed}, edits{routed, isOwn, isFar}},
		"routed over another namespace's":        {edits{foreign}, edits{routed, isFar}},
		"routed over link-local":                 {edits{linkLocal}, edits{routed, isFar}},
		"link-local over RoCE v1":                {edits{isRoCEv1}, edits{linkLocal, isFar}},
		"near over the sockets' addresses":       {edits{isOwn, isFar}, nil},
	} {
		var hosts [2][]Candidate
		for i := range hosts {
			hosts[i] = with(flat(i, 2, 100), isAside, 0)
			for port, edits := range []edits{c.worse, c.better} {
				for _, edit := range edits {
					edit(&hosts[i][port])
				}
			}
		}
		order := PortPairs(hosts[0], hosts[1])
		require.Contains(t, order, Pair{1, 1}, name)
		require.Less(t, slices.Index(order, Pair{1, 1}), slices.Index(order, Pair{0, 0}), name)
		for turn := range uint64(4) {
			require.NotEqual(t, Pair{0, 0}, pairsAt(turn, hosts[0], hosts[1])[0], name)
		}
	}
}

func TestEqualPairsTakeTurns(t *testing.T) {
	renamed := func(c *Candidate) { c.Device += "x" }
	secondAddress := roceV2("mlx5_0", "10.0.9.9/16", rankIPv4)
	secondAddress.Gbps = 100
	for name, c := range map[string]struct {
		client, server []Candidate
		round          []Pair
	}{
		"as many":                  {flat(1, 3, 100), flat(2, 3, 100), []Pair{{0, 0}, {1, 1}, {2, 2}}},
		"of unknown speed":         {flat(1, 2, 0), flat(2, 2, 0), []Pair{{0, 0}, {1, 1}}},
		"several at the client":    {flat(1, 3, 100), flat(2, 1, 100), []Pair{{0, 0}, {1, 0}, {2, 0}}},
		"several at the server":    {flat(1, 1, 100), flat(2, 3, 100), []Pair{{0, 0}, {0, 1}, {0, 2}}},
		"two to three":             {flat(1, 2, 100), flat(2, 3, 100), []Pair{{0, 0}, {1, 1}, {0, 2}, {1, 1}, {0, 0}, {1, 2}}},
		"other names":              {flat(1, 2, 100), with(flat(2, 2, 100), renamed, 0, 1), []Pair{{0, 0}, {1, 1}}},
		"names in another order":   {flat(1, 2, 100), []Candidate{flat(2, 2, 100)[1], flat(2, 2, 100)[0]}, []Pair{{0, 1}, {1, 0}}},
		"one name in common":       {with(flat(1, 3, 100), isSlow, 2), with(flat(2, 3, 100), isSlow, 0), []Pair{{1, 1}, {0, 2}}},
		"cabled across":            {with(flat(1, 2, 100), isAside, 0), with(flat(2, 2, 100), isAside, 1), []Pair{{0, 1}, {1, 0}}},
		"one has the socket":       {with(flat(1, 2, 100), isOwn, 0), with(flat(2, 2, 100), isOwn, 0), []Pair{{0, 0}, {1, 1}}},
		"one has a second address": {append(flat(1, 2, 100), secondAddress), flat(2, 1, 100), []Pair{{0, 0}, {1, 0}}},
		"the near, by name":        {with(flat(1, 4, 100), isFar, 0, 1), flat(2, 4, 100), []Pair{{2, 2}, {3, 3}}},
		"the near, across":         {with(flat(1, 4, 100), isFar, 0, 1), with(flat(2, 4, 100), isFar, 2, 3), []Pair{{2, 0}, {3, 1}}},
		"all far":                  {with(flat(1, 2, 100), isFar, 0, 1), flat(2, 2, 100), []Pair{{0, 0}, {1, 1}}},
	} {
		for turn := range 3 * len(c.round) {
			require.Equal(t, c.round[turn%len(c.round)], pairsAt(uint64(turn), c.client, c.server)[0], "%s, turn %d", name, turn)
		}
	}
}

func TestOnlyAChoiceUsesUpATurn(t *testing.T) {
	one, two := flat(1, 1, 100), flat(2, 2, 100)
	first := Pairs(one, two)[0]
	Pairs(one, one)
	PortPairs(one, two)
	require.ElementsMatch(t, []Pair{{0, 0}, {0, 1}}, []Pair{first, Pairs(one, two)[0]})
}

func TestTheSocketsAddressesFollowAFasterFabric(t *testing.T) {
	host := func(n int) []Candidate {
		return with(with(with(flat(n, 5, 400), isInfiniBand, 1, 2, 3, 4), isSlow, 0), isOwn, 0)
	}
	require.Equal(t, []Pair{{3, 3}, {0, 0}, {1, 1}}, pairsAt(2, host(1), host(2)))
	require.Equal(t, []Pair{{0, 0}, {1, 1}, {2, 2}}, PairsV1(host(1), host(2)))
}

func TestPairsKeepTheirPromisesOnAnyHosts(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	edits := []func(*Candidate){
		isFar, isOwn, isSlow, isAside, isRoCEv1, isInfiniBand,
		func(c *Candidate) { c.Device = "mlx5_0" },
		func(c *Candidate) { c.Gbps = -1 },
		func(c *Candidate) { c.Gbps = math.MaxFloat64 },
	}
	host := func(n int) []Candidate {
		list := flat(n, 1+random.IntN(MaxCandidates), 100)
		for range random.IntN(2 * len(list)) {
			with(list, edits[random.IntN(len(edits))], random.IntN(len(list)))
		}
		if skipped := random.IntN(2 * len(list)); skipped < len(list) {
			list[skipped] = Candidate{}
		}
		return list
	}
	for range 500 {
		client, server := host(1), host(2)
		got, old := pairsAt(random.Uint64(), client, server), PairsV1(client, server)
		require.Len(t, got, len(old))
		if len(got) == 0 {
			continue
		}
		require.Contains(t, got[:min(2, len(got))], old[0])
		for i, p := range got {
			require.True(t, client[p.Client].CanReach(server[p.Server]))
			require.NotContains(t, got[:i], p)
		}
		speed := func(p Pair) float64 { return Speed(client[p.Client], server[p.Server]) }
		require.False(t, slices.ContainsFunc(reachable(client, server), func(p Pair) bool { return speed(p) > speed(got[0]) }))

		for i := range client {
			client[i].Gbps, client[i].Far = 0, false
		}
		require.Equal(t, old, PairsV1(client, server))
	}
}

func TestAPeersSpeedIsBoundedByOurs(t *testing.T) {
	for claimed, want := range map[float64]float64{-math.MaxFloat64: 0, -1: 0, 0: 0, 25: 25, math.MaxFloat64: 100} {
		require.Equal(t, want, Speed(flat(1, 1, 100)[0], flat(2, 1, claimed)[0]), claimed)
	}
	boasting := with(flat(2, 2, 100), func(c *Candidate) { c.Gbps = math.MaxFloat64 }, 1)
	require.Equal(t, []Pair{{0, 0}, {0, 1}}, PortPairs(flat(1, 1, 100), boasting))
}

func TestPortPairsHaveEachTwoPortsOnce(t *testing.T) {
	host := func(n int) []Candidate {
		return slices.Concat(with(flat(n, 2, 100), isRoCEv1, 0, 1), flat(n, 2, 100))
	}
	require.Equal(t, []Pair{{2, 2}, {3, 3}, {2, 3}, {3, 2}}, PortPairs(host(1), host(2)))
}
