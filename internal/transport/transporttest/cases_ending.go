package transporttest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var endingCases = []testCase{
	{"abort gives the most certain cause", mostCertainCause},
	{"an aborted link has no room", abortedLinkHasNoRoom},
	{"abort releases what is queued", abortReleasesWhatIsQueued},
	{"a freed link keeps nothing", freedLinkKeepsNothing},
	{"the peer gets every frame and then the loss", peerLearnsOfTheLoss},
}

func mostCertainCause(t *testing.T, a, _ *End) {
	certain := errors.New("the first of the most certain")
	a.Frozen(func() {
		a.Locked(func() {
			a.Link.Abort(transport.Symptom, errors.New("a symptom"))
			a.Link.Abort(transport.Departed, errors.New("a departure"))
			a.Link.Abort(transport.Refused, certain)
			a.Link.Abort(transport.Silence, errors.New("less certain"))
			a.Link.Abort(transport.Refused, errors.New("as certain, but later"))
		})
	})
	require.Equal(t, certain, a.AwaitFreed()) // the handler checks that Ended and Freed come once each
}

func abortedLinkHasNoRoom(t *testing.T, a, _ *End) {
	a.Locked(func() {
		a.queueTiny(nil)
		a.Link.Abort(transport.Definite, errTestOver)
		require.False(t, a.Link.Room())
		require.Nil(t, a.Link.Last())
	})
	require.Equal(t, errTestOver, a.AwaitFreed())
	require.False(t, locked(a, a.Link.Room))
}

func abortReleasesWhatIsQueued(t *testing.T, a, _ *End) {
	var unsent transport.Ticket
	a.Frozen(func() {
		a.burst(10, func(n int) { a.Send(a.Registered(Pattern(n, 3000))) })
		view := a.Registered(Pattern(0, 3000))
		a.Push(transport.Now, func() {
			a.Link.Abort(transport.Definite, errTestOver)
			a.queue(wire.KindData, nil, view)
			unsent = a.queueMarker()
		})
	})
	require.Equal(t, errTestOver, a.AwaitFreed())
	require.Zero(t, a.Held())
	a.Locked(func() { require.False(t, a.Link.Reached(unsent)) })
}

func freedLinkKeepsNothing(t *testing.T, a, _ *End) {
	a.Link.Abort(transport.Definite, errTestOver)
	require.Equal(t, errTestOver, a.AwaitFreed())
	view := a.Foreign(Pattern(0, 3000))
	a.Locked(func() {
		a.queue(wire.KindData, nil, view)
		ticket := a.queueMarker()
		require.False(t, a.Link.Push(transport.Now), "no completion is due to poll for")
		require.False(t, a.Link.Reached(ticket))
	})
	require.Zero(t, a.Held())
}

func peerLearnsOfTheLoss(t *testing.T, a, b *End) {
	for n := range 20 {
		a.Send(a.Alloc(Pattern(n, 1000)))
	}
	a.Flush()
	a.Link.Abort(transport.Definite, errTestOver)
	require.ErrorIs(t, b.AwaitFreed(), transport.ErrPeerLost)
	for n := range 20 {
		b.Expect(n, 1000)
	}
}
