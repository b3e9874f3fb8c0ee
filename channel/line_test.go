//go:build linux

package channel

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

func TestBusyConnectionsTakeTurnsAtWhatIsScarce(t *testing.T) {
	const conns, messages = 2 * maxReserve, 12
	// A message's size tells whose it is, with or without a trailer.
	const least, step = 5000, 100
	for name, scarce := range map[string]struct {
		edit    func(*soft.Model)
		memlock int64
	}{
		"queue entries": {func(m *soft.Model) { m.Attr.MaxCQEntries = 8 }, -1},
		"pinned memory": {nil, 0},
	} {
		t.Run(name, func(t *testing.T) {
			checkResources(t)
			config, faults := simulatedCard("a", scarce.edit)
			peer, _ := simulatedCard("b", nil)
			ep, ln := open(t, config), listen(t, open(t, peer))
			var clients, servers [conns]*Conn
			for i := range conns {
				clients[i], servers[i] = connect(t, ep, ln)
			}
			ep.unpinIdle()
			faults.LimitMemlock(scarce.memlock)

			var mu sync.Mutex
			var order []int
			faults.WatchPosts(func(op driver.Op, sge driver.SGE) {
				if op == driver.OpSend && sge.Length >= least {
					mu.Lock()
					defer mu.Unlock()
					order = append(order, int(sge.Length-least)/step)
				}
			})
			faults.HoldCompletions(soft.SendCompletions)
			for i, client := range clients {
				for n := range messages {
					send(t, client, n, least+i*step)
				}
			}
			faults.ReleaseCompletions()
			for i, server := range servers {
				for n := range messages {
					expect(t, server, n, least+i*step)
				}
			}

			mu.Lock()
			defer mu.Unlock()
			require.Len(t, order, conns*messages)
			for i := range conns {
				require.Less(t, slices.Index(order, i), 3*conns, "the first turn of connection %d, in %v", i, order)
			}
		})
	}
}

func TestQueueEntriesAreNotScarceOnTheSoftDevice(t *testing.T) {
	// Together they leave more requests unsignalled than a card's queue has entries.
	const rounds = softSendDepth/4 - 4
	const conns = cqEntries/rounds + 1
	for _, transport := range []Transport{SHM, TCP} {
		t.Run(string(transport), func(t *testing.T) {
			checkResources(t)
			config := Config{Transport: transport, PeerTimeout: time.Hour} // a heartbeat would retire them
			ep, ln := open(t, config), listen(t, open(t, config))
			var clients, servers [conns]*Conn
			for i := range conns {
				clients[i], servers[i] = connect(t, ep, ln)
			}
			for n := range rounds {
				for i := range conns {
					send(t, clients[i], n, 8)
					expect(t, servers[i], n, 8)
					send(t, servers[i], n, 8)
					expect(t, clients[i], n, 8)
				}
			}
			require.Greater(t, ep.Stats().InFlight, cqEntries)
		})
	}
}
