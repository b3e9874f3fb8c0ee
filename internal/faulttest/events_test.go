//go:build linux

package faulttest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestADeviceEventEndsItsConnectionsAndNoOthers(t *testing.T) {
	inject := func(event driver.EventType) func(*soft.Faults) {
		return func(f *soft.Faults) { f.InjectEvent(driver.Event{Type: event}) }
	}
	events := []struct {
		cause       driver.EventType
		harm, amend func(*soft.Faults)
	}{
		{driver.EventPortError, (*soft.Faults).PortDown, (*soft.Faults).PortUp},
		{driver.EventGIDChange, func(f *soft.Faults) { f.MoveGID(3) }, nil},
		{driver.EventCQError, (*soft.Faults).OverrunCQs, nil},
		{driver.EventSRQError, inject(driver.EventSRQError), nil},
		{driver.EventQPFatal, func(f *soft.Faults) { f.FailQP(0) }, nil},
		{driver.EventDeviceFatal, (*soft.Faults).RemoveDevice, (*soft.Faults).RestoreDevice},
	}
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{}), m.open(t, setup{})
		other, otherPeer := connect(t, m.open(t, setup{}), b)
		for _, event := range events {
			t.Run(event.cause.String(), func(t *testing.T) {
				idle, idlePeer := connect(t, b, a)
				busy, busyPeer := connect(t, a, b)
				broken := underTraffic(t, busy, busyPeer)

				event.harm(a.faults)
				requireEvent(t, ending(t, idlePeer), event.cause)
				requireEvent(t, ending(t, busy), event.cause)
				broken()
				requireLoss(t, ending(t, idle))
				requireWorking(t, other, otherPeer)

				if event.amend != nil {
					_, err := a.Dial(bounded(t), b.address())
					require.Error(t, err)
					_, err = b.Dial(bounded(t), a.address())
					require.Error(t, err)
					event.amend(a.faults)
				}
				client, server := connect(t, a, b)
				requireWorking(t, client, server)
				require.NoError(t, client.Close())
			})
		}
	})
}

func TestAFailedCardSparesTheEndpointsOtherTransports(t *testing.T) {
	each(t, []medium{simulatedCard}, func(t *testing.T, m medium) {
		auto := setup{Config: channel.Config{Transport: channel.Auto}}
		a, b := m.open(t, auto), m.open(t, auto)
		onCard, _ := connect(t, a, b)
		require.Equal(t, channel.RDMA, onCard.Transport())
		onTCP, err := channel.Dialer{Endpoint: a.Endpoint, Transport: channel.TCP}.Dial(bounded(t), b.address())
		require.NoError(t, err)
		tcpPeer := accept(t, b, onTCP)

		a.faults.RemoveDevice()
		requireEvent(t, ending(t, onCard), driver.EventDeviceFatal)
		requireWorking(t, onTCP, tcpPeer)
		meanwhile, _ := connect(t, a, b)
		require.ErrorIs(t, whyNot(t, meanwhile, channel.RDMA), device.ErrNoDevice)

		a.faults.RestoreDevice()
		client, server := connect(t, a, b)
		require.Equal(t, channel.RDMA, client.Transport())
		requireWorking(t, client, server)
	})
}

func TestEventsThatChangeNothingEndNothing(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{}), m.open(t, setup{})
		client, server := connect(t, a, b)
		for range 30 {
			for _, kind := range []driver.EventType{driver.EventGIDChange, driver.EventLIDChange, driver.EventPortActive, driver.EventSMChange} {
				a.faults.InjectEvent(driver.Event{Type: kind, Port: 1})
			}
			a.faults.InjectEvent(driver.Event{Type: driver.EventPortError, Port: 2})
		}
		requireWorking(t, client, server)
		// Events are handled in order, so this shows that none of those before it was the cause.
		a.faults.InjectEvent(driver.Event{Type: driver.EventSRQError})
		requireEvent(t, ending(t, client), driver.EventSRQError)
	})
}

func TestADialWorksWhenTheGIDReturnsElsewhereAfterAFlap(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{}), m.open(t, setup{})
		client, server := connect(t, a, b)
		broken := underTraffic(t, client, server)
		a.faults.PortDown()
		a.faults.RemoveGID()
		broken()

		a.faults.PortUp()
		_, err := a.Dial(bounded(t), b.address())
		require.ErrorContains(t, err, "GID")

		a.faults.MoveGID(5)
		client, server = connect(t, a, b)
		requireWorking(t, client, server)
	})
}

func TestEachFailedOperationGetsItsOwnErrorAndTheFirstCause(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		a, b := m.open(t, setup{}), m.open(t, setup{})
		other, otherPeer := connect(t, a, m.open(t, setup{}))
		client, server := connect(t, a, b)
		remote, local := share(t, server, client, 1, 4096), hold(t, client, 0, 4096)
		ctx := bounded(t)
		series{20, []int{5000}}.exchange(t, client, server) // the messages below need frame credit
		received := async(func() error { return receive(ctx, client, 0, 0) })

		b.faults.StallLink()
		require.NoError(t, once(10, 5000).send(ctx, client))
		futures, err := client.Post(ctx, nil, channel.ReadOp(local, remote), channel.WriteOp(local, remote), channel.FetchAddOp(remote, 1))
		require.NoError(t, err)
		a.faults.FailNth(soft.CallPostSend, 1, errInjected)
		_ = client.Flush(ctx)

		// The device fills the undefined fields of these completions with junk.
		for i, op := range []driver.Op{driver.OpRead, driver.OpWrite, driver.OpFetchAdd} {
			_, err := futures[i].Wait(ctx)
			require.ErrorIs(t, err, errInjected)
			if testenv.NIC().Capabilities.Has(driver.CapWindows) { // if not, they are on another queue pair than the one that failed
				var failure *cq.Error
				require.ErrorAs(t, err, &failure)
				require.Equal(t, op, failure.Op)
			}
		}
		require.ErrorIs(t, <-received, errInjected)
		require.ErrorIs(t, ending(t, client), errInjected)
		requireWorking(t, other, otherPeer)
	})
}
