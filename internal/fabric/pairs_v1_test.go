package fabric

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The answers in this file are those of the first release. They never change, because a version 1
// peer works out the same pairs on its own.

func TestVersion1RankingHasItsGoldenCosts(t *testing.T) {
	client := []Candidate{roceV2("a", "10.0.0.1/24", 1)}
	for name, c := range map[string]struct {
		other Candidate
		cost  int
	}{
		"another rail":   {roceV2("b", "10.0.0.2/24", 1), 1},
		"another subnet": {roceV2("a", "10.1.0.2/24", 1), 6},
	} {
		// A tie goes to the earlier candidate, so the two orders hold the cost from both sides.
		tied := roceV2("a", "10.0.0.3/24", 1+c.cost)
		require.Equal(t, []Pair{{0, 0}, {0, 1}}, PairsV1(client, []Candidate{c.other, tied}), name)
		require.Equal(t, []Pair{{0, 0}, {0, 1}}, PairsV1(client, []Candidate{tied, c.other}), name)
	}
}

func TestVersion1RankingHasItsGoldenDigest(t *testing.T) {
	random := rand.NewPCG(1, 2)
	pick := func(n int) int { return int(random.Uint64() % uint64(n)) }
	prefixes := []string{
		"10.0.0.1/24", "10.0.0.2/24", "10.1.0.1/24", "10.1.0.2/8", "10.2.0.1/0", "127.0.0.1/8", "169.254.0.1/16",
		"2001:db8::1/64", "2001:db8:1::1/64", "fe80::1/64",
	}
	links := []driver.LinkLayer{driver.LinkEthernet, driver.LinkEthernet, driver.LinkEthernet, driver.LinkInfiniBand, driver.LinkSoft}
	host := func() []Candidate {
		list := make([]Candidate, pick(17))
		for i := range list {
			c := roceV2(fmt.Sprint("mlx5_", pick(3)), prefixes[pick(len(prefixes))], pick(10))
			c.Port, c.LinkLayer, c.GIDType = uint8(1+pick(2)), links[pick(len(links))], driver.GIDType(1+pick(2))
			list[i] = c
		}
		return list
	}
	digest := sha256.New()
	for range 2000 {
		_, _ = fmt.Fprintln(digest, PairsV1(host(), host()))
	}
	require.Equal(t, "0abe8181388477a8367ad2775884822b", fmt.Sprintf("%x", digest.Sum(nil)[:16]))
}
