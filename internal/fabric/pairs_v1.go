package fabric

import (
	"cmp"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Everything in this file is part of version 1 of the protocol, and golden tests hold its results.

// maxPairs bounds the probes of one dial, since each that fails costs a timeout.
const maxPairs = 3

// These are added to the two ranks of a pair.
const (
	costOtherRail = 1 // ports of the same name are usually cabled to the same switch
	costRouted    = 6 // the subnets differ, so the path needs a route that may not exist
)

// PairsV1 is Pairs for version 1 of the protocol, in which each side ranks for itself and both must
// get the same answer.
func PairsV1(client, server []Candidate) []Pair {
	open := reachable(client, server)
	slices.SortStableFunc(open, func(a, b Pair) int {
		return cmp.Compare(cost(client[a.Client], server[a.Server]), cost(client[b.Client], server[b.Server]))
	})
	return fill(nil, open, client, server)
}

// reachable lists the pairs that could exchange packets, by client index and then by server index.
func reachable(client, server []Candidate) (all []Pair) {
	for i, c := range client {
		for j, s := range server {
			if c.CanReach(s) {
				all = append(all, Pair{i, j})
			}
		}
	}
	return all
}

// fill extends chosen to maxPairs from open, which is best first and which it overwrites. It takes other
// ports where it can, since a failure is most often a port's.
func fill(chosen, open []Pair, client, server []Candidate) []Pair {
	repeats := func(p Pair) (n int) {
		for _, earlier := range chosen {
			if client[earlier.Client].SamePort(client[p.Client]) {
				n++
			}
			if server[earlier.Server].SamePort(server[p.Server]) {
				n++
			}
		}
		return n
	}
	for len(chosen) < maxPairs {
		if open = slices.DeleteFunc(open, func(p Pair) bool { return slices.Contains(chosen, p) }); len(open) == 0 {
			break
		}
		chosen = append(chosen, slices.MinFunc(open, func(a, b Pair) int { return cmp.Compare(repeats(a), repeats(b)) }))
	}
	return chosen
}

// cost is lower for a pair that is surer to work.
func cost(c, s Candidate) int {
	total := c.Rank + s.Rank
	if total == 2*rankOwn {
		return total // the handshake has just travelled between these addresses
	}
	if c.devicePort() != s.devicePort() {
		total += costOtherRail
	}
	if c.LinkLayer == driver.LinkEthernet && !c.onSubnet(s) && !s.onSubnet(c) {
		total += costRouted
	}
	return total
}
