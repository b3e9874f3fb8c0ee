//go:build linux

//verbena:rdma TestAKilledPeer|TestAPauseOf|TestAProxys|TestAPeerThatStopsReading

package faulttest

import (
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

var processMedia = slices.Concat(nativeMedia, softMedia[:2])

func TestAKilledPeerIsNoticedAtOnce(t *testing.T) {
	media := processMedia
	if realRDMA {
		media = []medium{realCard}
	}
	each(t, media, func(t *testing.T, m medium) {
		server, address := startEchoServer(t, m.transport)
		a := m.open(t, setup{Config: channel.Config{PeerTimeout: time.Hour}})
		idle, err := a.Dial(bounded(t), address)
		require.NoError(t, err)
		busy, err := a.Dial(bounded(t), address)
		require.NoError(t, err)
		ctx := bounded(t)
		blocked := async(func() error { return receive(ctx, idle, 0, 0) })

		require.ErrorIs(t, interrupt(t, busy, func() { require.NoError(t, server.Kill()) }), syscall.ECONNRESET)
		require.ErrorIs(t, <-blocked, syscall.ECONNRESET)
	})
}

func TestAFrozenPeerWithoutANICTimesOut(t *testing.T) {
	eachAtOnce(t, processMedia, func(t *testing.T, m medium) {
		server, address := startEchoServer(t, m.transport)
		c, err := m.open(t, setup{Config: channel.Config{PeerTimeout: time.Second}}).Dial(bounded(t), address)
		require.NoError(t, err)
		require.ErrorIs(t, interrupt(t, c, func() { require.NoError(t, server.Signal(syscall.SIGSTOP)) }), syscall.ETIMEDOUT)
	})
}

// On shm and on a NIC the handshake's socket stays up, so only the data path fails.
func TestASilentPathTimesOutIdleOrBusy(t *testing.T) {
	checkLeaks(t)
	for name, silence := range map[string]func(*soft.Faults){"cut": (*soft.Faults).CutLink, "stalled": (*soft.Faults).StallLink} {
		for _, m := range ofFamily(softMedia) {
			defer inBackground(t, name+"/"+m.name, func(t *testing.T) {
				a := m.open(t, setup{Config: channel.Config{PeerTimeout: time.Second}})
				b := m.open(t, setup{Config: channel.Config{PeerTimeout: time.Hour}})
				idle, _ := connect(t, a, b)
				busy, busyPeer := connect(t, a, b)
				ctx := bounded(t)
				blocked := async(func() error { return receive(ctx, idle, 0, 0) })
				broken := underTraffic(t, busy, busyPeer)

				silence(a.faults)
				require.ErrorIs(t, <-blocked, syscall.ETIMEDOUT)
				require.ErrorIs(t, ending(t, busy), syscall.ETIMEDOUT)
				a.faults.RestoreLink()
				broken()
				client, server := connect(t, a, b)
				requireWorking(t, client, server)
			})()
		}
	}
}

func TestALongFrameOnASlowLinkIsProgressAtBothEnds(t *testing.T) {
	const size, perSecond = 1 << 20, 400 << 10
	each(t, nativeMedia[1:], func(t *testing.T, m medium) {
		watchful := setup{Config: channel.Config{PeerTimeout: time.Second, Window: 2 * size}}
		a, b, ctx := m.open(t, watchful), m.open(t, watchful), bounded(t)
		client, err := a.Dial(ctx, startProxy(t, b.address(), limitRate(perSecond)))
		require.NoError(t, err)
		server, err := b.listener.Accept(ctx)
		require.NoError(t, err)
		require.NoError(t, send(ctx, client, 1, size))
		require.NoError(t, receive(ctx, server, 1, size))
		require.NoError(t, client.Close())
	})
}

// The message is longer than the credit window, and takes three timeouts to arrive.
func TestALargeMessageOnASlowLinkArrives(t *testing.T) {
	const size, perSecond = 2 << 20, 300 << 10
	eachAtOnce(t, []medium{nativeMedia[1], softMedia[1]}, func(t *testing.T, m medium) {
		watchful := setup{Config: channel.Config{PeerTimeout: 2 * time.Second}}
		a, b, ctx := m.open(t, watchful), m.open(t, watchful), bounded(t)
		client, err := a.Dial(ctx, startProxy(t, b.address(), limitRate(perSecond)))
		require.NoError(t, err)
		server, err := b.listener.Accept(ctx)
		require.NoError(t, err)
		sent := async(func() error { return send(ctx, client, 1, size) })
		require.NoError(t, receive(ctx, server, 1, size))
		require.NoError(t, errors.Join(<-sent, client.Close()))
	})
}

func TestAPauseOfThreeFifthsOfTheTimeoutEndsNoIdleConnection(t *testing.T) {
	const timeout, count = 5 * time.Second, 40
	eachAtOnce(t, userMedia(), func(t *testing.T, m medium) {
		server := startPeer(t, nil, nil, "owner", m, "127.0.0.1:0")
		a, address := m.open(t, setup{Config: channel.Config{PeerTimeout: timeout}}), server.line(t)
		var conns []*channel.Conn
		for range count {
			c, err := a.Dial(bounded(t), address)
			require.NoError(t, err)
			conns = append(conns, c)
			time.Sleep(timeout / 2 / count) // so the pause finds them at every point between two heartbeats
		}
		server.freeze(t)
		time.Sleep(timeout * 3 / 5)
		require.NoError(t, server.Process.Signal(syscall.SIGCONT))
		for _, c := range conns {
			require.NoError(t, errors.Join(send(bounded(t), c, 1, 100), c.Close()))
		}
		require.Zero(t, a.Stats().ConnsFailed)
	})
}

func TestAProxysIdleTimeoutEndsNoConnection(t *testing.T) {
	const timeout, idleLimit = 2 * time.Second, 3 * time.Second
	eachAtOnce(t, anyMedia(), func(t *testing.T, m medium) {
		watchful := setup{Config: channel.Config{PeerTimeout: timeout}}
		a, b := m.open(t, watchful), m.open(t, watchful)
		proxy := startImpatientProxy(t, b.address(), idleLimit, atFullRate)
		var clients, servers [2]*channel.Conn
		for i := range clients {
			var err error
			clients[i], err = a.Dial(bounded(t), proxy)
			require.NoError(t, err)
			servers[i], err = b.listener.Accept(bounded(t))
			require.NoError(t, err)
		}
		for range 50 {
			once(100).exchange(t, clients[0], servers[0])
			time.Sleep(idleLimit * 3 / 2 / 50)
		}
		requireWorking(t, clients[1], servers[1])

		// The bytes that keep the proxy awake do not hide the socket's end.
		clients[1].Abort()
		require.ErrorIs(t, ending(t, servers[1]), syscall.ECONNRESET)
	})
}

func TestAPeerThatStopsReadingIsNeverDead(t *testing.T) {
	eachAtOnce(t, anyMedia(), func(t *testing.T, m medium) {
		timeout := time.Second
		if m.real {
			timeout *= 2 // a guest's processor is emulated
		}
		watchful := setup{Config: channel.Config{PeerTimeout: timeout}}
		a, b := m.open(t, watchful), m.open(t, watchful)
		ctx := bounded(t)

		// The senders are idle, out of credit, and waiting for a large message to be asked for.
		backlogs := []series{{}, {100, []int{8000}}, once(1 << 20)}
		var servers []*channel.Conn
		var results []<-chan error
		for _, backlog := range backlogs {
			client, server := connect(t, a, b)
			servers, results = append(servers, server), append(results, async(func() error { return backlog.send(ctx, client) }))
		}
		time.Sleep(2 * timeout)
		require.Zero(t, a.Stats().ConnsFailed+b.Stats().ConnsFailed)
		for i, backlog := range backlogs {
			require.NoError(t, backlog.receive(ctx, servers[i]))
			require.NoError(t, <-results[i])
		}
	})
}
