package fabric

import (
	"cmp"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A ranking holds the weights by which pairs of candidates are chosen.
type ranking struct {
	maxPairs int // bounds the probes of one dial, since each that fails costs a timeout

	// These are added to the two ranks of a pair.
	otherRail int // ports of the same name are usually cabled to the same switch
	routed    int // the subnets differ, so the path needs a route that may not exist
}

// A Pair is a path to try: an index into each side's candidates.
type Pair struct{ Client, Server int }

// Pairs gives the paths to try, best first and at most three. Later pairs use other ports where
// they can, since a failure is most often a port's. Only the client calls Pairs, so its ranking is
// free to change.
func Pairs(client, server []Candidate) []Pair {
	return ranking{maxPairs: 3, otherRail: 1, routed: 6}.pairs(client, server)
}

// PairsV1 is Pairs for version 1 of the protocol, in which each side ranks for itself and both must
// get the same answer. Its results are part of the protocol, and golden tests hold them.
func PairsV1(client, server []Candidate) []Pair {
	return ranking{maxPairs: 3, otherRail: 1, routed: 6}.pairs(client, server)
}

func (r ranking) pairs(client, server []Candidate) []Pair {
	var open []Pair
	for i, c := range client {
		for j, s := range server {
			if c.CanReach(s) {
				open = append(open, Pair{i, j})
			}
		}
	}
	var chosen []Pair
	repeats := func(p Pair) (n int) {
		for _, earlier := range chosen {
			if client[earlier.Client].devicePort() == client[p.Client].devicePort() {
				n++
			}
			if server[earlier.Server].devicePort() == server[p.Server].devicePort() {
				n++
			}
		}
		return n
	}
	for len(chosen) < r.maxPairs && len(open) > 0 {
		best := slices.MinFunc(open, func(a, b Pair) int {
			return cmp.Or(
				cmp.Compare(repeats(a), repeats(b)),
				cmp.Compare(r.cost(client[a.Client], server[a.Server]), r.cost(client[b.Client], server[b.Server])))
		})
		chosen = append(chosen, best)
		open = slices.DeleteFunc(open, func(p Pair) bool { return p == best })
	}
	return chosen
}

func (r ranking) cost(c, s Candidate) int {
	total := c.Rank + s.Rank
	if total == 2*rankOwn {
		return total // the handshake has just travelled between these addresses
	}
	if c.devicePort() != s.devicePort() {
		total += r.otherRail
	}
	if c.LinkLayer == driver.LinkEthernet && !c.onSubnet(s) && !s.onSubnet(c) {
		total += r.routed
	}
	return total
}
