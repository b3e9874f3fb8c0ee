package fabric

import (
	"cmp"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Offer picks the candidates for a hello: at most MaxCandidates, best first. Peer has the peer's, if they are known.
//
// No port gets a second place before every port has one. Within a port, the socket's own address comes first, then
// those on a subnet of the peer's, and then the best of each family. Among ports, the slowest and then the far
// ones are left out. Ties keep their order.
func Offer(all, peer []Candidate) []Candidate { return offer(all, peer, MaxCandidates) }

func offer(all, peer []Candidate, n int) []Candidate {
	sorted := slices.SortedStableFunc(slices.Values(all), byRank)
	if len(sorted) <= n {
		return sorted
	}
	order, need := make([]int, len(sorted)), needs(sorted, peer)
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(need[a], need[b]) })
	taken, turn := map[devicePort]int{}, make([]int, len(sorted))
	for _, i := range order {
		turn[i] = taken[sorted[i].devicePort()]
		taken[sorted[i].devicePort()]++
	}
	slices.SortStableFunc(order, func(a, b int) int {
		return cmp.Or(cmp.Compare(turn[a], turn[b]), byClaim(sorted[a], sorted[b]))
	})
	picked := make([]Candidate, n)
	for i, index := range slices.Sorted(slices.Values(order[:n])) {
		picked[i] = sorted[index]
	}
	return picked
}

// A need says how much a port would miss one of its addresses. Lower is more.
type need uint8

const (
	ownAddress need = iota
	onPeersSubnet
	firstOfFamily
	further
)

func needs(sorted, peer []Candidate) []need {
	type portFamily struct {
		devicePort
		family
	}
	all, seen := make([]need, len(sorted)), map[portFamily]bool{}
	for i, c := range sorted {
		group := portFamily{c.devicePort(), c.family()}
		direct := func(other Candidate) bool { return c.CanReach(other) && reachOf(c, other) == reachDirect }
		switch {
		case c.Rank == rankOwn:
			all[i] = ownAddress
		case c.LinkLayer == driver.LinkEthernet && slices.ContainsFunc(peer, direct):
			all[i] = onPeersSubnet
		case !seen[group]:
			all[i] = firstOfFamily
		default:
			all[i] = further
		}
		seen[group] = true
	}
	return all
}

// byClaim orders candidates by their claim to a place in a list that cannot hold them all.
func byClaim(a, b Candidate) int {
	return cmp.Or(
		cmp.Compare(count(b.Rank == rankOwn), count(a.Rank == rankOwn)),
		cmp.Compare(b.Gbps, a.Gbps),
		cmp.Compare(count(a.Far), count(b.Far)))
}
