package fabric

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
)

var (
	firstTurn = uint64(rand.Uint32()) // so that processes which make one connection each spread too
	turns     atomic.Uint64
)

func nextTurn() uint64 { return firstTurn + turns.Add(1) }

// bestEquals gives the paths that take turns at being first, out of one for each two ports, best first.
func bestEquals(paths []path) []path {
	best := paths[0]
	paths = slices.DeleteFunc(slices.Clone(paths), func(p path) bool { return p.grade != best.grade })
	// Crossing serves only to reach a port that has no namesake, or to stay near.
	straight := !best.crossed() && allHaveNamesakes(paths)
	return slices.DeleteFunc(paths, func(p path) bool { return p.far != best.far || straight && p.crossed() })
}

// allHaveNamesakes reports whether each port of the paths has one of them to a port of its own name.
func allHaveNamesakes(paths []path) bool {
	has := map[devicePort]bool{}
	for _, p := range paths {
		if !p.crossed() {
			has[p.ports[0]] = true
		}
	}
	return !slices.ContainsFunc(paths, func(p path) bool { return !has[p.ports[0]] || !has[p.ports[1]] })
}

// takeTurn replays a round in which each connection takes the first path among those whose ports have been
// taken least. The round's length is a multiple of each end's number of ports, so both ends are loaded evenly.
func takeTurn(equals []path, turn uint64) path {
	taken := [2]map[devicePort]*int{{}, {}}
	loads := make([][2]*int, len(equals))
	for i, p := range equals {
		for end, port := range p.ports {
			if taken[end][port] == nil {
				taken[end][port] = new(int)
			}
			loads[i][end] = taken[end][port]
		}
	}
	load := func(i int) int { return *loads[i][0] + *loads[i][1] }
	var least int
	for range turn%uint64(len(taken[0])*len(taken[1])) + 1 {
		least = 0
		for i := range equals {
			if load(i) < load(least) {
				least = i
			}
		}
		*loads[least][0]++
		*loads[least][1]++
	}
	return equals[least]
}
