package fabric

import (
	"cmp"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// maxPairs bounds the probes of one dial, since each that fails costs a timeout.
const maxPairs = 3

// What is added to the two ranks of a pair.
const (
	costOtherRail = 1 // cards of the same name are usually cabled to the same switch
	costRouted    = 6 // the subnets differ, so the path needs a route that may not exist
)

// A Pair is a path to try: an index into each side's candidates.
type Pair struct{ Client, Server int }

// Pairs gives the paths to try, best first and at most three. Both ends get the same answer from
// the same lists. Later pairs use other cards where they can, since a failure is most often a
// card's.
func Pairs(client, server []Candidate) []Pair {
	var open []Pair
	for i, c := range client {
		for j, s := range server {
			if c.family() == s.family() {
				open = append(open, Pair{i, j})
			}
		}
	}
	var chosen []Pair
	repeats := func(p Pair) (n int) {
		for _, earlier := range chosen {
			if client[earlier.Client].card() == client[p.Client].card() {
				n++
			}
			if server[earlier.Server].card() == server[p.Server].card() {
				n++
			}
		}
		return n
	}
	for len(chosen) < maxPairs && len(open) > 0 {
		best := slices.MinFunc(open, func(a, b Pair) int {
			return cmp.Or(
				cmp.Compare(repeats(a), repeats(b)),
				cmp.Compare(cost(client[a.Client], server[a.Server]), cost(client[b.Client], server[b.Server])))
		})
		chosen = append(chosen, best)
		open = slices.DeleteFunc(open, func(p Pair) bool { return p == best })
	}
	return chosen
}

func cost(c, s Candidate) int {
	total := c.Rank + s.Rank
	if total == 2*rankOwn {
		return total // the handshake has just travelled between these addresses
	}
	if c.card() != s.card() {
		total += costOtherRail
	}
	if c.LinkLayer == driver.LinkEthernet && !c.onSubnet(s) && !s.onSubnet(c) {
		total += costRouted
	}
	return total
}
