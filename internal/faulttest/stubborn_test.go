//go:build linux

package faulttest

import (
	"bytes"
	"errors"
	"log/slog"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
)

var errStubborn = errors.New("the device does not let go")

// A stubbornCard is a simulated NIC that fails to close things, which no switch of soft.Faults does.
type stubbornCard struct {
	driver.Driver
	// kept, if set, gets each queue pair that the endpoint has failed to stop and to destroy.
	kept chan driver.QP
	// closeErr is what closing the device returns, although it closes.
	closeErr error
}

type (
	stubbornDevice struct {
		driver.Device
		card stubbornCard
	}
	stubbornPD struct {
		driver.PD
		kept chan driver.QP
	}
	stubbornQP struct {
		driver.QP
		kept chan driver.QP
	}
)

func (c stubbornCard) configure(s setup) (*channel.Config, *soft.Faults) {
	config, faults := simulatedCard.configure(s)
	set := hooks.Of(config)
	c.Driver = set.RDMA
	set.RDMA = c
	return config, faults
}

func (c stubbornCard) Open(name string) (driver.Device, error) {
	device, err := c.Driver.Open(name)
	return stubbornDevice{device, c}, err
}

func (d stubbornDevice) Close() error { return errors.Join(d.Device.Close(), d.card.closeErr) }

func (d stubbornDevice) AllocPD() (driver.PD, error) {
	pd, err := d.Device.AllocPD()
	return stubbornPD{pd, d.card.kept}, err
}

func (pd stubbornPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	qp, err := pd.PD.CreateQP(config)
	if trial := config.Caps.SendDepth == 2; pd.kept == nil || trial {
		return qp, err
	}
	return stubbornQP{qp, pd.kept}, err
}

func (q stubbornQP) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	if attr.State == driver.StateError {
		return errStubborn
	}
	return q.QP.Modify(attr, mask)
}

func (q stubbornQP) Close() error {
	q.kept <- q.QP
	return errStubborn
}

// It has no leak check, since the memory is meant to stay held.
func TestMemoryIsKeptForAQueuePairThatCanBeNeitherStoppedNorDestroyed(t *testing.T) {
	const size = 10_000
	card := stubbornCard{kept: make(chan driver.QP, 1)}
	// Without memory windows or enough inline bytes, further queue pairs would be made.
	oneQueuePair := func(m *soft.Model) {
		m.Attr.Capabilities, m.Attr.Quirks, m.MaxInline = m.Attr.Capabilities|driver.CapWindows, 0, 512
	}
	config, faults := card.configure(setup{Config: channel.Config{Linger: time.Millisecond}, model: oneQueuePair})
	a, b := open(t, config, faults), simulatedCard.open(t, setup{model: oneQueuePair})
	client, server := connect(t, a, b)
	ctx := bounded(t)
	g, err := server.Grant(ctx, hold(t, server, 1, size), channel.AllowRead)
	require.NoError(t, err)
	remote, err := client.OpenGrant(ctx, g.Token())
	require.NoError(t, err)
	region, err := a.Register(make([]byte, 2*size))
	require.NoError(t, err)
	readInto, err := region.Buffer(0, size)
	require.NoError(t, err)
	sentFrom, err := region.Buffer(size, size)
	require.NoError(t, err)

	b.faults.HoldIncoming()
	read, err := client.ReadRemote(ctx, readInto, remote)
	require.NoError(t, err)
	readInto.Release()
	require.NoError(t, client.Send(ctx, sentFrom))
	require.ErrorIs(t, client.Close(), syscall.ETIMEDOUT)
	require.NoError(t, await(t, card.kept).Close()) // unknown to the endpoint
	_, err = read.Wait(ctx)
	require.Error(t, err)
	require.NoError(t, ctx.Err())
	for _, offset := range []int{0, size} {
		busy, err := region.Busy(offset, size)
		require.NoError(t, err)
		require.True(t, busy, "the memory at %d was given back", offset)
	}
	require.ErrorIs(t, a.Close(), errStubborn)
}

type writerFunc func(line []byte)

func (w writerFunc) Write(line []byte) (int, error) {
	w(line)
	return len(line), nil
}

func TestALoggerMayCallStatsWhenADeviceFailsToClose(t *testing.T) {
	checkLeaks(t)
	var endpoint atomic.Pointer[channel.Endpoint]
	logged := make(chan channel.Stats, 1)
	logger := slog.New(slog.NewTextHandler(writerFunc(func(line []byte) {
		if bytes.Contains(line, []byte(errStubborn.Error())) {
			logged <- endpoint.Load().Stats()
		}
	}), nil))
	config, faults := stubbornCard{closeErr: errStubborn}.configure(setup{Config: channel.Config{Logger: logger, PeerTimeout: time.Second}})
	a := open(t, config, faults)
	endpoint.Store(a.Endpoint)
	client, _ := connect(t, a, simulatedCard.open(t, setup{}))
	faults.RemoveDevice()
	requireEvent(t, ending(t, client), driver.EventDeviceFatal)
	require.EqualValues(t, 1, await(t, logged).ConnsOpened) // the janitor closes the device
}
