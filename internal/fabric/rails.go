package fabric

import (
	"cmp"
	"slices"
)

// PortPairs gives the best pair of addresses for each two ports that might reach each other, best first.
func PortPairs(client, server []Candidate) []Pair {
	var all []Pair
	for i, c := range client {
		for j, s := range server {
			if c.CanReach(s) {
				all = append(all, Pair{i, j})
			}
		}
	}
	weights := ranking{otherRail: 1, routed: 6}
	slices.SortStableFunc(all, func(a, b Pair) int {
		return cmp.Or(
			cmp.Compare(Speed(client[b.Client], server[b.Server]), Speed(client[a.Client], server[a.Server])),
			cmp.Compare(weights.cost(client[a.Client], server[a.Server]), weights.cost(client[b.Client], server[b.Server])))
	})
	seen := map[[2]devicePort]bool{}
	return slices.DeleteFunc(all, func(p Pair) bool {
		ports := [2]devicePort{client[p.Client].devicePort(), server[p.Server].devicePort()}
		repeated := seen[ports]
		seen[ports] = true
		return repeated
	})
}

// Current finds, among a host's present addresses, the one that stands for an earlier one: the same address if
// its port still has that, and otherwise the port's best that can reach peer.
func Current(present []Candidate, earlier, peer Candidate) (found Candidate, ok bool) {
	for _, c := range present {
		if c.SamePort(earlier) && c.CanReach(peer) && (!ok || c.GID == earlier.GID) {
			found, ok = c, true
		}
	}
	return found, ok
}
