//go:build linux

package rc

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// fewEntries leaves four entries for sends.
func fewEntries(m *soft.Model) { m.Attr.MaxCQEntries = 8 }

func connectMany(from, to *node, count int) (clients, servers []*transporttest.End) {
	for range count {
		a, b := connect(from, to)
		clients, servers = append(clients, a), append(servers, b)
	}
	return clients, servers
}

func TestBusyLinksTakeTurnsAtWhatIsScarce(t *testing.T) {
	const links, messages = 2 * maxStagingSlots, 12
	// A message's size tells whose it is, with or without a trailer.
	const step = 100
	for name, scarce := range map[string]struct {
		model     func(*soft.Model)
		noPinning bool
		least     int
	}{
		"queue entries":  {model: fewEntries, least: 5000},
		"staging memory": {noPinning: true, least: wire.MaxPayload - links*step}, // one is a link's share
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, setup{model: scarce.model})
			clients, servers := connectMany(n, newNode(t, setup{}), links)
			if scarce.noPinning {
				n.refusePinning()
			}

			var mu sync.Mutex
			var order []int
			n.faults.WatchPosts(func(op driver.Op, sge driver.SGE) {
				if op == driver.OpSend && int(sge.Length) >= scarce.least {
					mu.Lock()
					defer mu.Unlock()
					order = append(order, (int(sge.Length)-scarce.least)/step)
				}
			})
			n.faults.HoldCompletions(soft.SendCompletions)
			for i, client := range clients {
				for m := range messages {
					client.Send(client.Alloc(pattern(m, scarce.least+i*step)))
				}
			}
			require.Zero(t, clients[links-1].Stats().InFlight, "the last link has to wait")
			n.faults.ReleaseCompletions()
			for i, server := range servers {
				for m := range messages {
					server.Expect(m, scarce.least+i*step)
				}
			}

			mu.Lock()
			defer mu.Unlock()
			require.Len(t, order, links*messages)
			for i := range links {
				require.Less(t, slices.Index(order, i), 3*links, "the first turn of link %d, in %v", i, order)
			}
		})
	}
}

func TestQueueEntriesAreNotScarceOnTheSoftDevice(t *testing.T) {
	// Together they leave more requests unsignalled than a slow NIC's queue has entries.
	const rounds = softSendDepth/4 - 4
	const links = smallCQ/rounds + 1
	for _, kind := range []wire.Transport{wire.SHM, wire.TCP} {
		t.Run(string(kind), func(t *testing.T) {
			clients, servers := connectMany(newNode(t, setup{kind: kind}), newNode(t, setup{kind: kind}), links)
			pass := func(round int, from, to []*transporttest.End) {
				for _, end := range from {
					end.SendTiny(pattern(round, 8))
				}
				for _, end := range to {
					end.Expect(round, 8)
				}
			}
			for round := range rounds {
				pass(round, clients, servers)
				pass(round, servers, clients)
			}
			inFlight := 0
			for _, client := range clients {
				inFlight += client.Stats().InFlight
			}
			require.Greater(t, inFlight, smallCQ)
		})
	}
}

func TestADeadPeerHoldsOnlyItsShareOfTheStagingRing(t *testing.T) {
	for _, maxPinned := range []int{MinPinned, defaultPinned} {
		t.Run(fmt.Sprint(maxPinned>>20, " MiB"), func(t *testing.T) {
			const size, count = slotSize / 2, 2*maxStagingSlots + 2 // more than the ring holds
			n, dead := newNode(t, setup{maxPinned: maxPinned}), newNode(t, setup{})
			stuck, _ := connect(n, dead)
			a, b := connect(n, newNode(t, setup{}))
			n.refusePinning()
			dead.faults.StallLink()
			for i := range count {
				stuck.Send(stuck.Foreign(pattern(i, size)))
			}
			for i := range count {
				a.Send(a.Foreign(pattern(i, wire.MaxPayload)))
				b.Expect(i, wire.MaxPayload)
			}
			staged := stuck.Stats().BytesCopied
			require.Positive(t, staged)
			require.LessOrEqual(t, staged, uint64(slotSize))
		})
	}
}

func TestLinksThatEndPassOnTheirEntriesAndTheirPlaceInTheWaitQueue(t *testing.T) {
	n, dead := newNode(t, setup{model: fewEntries}), newNode(t, setup{})
	stuck, _ := connectMany(n, dead, 6)
	a, b := connect(n, newNode(t, setup{}))
	dead.faults.StallLink()
	for _, end := range stuck {
		end.Send(end.Alloc(pattern(0, 1000)))
	}
	a.Send(a.Alloc(pattern(1, 1000)))
	require.Zero(t, stuck[len(stuck)-1].Stats().InFlight+a.Stats().InFlight, "both wait for an entry")

	for _, end := range slices.Backward(stuck) {
		cause := errors.New("silent")
		end.Link.Abort(transport.Definite, cause)
		require.Equal(t, cause, end.AwaitFreed())
	}
	b.Expect(1, 1000)
	n.shard.eachContext(func(c *deviceContext) {
		a.Flush()
		require.Zero(t, c.send.entries.taken())
	})
}
