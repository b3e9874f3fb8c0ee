//go:build linux

package channel

import (
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// twoRails returns a connection whose standby rail is up.
func twoRails(t *testing.T, config Config) (a, b railHost, client, server *Conn) {
	a, b = openRailHost(t, config, 10, 10), openRailHost(t, config, 10, 10)
	client, server = connect(t, a.Endpoint, listen(t, b.Endpoint))
	a.awaitRails(t, client, 2)
	b.awaitRails(t, server, 2)
	return a, b, client, server
}

// takeDown returns once the host has handled the event.
func (h railHost) takeDown(nic *soft.Faults) {
	h.log.mu.Lock()
	logged := h.log.deviceEvent
	h.log.mu.Unlock()
	nic.PortDown()
	<-logged
}

func TestAFlapOfEveryPortIsWaitedOut(t *testing.T) {
	checkResources(t)
	a, b, client, server := twoRails(t, Config{})
	ours, theirs := client.Choice().Rails, server.Choice().Rails
	all := append(a.nics[:2:2], b.nics...)
	for _, nic := range all {
		nic.StallLink()
	}
	// The two ends learn of different rails first.
	a.takeDown(a.nicOf(ours[0]))
	b.takeDown(b.nicOf(theirs[1]))
	a.takeDown(a.nicOf(ours[1]))
	b.takeDown(b.nicOf(theirs[0]))
	send(t, client, 1, 100)
	for _, nic := range all {
		nic.PortUp()
	}
	for _, nic := range all {
		nic.RestoreLink()
	}
	expect(t, server, 1, 100)
}

func TestAFlapOfTheOnlyPortThatWorksIsWaitedOut(t *testing.T) {
	checkResources(t)
	a, _, client, server := twoRails(t, Config{})
	rails := client.Choice().Rails
	a.nicOf(rails[1]).CutLink()
	a.takeDown(a.nicOf(rails[0]))
	send(t, client, 1, 100)
	a.nicOf(rails[0]).PortUp()
	expect(t, server, 1, 100)
}

func TestAnIdleConnectionFindsThatItsStandbyIsDead(t *testing.T) {
	checkResources(t)
	a, _, client, _ := twoRails(t, Config{PeerTimeout: time.Second})
	a.nicOf(client.Choice().Rails[1]).CutLink()
	a.log.await(t, func(int) bool { return client.Choice().Rails[1].Err != nil })
	require.NoError(t, client.Err())
}

func TestAPinThatOutlivesItsConnectionHoldsNothingUp(t *testing.T) {
	checkResources(t)
	a, _, client, server := twoRails(t, Config{})
	_, _, _, remote := arenas(t, client, server, 1<<20)
	other, _ := pair(t, Config{Transport: TCP})
	unregistered := alloc(t, other, 0, 1<<20)
	defer unregistered.Release()
	abort := sync.OnceFunc(func() {
		client.session.Abort(errors.New("cut off"))
		for stopped := false; !stopped; runtime.Gosched() {
			stopped = !client.Choice().Rails[0].Up
		}
	})
	a.nicOf(orderedRail(client)).Hook(func(call soft.Call, phase soft.Phase) {
		if call == soft.CallRegister && phase == soft.Before {
			abort()
		}
	})
	read, err := client.ReadRemote(testContext(t), unregistered, remote)
	if err == nil {
		_, err = read.Wait(testContext(t))
	}
	require.ErrorContains(t, err, "cut off")
	<-client.Done()
}

func TestOrderedOperationsDoNotStarveABlockList(t *testing.T) {
	playedOnly(t)
	checkResources(t)
	config := onNICs(newNICs(1))
	config.Disable = "windows"
	client, server := pair(t, config)
	local, _, _, remote := arenas(t, client, server, 1<<20)
	page := local.Slice(0, 1<<19)
	defer page.Release()
	ctx, await := testContext(t), awaiter(t)
	write := func() cq.Future {
		f, err := client.WriteRemote(ctx, page, remote)
		require.NoError(t, err)
		return f
	}
	var writes []cq.Future
	for range 64 {
		writes = append(writes, write())
	}
	var list BlockList
	list.Add(1<<19, 1<<19, 4096)
	transfer, err := client.ReadBlocks(ctx, local, remote, &list, nil)
	require.NoError(t, err)
	for range 128 { // twice as many as were before it
		await(writes[0], nil)
		writes = append(writes[1:], write())
	}
	require.True(t, transfer.Ready())
	for _, f := range append(writes, transfer.Future) {
		await(f, nil)
	}
}

func TestAUsersRingGetsItsMemoryBackWithoutATimer(t *testing.T) {
	_, _, client, server := twoRails(t, Config{PeerTimeout: 1000 * time.Hour})
	dev, err := device.Open(&device.Config{Name: soft.Name})
	require.NoError(t, err)
	defer dev.Close()
	ring, err := buffer.NewRing(dev, &buffer.RingConfig{Size: 128 << 10})
	require.NoError(t, err)
	defer ring.Close()
	for i := range 20 {
		m, err := ring.Alloc(testContext(t), 32<<10)
		require.NoError(t, err)
		noise.Fill(m.Bytes(), i)
		require.NoError(t, client.Send(testContext(t), m))
		expect(t, server, i, 32<<10)
	}
	require.NoError(t, client.Close())
}

// lesserStandby returns a connection that stands by on a NIC of the server's that has no memory windows.
func lesserStandby(t *testing.T) (first, second *soft.Faults, client, server *Conn) {
	config := Config{PeerTimeout: 4 * time.Second}
	a, b := openRailHost(t, config, 20, 20), railHost{nics: newNICs(2)}
	b.nics[0].Describe(func(m *soft.Model) { m.Gbps = 20 })
	b.nics[1].Describe(func(m *soft.Model) { m.Gbps, m.Attr.Capabilities = 19, m.Attr.Capabilities&^driver.CapWindows })
	b.open(t, config)
	client, server = connect(t, a.Endpoint, listen(t, b.Endpoint))
	a.awaitRails(t, client, 2)
	b.awaitRails(t, server, 2)
	return b.nics[0], b.nics[1], client, server
}

func TestAGrantMovesToANICWithoutWindows(t *testing.T) {
	checkResources(t)
	first, _, client, server := lesserStandby(t)
	local, granted, _, remote := arenas(t, client, server, 4096)
	noise.Fill(granted.Bytes(), 1)
	first.RemoveDevice()
	awaiter(t)(client.ReadRemote(testContext(t), local, remote))
	requirePattern(t, local.Bytes(), 1, 4096)
}

func TestALargeMessageComesInPiecesIfNoRailThatIsLeftCanPinIt(t *testing.T) {
	checkResources(t)
	const size = 3 << 20
	first, second, client, server := lesserStandby(t)
	second.LimitMemlock(0)
	stall := sync.OnceFunc(first.StallLink)
	for _, nic := range hooks.Of(&client.ep.settings.Config).RDMA.(soft.Host) {
		nic.WatchPosts(func(op driver.Op, _ driver.SGE) {
			if op == driver.OpRead {
				stall()
			}
		})
	}
	sent := sendAsync(testContext(t), t, server, 1, size)
	expect(t, client, 1, size)
	require.NoError(t, <-sent)
	require.GreaterOrEqual(t, client.Stats().BytesCopied, uint64(size))
}
