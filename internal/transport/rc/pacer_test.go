//go:build linux

package rc

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	pacedSize     = 4 << 10
	quantumLength = quantum / pacedSize
	// fillers is how many links' quanta fill a ring.
	fillers = ringLoad / quantum
)

// A jam is a ring whose peer takes nothing, and whose links have each sent a quantum.
type jam struct {
	sender, peer     *node
	clients, servers []*transporttest.End
}

func newJam(t *testing.T, links int) *jam {
	j := &jam{sender: newNode(t, setup{kind: wire.SHM}), peer: newNode(t, setup{kind: wire.SHM})}
	j.clients, j.servers = connectMany(j.sender, j.peer, links)
	j.peer.faults.HoldIncoming()
	t.Cleanup(j.peer.faults.ReleaseIncoming)
	for _, client := range j.clients {
		sendQuantum(client)
	}
	return j
}

func sendQuantum(e *transporttest.End) {
	for n := range quantumLength {
		e.Send(e.Alloc(pattern(n, pacedSize)))
	}
}

func hasRoom(e *transporttest.End) (room bool) {
	e.Locked(func() { room = e.Link.Room() })
	return room
}

func TestLinksPauseAtAFullRingAndTurnsThatNobodyUsesPassOn(t *testing.T) {
	j := newJam(t, 40)
	for i, client := range j.clients {
		require.Equal(t, i < fillers-1, hasRoom(client), "link %d", i)
	}
	j.peer.faults.ReleaseIncoming()
	for i, client := range j.clients {
		client.Await("a turn", client.Link.Room)
		for n := range quantumLength {
			j.servers[i].Expect(n, pacedSize)
		}
	}
}

func TestAFullRingHoldsUpNoOtherPeer(t *testing.T) {
	j := newJam(t, 2*fillers)
	other, _ := connect(j.sender, newNode(t, setup{kind: wire.SHM}))
	j.sender.faults.HoldCompletions(soft.SendCompletions)
	defer j.sender.faults.ReleaseCompletions()
	sendQuantum(other)
	require.True(t, hasRoom(other))
}

func TestARingOpensWhenThoseWhoFilledItFail(t *testing.T) {
	j := newJam(t, 3*fillers)
	last := len(j.clients) - 1
	for _, client := range j.clients[:last] {
		client.Link.Abort(transport.Definite, errors.New("gone"))
	}
	j.clients[last].Await("a turn", j.clients[last].Link.Room)
}

func TestARingThatOthersKeepFullStillGivesTurns(t *testing.T) {
	j := newJam(t, 1)
	paused := j.clients[0]
	ring := paused.Link.(*sendQueue).pacing.ring
	ring.load.Add(ringLoad) // stands for links that never use up their quantum
	paused.Send(paused.Alloc(pattern(0, pacedSize)))
	require.False(t, hasRoom(paused))

	j.peer.faults.ReleaseIncoming()
	a, b := connect(j.sender, j.peer)
	for n := range ringLoad / pacedSize {
		a.Send(a.Alloc(pattern(n, pacedSize)))
		b.Expect(n, pacedSize)
		a.Flush()
	}
	paused.Await("a turn", paused.Link.Room)
}
