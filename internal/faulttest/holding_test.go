//go:build linux

package faulttest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
)

func TestHeldMessagesCostLittleAndLeaveSlotsForOthers(t *testing.T) {
	// fixed is for the receive slots that the first few messages keep, and for a window in transit.
	const fixed = 4 << 20
	for name, test := range map[string]struct{ held, size, every, costEach int }{
		"all of 300 B":            {held: 4000, size: 300, every: 1, costEach: 4 * 300},
		"every hundredth of 64 B": {held: rounds(1000, 4000), size: 64, every: 100, costEach: 8 << 10}, // each keeps the pack that it came in
	} {
		t.Run(name, func(t *testing.T) {
			each(t, localMedia, func(t *testing.T, m medium) {
				a, b := m.open(t, setup{}), m.open(t, setup{Config: channel.Config{MaxPinned: 32 << 20}})
				client, server := connect(t, a, b)
				other, otherServer := connect(t, a, b)
				ctx, before := bounded(t), b.Stats().MappedBytes
				all := series{test.held * test.every, []int{test.size}}
				sent := async(func() error { return all.send(ctx, client) })
				for i := range all.count {
					message, err := server.Recv(ctx)
					if err != nil {
						t.Fatal(err)
					}
					if i%test.every == 0 {
						t.Cleanup(message.Release)
					} else {
						message.Release()
					}
				}
				require.NoError(t, <-sent)
				require.LessOrEqual(t, int(b.Stats().MappedBytes-before), fixed+test.held*test.costEach)

				series{200, []int{64 << 10}}.exchange(t, other, otherServer)
				require.Zero(t, otherServer.Stats().BytesCopied, "its messages keep their receive slots")
			})
		})
	}
}
