//go:build linux

package rc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A burster sends numbered messages on a link whose completions are held.
type burster struct {
	node  *node
	a, b  *transporttest.End
	sizes []int
}

func newBurster(t *testing.T, s setup) *burster {
	n, a, b := newPair(t, s)
	a.Flush()
	n.faults.HoldCompletions(soft.SendCompletions)
	return &burster{node: n, a: a, b: b}
}

// send returns how many doorbells the messages rang.
func (s *burster) send(count, size int) int {
	before := s.a.Stats().Doorbells
	for range count {
		if payload := pattern(len(s.sizes), size); size <= wire.MaxTiny {
			s.a.SendTiny(payload)
		} else {
			s.a.Send(s.a.Alloc(payload))
		}
		s.sizes = append(s.sizes, size)
	}
	return int(s.a.Stats().Doorbells - before)
}

func (s *burster) expectAll() {
	for n, size := range s.sizes {
		s.b.Expect(n, size)
	}
	s.sizes = nil
}

// finish checks that the completions alone bring out all that was held back.
func (s *burster) finish() {
	s.node.faults.ReleaseCompletions()
	s.expectAll()
}

// short is a size that is not packed, and of which a chain is bounded by its count.
const short = wire.MaxTiny + 1

func TestASenderThatOutrunsItsCompletionsPacksAndNeedsNoFlush(t *testing.T) {
	for _, kind := range []wire.Transport{wire.SHM, wire.TCP, wire.RDMA} {
		t.Run(string(kind), func(t *testing.T) {
			s := newBurster(t, setup{kind: kind})
			require.Equal(t, packBurst, s.send(packBurst+50, 64))
			s.finish()
		})
	}
}

func TestMessagesShareADoorbellOnlyInABurst(t *testing.T) {
	s := newBurster(t, setup{gbps: fastGbps})
	require.Equal(t, chainBurst, s.send(chainBurst, short))
	require.Zero(t, s.send(chainFrames-1, short))
	require.Equal(t, 1, s.send(1, short), "a chain is full at chainFrames")

	const long = min(chainBytes/2, wire.MaxPayload)
	require.Zero(t, s.send((chainBytes-1)/long, long))
	require.Equal(t, 1, s.send(1, long), "a chain is full at chainBytes")

	require.Zero(t, s.send(1, short))
	s.finish()
}

func TestMessagesNeverShareADoorbellOnAStreamOrTheSoftDevice(t *testing.T) {
	for name, s := range map[string]setup{"stream": {gbps: fastGbps, stream: true}, "shm": {kind: wire.SHM}, "tcp": {kind: wire.TCP}} {
		t.Run(name, func(t *testing.T) {
			s := newBurster(t, s)
			require.Equal(t, chainBurst+chainFrames, s.send(chainBurst+chainFrames, short))
			s.expectAll()
		})
	}
}

func TestWhatIsHeldBackLeavesWithAnythingUrgent(t *testing.T) {
	for name, hurry := range map[string]func(*transporttest.End){
		"an urgent push":  func(a *transporttest.End) { a.Push(transport.Now, func() {}) },
		"a control frame": func(a *transporttest.End) { a.Push(transport.Soon, func() { a.Link.Next(wire.KindCredit, 0) }) },
	} {
		for kind, size := range map[string]int{"pack": 64, "chain": short} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				s := newBurster(t, setup{gbps: fastGbps})
				s.send(chainBurst, short)
				require.Zero(t, s.send(2, size))
				hurry(s.a)
				s.expectAll() // with the completions still held
			})
		}
	}
}

func TestABurstEnds(t *testing.T) {
	for name, end := range map[string]func(*burster){
		"at the first doorbell after an answer": func(s *burster) {
			s.b.SendTiny(pattern(0, 8))
			s.a.Expect(0, 8)
			s.a.Push(transport.Now, func() {})
		},
		"when the device catches up": func(s *burster) {
			s.finish()
			s.a.Flush()
			s.node.faults.HoldCompletions(soft.SendCompletions)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newBurster(t, setup{gbps: fastGbps})
			require.Equal(t, chainBurst, s.send(chainBurst+1, short))
			end(s)
			require.Equal(t, chainBurst-1, s.send(chainBurst-1, short))
			s.expectAll()
		})
	}
}
