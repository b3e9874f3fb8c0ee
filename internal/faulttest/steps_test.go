//go:build linux

package faulttest

import (
	"errors"
	"io"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

var errInjected = errors.New("injected failure")

func TestTheServerMaySendBeforeASlowDialerIsReady(t *testing.T) {
	eachAtOnce(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{}), m.open(t, setup{})
		a.faults.DelayCalls(soft.CallModify, time.Duration(rounds(40, 400))*time.Millisecond)
		ctx := bounded(t)
		greeted := async(func() error {
			server, err := b.listener.Accept(ctx)
			if err != nil {
				return err
			}
			return errors.Join(send(ctx, server, 1, 100), server.CloseWrite())
		})
		client, err := a.Dial(ctx, b.address())
		require.NoError(t, err)
		require.NoError(t, <-greeted)
		require.NoError(t, receive(ctx, client, 1, 100))
		require.Equal(t, io.EOF, receive(ctx, client, 1, 100))
		require.Empty(t, b.Stats().CompletionErrors)
		require.Zero(t, b.faults.Counts().RNRRetries)
	})
}

// few keeps the calls that only add receive slots from being most of the steps.
var few = setup{model: func(model *soft.Model) { model.Attr.MaxSRQDepth = 4 }}

// eachStep runs try for n from 1 up, until the nth call into the device is never made. The next try
// starts as soon as the failure has fired, since the other end may take a while to give up.
func eachStep(t *testing.T, least int, try func(t *testing.T, failStep func(*soft.Faults))) {
	var tries sync.WaitGroup
	defer tries.Wait()
	for n := 1; !t.Failed(); n++ {
		var check atomic.Pointer[func() bool]
		var done atomic.Bool
		fired := func() bool { return check.Load() != nil && (*check.Load())() }
		tries.Go(func() {
			defer done.Store(true)
			t.Run(strconv.Itoa(n), func(t *testing.T) {
				try(t, func(faults *soft.Faults) { check.Store(new(faults.FailNth(soft.AnyCall, n, errInjected))) })
			})
		})
		if eventually(t, "the step is reached", func() bool { return done.Load() || fired() }); !fired() {
			require.GreaterOrEqual(t, n, least, "too few calls were failed")
			return
		}
	}
}

func TestEachCallOfOpenAndListenMayFail(t *testing.T) {
	checkLeaks(t)
	eachStep(t, 8, func(t *testing.T, failStep func(*soft.Faults)) {
		config, faults := simulatedCard.configure(few)
		failStep(faults)
		ep, err := channel.Open(config)
		if err == nil {
			_, err = ep.Listen("127.0.0.1:0")
			require.NoError(t, errors.Join(err, ep.Close()))
		} else {
			require.ErrorContains(t, err, errInjected.Error())
		}
		assertUnused(t, faults)
	})
}

func TestEachCallOfDialAndAcceptMayFail(t *testing.T) {
	eachAtOnce(t, softMedia, func(t *testing.T, m medium) {
		// With Auto, Open leaves the device to the handshake.
		lazy := few
		lazy.Transport, lazy.HandshakeTimeout, lazy.Devices = channel.Auto, 5*time.Second, soft.Name
		for faulty, name := range []string{"dial", "accept"} {
			defer inBackground(t, name, func(t *testing.T) {
				eachStep(t, 12, func(t *testing.T, failStep func(*soft.Faults)) {
					nodes := []*node{m.open(t, lazy), m.open(t, lazy)}
					dialer := channel.Dialer{Endpoint: nodes[0].Endpoint, Transport: m.transport}
					failStep(nodes[faulty].faults)
					client, err := dialer.Dial(bounded(t), nodes[1].address())
					nodes[faulty].faults.CancelFailures()
					if err == nil {
						_ = client.Close() // the failure may have come late, or been worked round
					} else {
						require.ErrorContains(t, err, errInjected.Error())
					}

					client, err = dialer.Dial(bounded(t), nodes[1].address())
					require.NoError(t, err)
					once(1, 1000).exchange(t, client, accept(t, nodes[1], client))
				})
			})()
		}
	})
}

func TestEachCallOfATransferMayFail(t *testing.T) {
	for _, m := range ofFamily(softMedia) {
		t.Run(m.name, func(t *testing.T) {
			checkLeaks(t)
			// Without bounds on windows, each large message is registered too.
			strict := setup{model: func(model *soft.Model) { model.Attr.Capabilities &^= driver.CapWindowBounds }}
			a, b := m.open(t, strict), m.open(t, strict)
			for _, call := range []soft.Call{soft.CallPostSend, soft.CallRegister, soft.CallAllocWindow, soft.CallPostRecv} {
				for n, fired := 1, true; fired && n < 20; n++ {
					client, server := connect(t, a, b)
					hasFired := a.faults.FailNth(call, n, errInjected)
					for _, result := range once(10, 5000, 70_000, 300_000).start(bounded(t), client, server) {
						if err := <-result; err != nil {
							requireLoss(t, err)
							require.ErrorIs(t, ending(t, client), errInjected)
						}
					}
					a.faults.CancelFailures()
					fired = hasFired()
					_, _ = client.Close(), server.Close()
					require.Zero(t, a.Stats().BuffersInUse+b.Stats().BuffersInUse, "after %v %d", call, n)
				}
			}
		})
	}
}
