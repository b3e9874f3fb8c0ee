//go:build linux

package soft

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

// newMutedPeer gives a node that has been polled and not armed, and whose watcher has had a turn.
func newMutedPeer(t *testing.T) *rawPeer {
	p := newNode(t, Options{NoListen: true}).newRawPeer()
	p.postRecv(0, 64)
	settle(p.node)
	p.dev.unmuteSockets()
	p.dev.streams.sockets.lastPoll = p.dev.now() + time.Hour // however slow the test is
	p.events()
	return p
}

func TestArrivalsWakeNoWatcherUntilAQueueIsArmed(t *testing.T) {
	p := newMutedPeer(t)
	p.write(sendFrame(p.qp.Num(), 0, []byte("hello")))
	p.False(readable(p.channel.FD(), 0))

	p.NoError(p.cq.Arm(false))
	p.True(readable(p.channel.FD(), 0))
	p.Equal(1, p.events())
	p.expectText("hello")
}

func TestWatcherLeavesArrivalsToThePoller(t *testing.T) {
	p := newMutedPeer(t)
	p.write(sendFrame(p.qp.Num(), 0, []byte("hello")))
	p.dev.checkSockets() // as a poll does whose budget ends before this stream's turn
	p.events()
	p.Equal(1, p.srq.(*srq).queue.posted)
	p.expectText("hello")
}

func TestChangeOfStateFirstTakesWhatMutedSocketsHold(t *testing.T) {
	for _, expired := range []bool{false, true} {
		p := newMutedPeer(t)
		p.write(sendFrame(p.qp.Num(), 0, []byte("hello")))
		if expired {
			p.dev.muteUntil(1)
			p.True(readable(p.channel.FD(), patience))
		}
		p.NoError(p.qp.Modify(driver.QPAttr{State: driver.StateError}, driver.AttrState))
		p.Equal(1, p.cq.(*cq).count())
		p.expectText("hello")
	}
}

func TestFirstPollAfterASpinLooksAtMutedSockets(t *testing.T) {
	p := newMutedPeer(t)
	p.write(sendFrame(p.qp.Num(), 0, []byte("hello")))
	p.dev.countdown, p.dev.streams.sockets.lastPoll = maxStride, -hotInterval
	p.poll()
	p.Len(p.polled, 1)
}

func TestPollsKeepTheSocketsMuted(t *testing.T) {
	p := newMutedPeer(t)
	expiry := p.dev.streams.sockets.mutedUntil
	p.dev.pollSockets(expiry - 1)
	p.GreaterOrEqual(p.dev.streams.sockets.mutedUntil, expiry+pollerAbsence)
}

func TestWatcherOfEdgesHearsOfMoreSocketsThanOneLookFinds(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	watcher, err := epoll.New()
	n.own(watcher, err)
	n.NoError(watcher.Add(n.channel.FD(), epoll.Readable|epoll.Edge, 0))
	var peers []*rawPeer
	for range 2*epoll.MaxReady + 1 {
		peers = append(peers, n.newRawPeer())
	}
	for _, p := range peers {
		p.write(frame(header{kind: kindAck}, nil)) // causes no other work
	}
	for ready := make([]epoll.Ready, 1); ; n.events() {
		edges, err := watcher.Poll(ready)
		n.NoError(err)
		if edges == 0 {
			break
		}
	}
	for _, p := range peers {
		unread, err := unix.IoctlGetInt(p.stream.wire.fd, unix.SIOCINQ)
		n.NoError(err)
		n.Zero(unread)
	}
}
