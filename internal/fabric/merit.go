package fabric

import (
	"cmp"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A reach says how likely two addresses of one family are to reach each other. Lower is likelier.
type reach uint8

const (
	reachDirect    reach = iota // on one subnet, or the addresses that the handshake has just travelled between
	reachRouted                 // needs a route that may not exist
	reachForeign                // an address belongs to another network namespace
	reachLinkLocal              // all such addresses look alike, whatever they are cabled to
	reachRoCEv1
)

func reachOf(c, s Candidate) reach {
	foreign := func(c Candidate) bool { return c.Prefix == 0 && c.Rank != rankOwn }
	switch {
	case c.LinkLayer != driver.LinkEthernet, c.Rank == rankOwn && s.Rank == rankOwn:
		return reachDirect
	case c.GIDType != driver.GIDRoCEv2:
		return reachRoCEv1
	case c.GID.Addr().IsLinkLocalUnicast():
		return reachLinkLocal
	case foreign(c), foreign(s):
		return reachForeign
	case c.onSubnet(s), s.onSubnet(c):
		return reachDirect
	}
	return reachRouted
}

// A grade is what the network offers a pair.
type grade struct {
	gbps       float64
	infiniBand bool
	reach      reach
}

// A path is a pair with its merits. Paths of one grade and with as many far ports are equally good.
type path struct {
	Pair
	ports [2]devicePort // the client's and the server's
	grade grade
	far   int // how many of the two ports are
	cost  int
}

func newPath(pair Pair, c, s Candidate) path {
	return path{
		Pair: pair, ports: [2]devicePort{c.devicePort(), s.devicePort()},
		grade: grade{Speed(c, s), c.LinkLayer == driver.LinkInfiniBand, reachOf(c, s)},
		far:   count(c.Far) + count(s.Far), cost: cost(c, s),
	}
}

// crossed reports whether the ports have different names. Those of one name are usually cabled to one switch.
func (p path) crossed() bool { return p.ports[0] != p.ports[1] }

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}

// rankPaths lists the pairs that could exchange packets, best first.
func rankPaths(client, server []Candidate) (paths []path) {
	for _, pair := range reachable(client, server) {
		paths = append(paths, newPath(pair, client[pair.Client], server[pair.Server]))
	}
	slices.SortStableFunc(paths, func(a, b path) int {
		return cmp.Or(
			cmp.Compare(b.grade.gbps, a.grade.gbps),
			cmp.Compare(count(b.grade.infiniBand), count(a.grade.infiniBand)),
			cmp.Compare(a.grade.reach, b.grade.reach),
			cmp.Compare(a.far, b.far),
			cmp.Compare(count(a.crossed()), count(b.crossed())),
			cmp.Compare(a.cost, b.cost))
	})
	return paths
}

// firstOfEachPortPair leaves out the paths whose two ports an earlier one has.
func firstOfEachPortPair(paths []path) (first []path) {
	seen := make(map[[2]devicePort]bool, len(paths))
	for _, p := range paths {
		if !seen[p.ports] {
			seen[p.ports] = true
			first = append(first, p)
		}
	}
	return first
}

func pairsOf(paths []path) (pairs []Pair) {
	for _, p := range paths {
		pairs = append(pairs, p.Pair)
	}
	return pairs
}
