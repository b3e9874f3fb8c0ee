package fabric

// PortPairs gives the best pair of addresses for each two ports that might reach each other. They are ranked
// as by Pairs, but take no turns. It makes no system call.
func PortPairs(client, server []Candidate) []Pair {
	return pairsOf(firstOfEachPortPair(rankPaths(client, server)))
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

// CountPorts counts the ports that a host's candidates are on.
func CountPorts(candidates []Candidate) int {
	ports := map[devicePort]bool{}
	for _, c := range candidates {
		ports[c.devicePort()] = true
	}
	return len(ports)
}
