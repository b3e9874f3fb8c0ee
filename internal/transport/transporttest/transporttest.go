// Package transporttest is the conformance suite that every transport passes, and the recording
// handler that a transport's own tests can drive its links with. It uses only package transport.
package transporttest

import (
	"math/rand/v2"
	"testing"
)

// A Target is a transport under test.
type Target struct {
	// Connect returns the two ends of a new connection, each made by NewEnd. They share no
	// completion queue and no reactor.
	Connect func(t *testing.T) (a, b *End)
	// Remote says that the links have all of transport.Remote. Otherwise they must have none.
	Remote bool
	// NoPins says that Expose and Post never ask for a pin.
	NoPins bool
}

type testCase struct {
	name string
	run  func(t *testing.T, a, b *End)
}

// Run runs the whole suite, each case on a connection of its own.
func Run(t *testing.T, target Target) {
	groups := [][]testCase{frameCases, flowCases, endingCases}
	if target.Remote {
		groups = append(groups, remoteCases)
	}
	if target.Remote && !target.NoPins {
		groups = append(groups, []testCase{{"a refusal takes nothing", refusalTakesNothing}})
	}
	for _, cases := range groups {
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				a, b := target.Connect(t)
				if has := a.Remote != nil; has != target.Remote {
					t.Fatalf("the link has remote access: %v, but its target says %v", has, target.Remote)
				}
				c.run(t, a, b)
			})
		}
	}
}

// Pattern returns size bytes that depend on n, so that a message which is out of place shows.
func Pattern(n, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(data) // never fails
	return data
}
