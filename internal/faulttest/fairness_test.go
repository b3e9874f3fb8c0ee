//go:build linux

package faulttest

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

// parksEach bounds how often a call sleeps on average. Waking every waiter for each release would
// make that grow with their number.
const parksEach = 4

// lineUp starts n calls, each once count shows that the one before it is waiting.
func lineUp(t *testing.T, n int, count func() uint64, call func(i int) error) (results []<-chan error) {
	t.Helper()
	deadline := time.Now().Add(hang)
	for i := range n {
		before := count()
		results = append(results, async(func() error { return call(i) }))
		for ; count() == before; runtime.Gosched() {
			require.True(t, time.Now().Before(deadline), "call %d does not wait", i)
		}
	}
	return results
}

// requireServed requires that the calls succeed, and that their node has not slept much more than once for each.
func requireServed(t *testing.T, at *node, results []<-chan error) {
	t.Helper()
	for _, result := range results {
		require.NoError(t, await(t, result))
	}
	require.LessOrEqual(t, int(at.Stats().Parks), parksEach*len(results))
}

func TestBlockedSendersAreServedInOrderWithFewWakeUps(t *testing.T) {
	const window = 512 << 10
	for name, test := range map[string]struct {
		senders, size int
		waiting       func(channel.ConnStats) uint64
	}{
		"for credit":     {2048, 16 << 10, func(s channel.ConnStats) uint64 { return s.MessagesSent + s.CreditStalls }},
		"for the reader": {100, window + 1, func(s channel.ConnStats) uint64 { return s.Doorbells }},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, localMedia, func(t *testing.T, m medium) {
				config := sleepy
				config.Window = window
				a := m.open(t, config)
				client, server := connect(t, a, m.open(t, config))
				ctx, payload := bounded(t), hold(t, client, 0, test.size)
				results := lineUp(t, test.senders, func() uint64 { return test.waiting(client.Stats()) }, func(i int) error {
					return client.SendMessage(ctx, binary.LittleEndian.AppendUint16(nil, uint16(i)), payload.Retain())
				})
				for i := range test.senders {
					message, err := server.Recv(ctx)
					require.NoError(t, err)
					sender := binary.LittleEndian.Uint16(message.Header())
					message.Release()
					require.Equal(t, i, int(sender))
				}
				requireServed(t, a, results)
			})
		})
	}
}

func TestBlockedPostsAreServedInOrderWithFewWakeUps(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a := m.open(t, sleepy)
		client, server := connect(t, a, m.open(t, sleepy))
		ctx, counter := bounded(t), hold(t, server, 0, 8)
		clear(counter.Bytes())
		g, err := server.Grant(ctx, counter, channel.AllowAtomic)
		require.NoError(t, err)
		remote, err := client.OpenGrant(ctx, g.Token())
		require.NoError(t, err)
		require.NoError(t, client.Flush(ctx))

		a.faults.HoldCompletions(soft.SendCompletions)
		results := lineUp(t, 2048, func() uint64 { return a.Stats().Parks }, func(i int) error {
			future, err := client.FetchAdd(ctx, remote, 1)
			if err != nil {
				return err
			}
			done, err := future.Wait(ctx)
			if err == nil && done.Value != uint64(i) {
				err = fmt.Errorf("post %d was served in place %d", i, done.Value)
			}
			return err
		})
		a.faults.ReleaseCompletions()
		requireServed(t, a, results)
	})
}

func TestBlockedFlushesAreServedWithFewWakeUps(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a := m.open(t, sleepy)
		client, _ := connect(t, a, m.open(t, sleepy))
		ctx := bounded(t)
		require.NoError(t, client.Flush(ctx))
		a.faults.HoldCompletions(soft.SendCompletions)
		results := lineUp(t, 2048, func() uint64 { return a.Stats().Parks }, func(int) error { return client.Flush(ctx) })
		a.faults.ReleaseCompletions()
		requireServed(t, a, results)
	})
}
