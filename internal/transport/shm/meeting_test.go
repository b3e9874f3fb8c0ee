//go:build linux

package shm

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestUsersAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]Users{
		"": {}, " ANY ": {Any: true}, "1337, root": {IDs: []uint32{1337, 0}}, "7 8,,9,": {IDs: []uint32{7, 8, 9}},
	} {
		users, err := ParseUsers(text)
		require.NoError(t, err)
		require.Equal(t, want, users)
	}
	for _, text := range []string{"-1", "4294967296", "no-such-user", "1000:1000"} {
		_, err := ParseUsers("7, " + text)
		require.ErrorContains(t, err, text)
		require.ErrorContains(t, err, `as in "1337, root", or "any"`)
	}
}

func TestOnlyOurOwnUserIsTrustedAndOnlyListedOnesAreLetIn(t *testing.T) {
	us := uint32(os.Geteuid())
	for _, users := range []Users{{Any: true}, {IDs: []uint32{us + 1}}} {
		own, err := users.admit(us + 1)
		require.NoError(t, err)
		require.False(t, own)
	}
	_, err := Users{IDs: []uint32{us + 2}}.admit(us + 1)
	require.ErrorIs(t, err, ErrOtherUser)
}

func TestConnectionsShareASegmentUntilItHasBeenIdle(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	a, b := connect(from, to)
	first := a.link.Join().Segment
	a.abort()
	b.abort()
	a, b = connect(from, to)
	require.Equal(t, first, a.link.Join().Segment)
	from.peers.tidy(time.Now().Add(time.Hour))
	requireWorking(a, b)
	a.abort()
	b.abort()

	from.peers.tidy(time.Now().Add(clientKeeps + time.Second))
	to.Tidy()
	require.Empty(t, from.peers.all)
	require.Empty(t, to.peers.all)
	a, b = connect(from, to)
	require.NotEqual(t, first, a.link.Join().Segment)
	requireWorking(a, b)
}

func TestAJoinNeedsTheSegmentsSecretAndThisHandshakesNonce(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	a, b := connect(from, to)
	overheard := *a.link.Join()
	_, err := to.Accept(&overheard, pattern(1, wire.NonceSize), false)
	require.ErrorContains(t, err, "not its own")
	_, err = to.Accept(&wire.Join{Segment: overheard.Segment, Conn: 2, Proof: overheard.Proof}, nonce, false)
	require.ErrorContains(t, err, "not its own")
	_, err = to.Accept(&wire.Join{Segment: 7}, nonce, false)
	require.ErrorIs(t, err, errNoSegment)
	_, err = from.Dial([]byte("../../x"), nonce, false)
	require.ErrorIs(t, err, wire.ErrProtocol)
	requireWorking(a, b)
}

func TestMemoryThatCouldFaultIsRefused(t *testing.T) {
	to := plainNode(t)
	unsealed, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	defer unix.Close(unsealed)
	require.NoError(t, unix.Ftruncate(unsealed, segmentSize(true)))
	short, err := createSegment(false)
	require.NoError(t, err)
	defer unix.Close(short)

	for i, c := range []struct {
		files []int
		want  string
	}{{[]int{unsealed}, "not a sealed memfd"}, {[]int{short}, "right size"}, {nil, "sent no shared memory"}} {
		socket, err := Policy{}.connect(place(to.meeting()))
		require.NoError(t, err)
		defer unix.Close(socket)
		key := secret{byte(i)}
		require.NoError(t, unix.Sendmsg(socket, key[:], unix.UnixRights(c.files...), nil, 0))
		_, err = to.Accept(&wire.Join{Segment: key.segmentID(), Conn: 1, Proof: key.proof(0, 1, nonce)}, nonce, false)
		require.ErrorContains(t, err, c.want)
	}
}

func TestMemoryThatAnotherUserPassedOnOrSwappedIsRefused(t *testing.T) {
	file, err := createSegment(false)
	require.NoError(t, err)
	defer unix.Close(file)
	require.NoError(t, checkSegment(file, false, uint32(os.Geteuid())))
	require.ErrorContains(t, checkSegment(file, false, uint32(os.Geteuid())+1), "by way of another user")

	from, to := plainNode(t), plainNode(t)
	a, _ := connect(from, to)
	entry := &a.link.peer.entry
	_, err = to.Accept(&wire.Join{Segment: a.link.join.Segment, Conn: 2, Proof: entry.secret.proof(entry.inode+1, 2, nonce)}, nonce, false)
	require.ErrorContains(t, err, "not its own")
}

func TestAVisitorsLingeringSocketHoldsNobodyUp(t *testing.T) {
	to := plainNode(t)
	dialled, accepted := transporttest.SocketPair(t)
	defer accepted.Close() // which ends the lingering
	lingering, err := dialled.(*net.TCPConn).File()
	require.NoError(t, errors.Join(err, dialled.Close()))
	fd := int(lingering.Fd())
	require.NoError(t, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 3600}))
	for err == nil {
		err = unix.Sendto(fd, make([]byte, 1<<20), unix.MSG_DONTWAIT, nil)
	}
	socket, err := Policy{}.connect(place(to.meeting()))
	require.NoError(t, err)
	defer unix.Close(socket)
	require.NoError(t, errors.Join(unix.Sendmsg(socket, make([]byte, secretSize), unix.UnixRights(fd), nil, 0), lingering.Close()))

	requireWorking(connect(plainNode(t), to))
}

func TestSilentCallersCannotKeepAClientOut(t *testing.T) {
	to := plainNode(t)
	for range 2 * maxCallers {
		socket, err := Policy{}.connect(place(to.meeting()))
		require.NoError(t, err)
		defer unix.Close(socket)
	}
	requireWorking(connect(plainNode(t), to))
	require.Len(t, to.peers.reception.callers, maxCallers)
}

func TestLeftoversAreRemovedAndLiveSocketsKept(t *testing.T) {
	policy := Policy{Folder: t.TempDir()}
	live := newNode(t, policy, 0)
	kept := []string{policy.addresses(place(live.meeting()))[0], filepath.Join(policy.Folder, "other.sock"), policy.addresses(place{1})[0]}
	leftover := policy.addresses(place{2})[0]
	for _, path := range []string{kept[1], kept[2], leftover} {
		fd, err := listenAt(path)
		require.NoError(t, err)
		require.NoError(t, unix.Close(fd))
	}
	for _, path := range []string{kept[0], kept[1], leftover} {
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*leftoverAge)))
	}

	next := newNode(t, policy, 0)
	next.meeting()
	require.NoError(t, next.close())
	left, err := filepath.Glob(filepath.Join(policy.Folder, "*"))
	require.NoError(t, err)
	require.ElementsMatch(t, kept, left)
	requireWorking(connect(newNode(t, policy, 0), live))
}
