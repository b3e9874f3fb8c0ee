package fabric

// A Pair is a path to try: an index into each side's candidates.
type Pair struct{ Client, Server int }

// Pairs gives the paths for one connection to try in order, at most three. The first is the fastest; at
// equal speed InfiniBand, then the likeliest to work, then the nearest. Successive calls take turns among
// equally good ones. The first of PairsV1 comes no later than second, so that a fast fabric which does not
// reach the peer costs one probe. Only the client calls Pairs, so its ranking is free to change.
func Pairs(client, server []Candidate) []Pair { return pairs(client, server, nextTurn) }

// pairs calls turn only if there is a choice, so that connections which have none use up no turns.
func pairs(client, server []Candidate, turn func() uint64) []Pair {
	paths := rankPaths(client, server)
	if len(paths) == 0 {
		return nil
	}
	chosen := []Pair{paths[0].Pair}
	if equals := bestEquals(firstOfEachPortPair(paths)); len(equals) > 1 {
		chosen[0] = takeTurn(equals, turn()).Pair
	}
	if surest := PairsV1(client, server)[0]; surest != chosen[0] {
		chosen = append(chosen, surest)
	}
	return fill(chosen, pairsOf(paths), client, server)
}
