//go:build linux

package rc

import (
	"context"
	"errors"
	"log/slog"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestAQueuePairThatCannotBeStoppedKeepsItsMemoryAndFailsItsFutures(t *testing.T) {
	n, a, b := newPair(t, setup{})
	target := b.Alloc(make([]byte, 5000))
	defer target.Block.Unref()
	exposure := b.Expose(target, readWrite)

	n.faults.HoldCompletions(soft.SendCompletions)
	message, local := a.Registered(pattern(0, 5000)), a.Registered(pattern(1, 5000))
	a.Send(message)
	number := a.Post(transporttest.At(driver.OpRead, local, target, exposure))
	n.nic.wedged.Store(true)
	cause := errors.New("given up")
	a.Link.Abort(transport.Definite, cause)

	require.Equal(t, cause, a.AwaitFreed())
	require.Equal(t, transporttest.Outcome{Number: number, HadFuture: true, Length: 5000, Err: transporttest.ErrLeftover}, a.NextOutcome())
	require.ErrorIs(t, n.takeReported(), syscall.EIO)
	a.Push(transport.Now, func() { a.Link.Next(wire.KindCredit, 0) })
	require.Equal(t, 2, a.Held(), "the device may still reach both")

	n.lostCount = 1 // the message's staging memory
	require.NoError(t, n.nic.seen().qps[0].Close())
	mem.UnrefAll([]mem.View{message, local})
}

func TestAFailedPostEndsTheLinkAndReleasesItsChain(t *testing.T) {
	n, a, _ := newPair(t, setup{})
	n.faults.FailNth(soft.CallPostSend, 1, syscall.EIO)
	a.Send(a.Registered(pattern(0, 5000)))
	require.ErrorIs(t, a.AwaitFreed(), syscall.EIO)
	require.Zero(t, a.Held())
}

func TestAPeerThatTakesNoAnswersIsCutOff(t *testing.T) {
	_, a, _ := newPair(t, setup{})
	a.Locked(func() {
		for range maxQueued {
			a.Link.Next(wire.KindCredit, 0)
		}
		require.NotNil(t, a.Link.Last(), "the link still works")
		a.Link.Next(wire.KindCredit, 0)
	})
	require.ErrorIs(t, a.AwaitFreed(), wire.ErrProtocol)
}

// A funcHandler is a log handler that calls a function.
type funcHandler struct {
	slog.Handler
	handle func(slog.Record)
}

func (funcHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h funcHandler) Handle(_ context.Context, record slog.Record) error {
	h.handle(record)
	return nil
}

func TestALoggerMayCallBackIntoTheTransport(t *testing.T) {
	var n *node
	logged := make(chan slog.Level, 2)
	n = newNode(t, setup{logs: funcHandler{slog.DiscardHandler, func(record slog.Record) {
		n.transport.Stats() // takes the shard's lock and the poll lock
		logged <- record.Level
	}}})
	a, _ := connect(n, newNode(t, setup{}))

	n.nic.closeFails.Store(true)
	n.faults.InjectEvent(driver.Event{Type: driver.EventDeviceFatal})
	require.Equal(t, slog.LevelInfo, await(t, "the record of the event", logged))
	var event *driver.EventError
	require.ErrorAs(t, a.AwaitFreed(), &event)

	tidied := make(chan struct{})
	go func() {
		defer close(tidied)
		n.shard.Tidy()
	}()
	require.Equal(t, slog.LevelWarn, await(t, "the record of the failure to close", logged))
	await(t, "the end of tidying", tidied)
}
