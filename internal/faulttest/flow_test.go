//go:build linux

//verbena:rdma TestBlockedWritersResumeWhenReadingStarts|TestCountersWrap

package faulttest

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

func TestLateSendCompletionsOverflowNoQueue(t *testing.T) {
	eachAtOnce(t, softMedia, func(t *testing.T, m medium) {
		shallow := setup{Config: channel.Config{Window: 4096}, model: func(model *soft.Model) { model.Attr.MaxQPDepth = 4 }}
		a, b := m.open(t, shallow), m.open(t, shallow)
		client, server := connect(t, a, b)
		a.faults.DelayCompletions(soft.SendCompletions, time.Millisecond)
		b.faults.DelayCompletions(soft.SendCompletions, time.Millisecond)
		series{100, []int{10, 2000, 10, 300, 70_000}}.exchange(t, client, server)
		require.Zero(t, a.faults.Counts().PostsRejected+b.faults.Counts().PostsRejected)
	})
}

func TestBlockedWritersResumeWhenReadingStarts(t *testing.T) {
	eachAtOnce(t, anyMedia(), func(t *testing.T, m medium) {
		narrow := setup{Config: channel.Config{Window: 1024, PeerTimeout: time.Hour}}
		a, b := m.open(t, narrow), m.open(t, narrow)
		traffic, ctx := series{rounds(75, 1000), []int{0, 100, 1024, 5000, 70_000}}, bounded(t)
		for _, writers := range []int{2, 1} {
			var ends [2]*channel.Conn
			ends[0], ends[1] = connect(t, a, b)
			var results []<-chan error
			for _, c := range ends[:writers] {
				results = append(results, async(func() error { return traffic.send(ctx, c) }))
				eventually(t, "the writer blocks", func() bool { return c.Stats().CreditStalls > 0 })
			}
			for i := range writers {
				results = append(results, async(func() error { return traffic.receive(ctx, ends[1-i]) }))
			}
			for _, result := range results {
				require.NoError(t, <-result)
			}
		}
		settles(t, "the idle pairs stop trading credit", func() uint64 { return a.Stats().Doorbells + b.Stats().Doorbells })
	})
}

// settles waits until a counter stands still.
func settles[T comparable](t *testing.T, what string, count func() T) {
	t.Helper()
	eventually(t, what, func() bool {
		before := count()
		time.Sleep(50 * time.Millisecond)
		return count() == before
	})
}

func TestAPausedReceiverCausesNoRetryStorm(t *testing.T) {
	eachAtOnce(t, softMedia, func(t *testing.T, m medium) {
		const senders, size = 512, 2000
		a := m.open(t, setup{})
		b := m.open(t, setup{model: func(model *soft.Model) { model.Attr.MaxSRQDepth = 8 }})
		client, server := connect(t, a, b)
		ctx := bounded(t)
		var sends sync.WaitGroup
		defer sends.Wait()
		for range senders {
			sends.Go(func() { assert.NoError(t, send(ctx, client, 1, size)) })
		}
		eventually(t, "each sender is done or blocked", func() bool {
			stats := client.Stats()
			return stats.CreditStalls > 0 && stats.CreditStalls+stats.MessagesSent >= senders
		})
		require.NoError(t, client.Flush(ctx), "all that was accepted has left the queue")
		settles(t, "retries stop", func() int64 { return a.faults.Counts().RNRRetries })
		require.Equal(t, context.DeadlineExceeded, send(within(t, 5*time.Millisecond), client, 2, size))

		for range senders {
			require.NoError(t, receive(ctx, server, 1, size))
		}
		sends.Wait()
		requireWorking(t, client, server)
		require.Empty(t, a.Stats().CompletionErrors)
	})
}

func TestFlushingEveryConnectionOverrunsNoSharedQueue(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		clients := make([]*channel.Conn, 24)
		entries := 32 + 2*len(clients)*idleReceives()
		a, b := m.open(t, setup{model: func(model *soft.Model) { model.Attr.MaxCQEntries = entries }}), m.open(t, setup{})
		for i := range clients {
			clients[i], _ = connect(t, a, b)
		}
		b.faults.StallLink()
		ctx := bounded(t)
		var results []<-chan error
		for _, c := range clients {
			results = append(results, async(func() error { return endless(1000).send(ctx, c) }))
			eventually(t, "its queue fills", func() bool { return c.Stats().MessagesSent >= 24 })
		}
		// Failing them is one step of the device, so nobody polls in between.
		a.faults.FailQP(0)
		for _, result := range results {
			requireEvent(t, <-result, driver.EventQPFatal)
		}

		opened := a.faults.FailNth(soft.CallOpen, 1, errInjected)
		b.faults.RestoreLink()
		client, server := connect(t, a, b)
		requireWorking(t, client, server)
		require.False(t, opened(), "the device had to be opened again")
	})
}

func TestCountersWrap(t *testing.T) {
	each(t, anyMedia(), func(t *testing.T, m medium) {
		for _, bits := range []int{16, 24, 31, 32} {
			start := uint64(1)<<bits - 20
			near := setup{start: uint32(start), model: func(model *soft.Model) { model.CounterStart = start }}
			client, server := connect(t, m.open(t, near), m.open(t, near))
			series{rounds(200, 10_000), []int{300, 8, 1000, 2000}}.exchange(t, client, server)
			require.NoError(t, client.Flush(bounded(t)))
			require.NoError(t, client.Close())
		}
	})
}
