//go:build linux

//verbena:rdma TestBurstsAreDrainedWithNoFurtherTraffic

package faulttest

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

// sleepy neither spins nor sends heartbeats, either of which would hide a lost wake-up.
var sleepy = setup{Config: channel.Config{Spin: channel.NoSpin, PeerTimeout: 100 * time.Hour}}

func TestAMessageThatRacesWithArmingIsDelivered(t *testing.T) {
	type moment struct {
		call  soft.Call
		phase soft.Phase
	}
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, sleepy), m.open(t, sleepy)
		client, server := connect(t, a, b)
		ctx := bounded(t)
		for _, when := range []moment{{soft.CallArm, soft.Before}, {soft.CallArm, soft.After}, {soft.CallPoll, soft.After}} {
			for range 10 {
				b.faults.HoldCompletions(soft.RecvCompletions)
				require.NoError(t, send(ctx, client, 1, 20))
				require.NoError(t, client.Flush(ctx))
				received := async(func() error { return receive(ctx, server, 1, 20) })

				var arming atomic.Bool
				b.faults.Hook(func(call soft.Call, phase soft.Phase) {
					if call == soft.CallArm {
						arming.Store(true)
					}
					if arming.Load() && when == (moment{call, phase}) {
						b.faults.Hook(nil)
						b.faults.ReleaseCompletions()
					}
				})
				require.NoError(t, server.Flush(ctx)) // its event makes the queue be armed again
				require.NoError(t, <-received, "at %v", when)
			}
		}
	})
}

func TestBurstsAreDrainedWithNoFurtherTraffic(t *testing.T) {
	each(t, anyMedia(), func(t *testing.T, m medium) {
		const batch = completion.PollBatch
		a, b := m.open(t, sleepy), m.open(t, sleepy)
		var clients, servers [8]*channel.Conn
		for i := range clients {
			clients[i], servers[i] = connect(t, a, b)
		}
		for _, burst := range []int{batch - 1, batch, batch + 1, 10 * batch} {
			arrived := make(chan struct{}, burst)
			b.faults.HoldCompletions(soft.RecvCompletions) // so that they come all at once
			for i := range burst {
				require.NoError(t, send(bounded(t), clients[i%len(clients)], i, 1000))
				if i == batch {
					b.faults.ReleaseCompletions() // the rest need the slots
				}
			}
			for _, server := range servers {
				server.OnReadable(nil, func() {
					if m, ok, _ := server.TryRecv(); ok {
						m.Release()
						arrived <- struct{}{}
					}
				})
			}
			b.faults.ReleaseCompletions()
			for range burst {
				await(t, arrived)
			}
			for _, server := range servers {
				server.OnReadable(nil, nil)
			}
		}
	})
}
