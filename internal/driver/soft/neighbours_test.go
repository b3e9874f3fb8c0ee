//go:build linux

package soft

import (
	"crypto/rand"
	"os"
	"os/signal"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

func TestContextThatDoesNotListenIsUnreachable(t *testing.T) {
	a, b := newNode(t, Options{}), newNode(t, Options{NoListen: true})
	before := holdings(t)
	_, err := a.pd.CreateAH(addressOf(b.dev.gid))
	a.ErrorIs(err, syscall.ENETUNREACH)
	a.Equal(before, holdings(t))
}

func TestContextAddressesItself(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	before := holdings(t)
	first, second := joinByRing(n, n)
	n.postRecv(0, 64)
	n.post(first, text(1, "me"))
	n.sleepUntil(func() bool { return len(n.polled) == 2 })
	n.expectText("me")
	n.close(first)
	n.close(second)
	settle(n)
	n.Equal(before, holdings(t))
}

func TestQueuePairsShareALinkUntilTheLastHasGone(t *testing.T) {
	a, b := newNode(t, Options{}), newNode(t, Options{})
	before := holdings(t)
	firstA, firstB := joinByRing(a, b)
	linked := holdings(t)
	a.Equal(before.segments+2, linked.segments)
	secondA, secondB := joinByRing(a, b)
	a.Equal(linked, holdings(t))

	// One side has no user for a moment, while the other is already connecting again.
	a.close(firstA)
	a.close(secondA)
	b.close(firstB)
	thirdA := a.newQP(driver.RC)
	b.NoError(secondB.Modify(driver.QPAttr{State: driver.StateError}, driver.AttrState))
	thirdB := b.newQP(driver.RC)
	b.connect(thirdB, a.dev.gid, thirdA.Num())
	settle(a, b)
	a.connect(thirdA, b.dev.gid, thirdB.Num())
	a.delivers(thirdA, b)
	a.Equal(linked, holdings(t))

	a.close(thirdA)
	b.close(secondB)
	b.close(thirdB)
	settle(a, b)
	a.Equal(before, holdings(t))
}

// joinByTwoRings connects as if each end had dialled before it saw the other's call.
func joinByTwoRings(a, b *node) (qa, qb driver.QP) {
	qa, qb = joinByRing(a, b)
	w := b.dev.newRingWire(a.dev.gid, usedByDialler)
	memfd, err := w.build()
	b.NoError(err)
	b.NoError(w.dial(memfd))
	b.NoError(unix.Close(memfd))
	w.link.users++
	qb.(*qp).link.detach(qb.(*qp))
	w.link.attach(qb.(*qp))
	return qa, qb
}

func TestLastMessageOnTheOtherRingIsDelivered(t *testing.T) {
	a, b, qa, qb := newPair(t, joinByTwoRings)
	a.postRecv(0, 64)
	b.post(qb, text(1, "last words"))
	b.closeAll()
	a.post(qa, text(2, "unanswered"))
	a.events()
	a.expectText("last words")
	a.expect(2, driver.StatusRetriesExceeded)
}

func TestBothEndsDialAtOnce(t *testing.T) {
	a, b := newNode(t, Options{}), newNode(t, Options{})
	before := holdings(t)
	qa, qb := joinByTwoRings(a, b)
	a.delivers(qa, b)
	b.delivers(qb, a)

	laterA, _ := joinByRing(a, b)
	a.close(qa)
	b.close(qb)
	settle(a, b)
	a.delivers(laterA, b)
	a.Equal(before.segments+2, holdings(t).segments)
}

func TestSendBeforeThePeerIsReadyIsRepeated(t *testing.T) {
	a, b := newNode(t, Options{}), newNode(t, Options{})
	a.attr.Timeout, a.attr.Retries = 14, 7
	qa, qb := a.newQP(driver.RC), b.newQP(driver.RC)
	a.connect(qa, b.dev.gid, qb.Num())
	a.post(qa, text(1, "early"))
	b.postRecv(0, 64)
	b.connect(qb, a.dev.gid, qa.Num())
	b.expectText("early", a)
	a.expect(1, driver.StatusSuccess, b)
}

// knock connects to the node's own listener.
func (n *node) knock() int {
	socket, err := unix.Socket(unix.AF_UNIX, socketType, 0)
	n.NoError(err)
	n.NoError(unix.Connect(socket, &unix.SockaddrUnix{Name: socketName(n.dev.gid)}))
	return socket
}

func closeAtEnd(t *testing.T, fd int, err error) int {
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Close(fd)) })
	return fd
}

func randomGID() (gid driver.GID) {
	rand.Read(gid[1:])
	return gid
}

func TestBadGreetingsAreDropped(t *testing.T) {
	n := newNode(t, Options{})
	memfd := func(size int64, reserve bool, seals int) int {
		fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
		closeAtEnd(t, fd, err)
		n.NoError(unix.Ftruncate(fd, size))
		if reserve {
			n.NoError(unix.Fallocate(fd, 0, 0, size))
		}
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
		n.NoError(err)
		return fd
	}
	b, err := epoll.NewBell()
	bell, sound, hello := closeAtEnd(t, int(b), err), memfd(segmentSize, true, segmentSeals), greeting(randomGID(), 0)
	for name, c := range map[string]struct {
		text []byte
		fds  []int
	}{
		"unsealed":        {hello, []int{memfd(segmentSize, true, 0), bell, bell}},
		"too small":       {hello, []int{memfd(4096, true, segmentSeals), bell, bell}},
		"not reserved":    {hello, []int{memfd(segmentSize, false, segmentSeals), bell, bell}},
		"read-only":       {hello, []int{memfd(segmentSize, true, segmentSeals|unix.F_SEAL_WRITE), bell, bell}},
		"a file for bell": {hello, []int{sound, sound, bell}},
		"too few":         {hello, []int{sound}},
		"too many":        {hello, []int{sound, bell, bell, bell, bell, bell}},
		"short":           {hello[:9], []int{sound, bell, bell}},
		"wrong version":   {append([]byte("verbena0"), hello[8:]...), []int{sound, bell, bell}},
		"our own GID":     {greeting(n.dev.gid, 0), []int{sound, bell, bell}},
	} {
		before, socket := holdings(t), n.knock()
		n.NoError(unix.Sendmsg(socket, c.text, unix.UnixRights(c.fds...), nil, 0))
		settle(n)
		n.True(readable(socket, 0), name)
		n.NoError(unix.Close(socket))
		n.Equal(before, holdings(t), name)
	}
}

func TestSilentConnectorsAreBounded(t *testing.T) {
	a, b := newNode(t, Options{}), newNode(t, Options{})
	first := closeAtEnd(t, b.knock(), nil)
	for range maxGreeting + acceptBatch - 10 {
		closeAtEnd(t, b.knock(), nil)
	}
	until(func() bool { return readable(first, 0) && b.dev.timers.accept == 0 }, b)
	b.Len(b.dev.neighbours.greeting, maxGreeting)
	qa, _ := joinByRing(a, b)
	a.delivers(qa, b)
}

func TestUnusedLinksAreBounded(t *testing.T) {
	a, b, qa, _ := newPair(t, joinByRing)
	memfd, err := newSegment()
	closeAtEnd(t, memfd, err)
	bell, err := epoll.NewBell()
	rights := unix.UnixRights(memfd, closeAtEnd(t, int(bell), err), int(bell))
	for range maxStrangers + 3 {
		b.NoError(unix.Sendmsg(closeAtEnd(t, b.knock(), nil), greeting(randomGID(), 0), rights, nil, 0))
		b.events()
	}
	b.Equal(maxStrangers+1, len(b.dev.allLinks()))
	a.delivers(qa, b)
}

func TestAnotherUserIsRefused(t *testing.T) {
	if os.Getenv(peerVariable) == "" {
		if os.Geteuid() != 0 {
			t.Skip("becoming another user needs root")
		}
		output, err := peerCommand(t, "two users").CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	const nobody = 65534
	roots := newNode(t, Options{})
	roots.NoError(syscall.Seteuid(nobody))
	theirs := newNode(t, Options{})
	_, err := theirs.pd.CreateAH(addressOf(roots.dev.gid))
	theirs.ErrorIs(err, syscall.EPERM)
	socket := closeAtEnd(t, roots.knock(), nil)
	roots.NoError(syscall.Seteuid(0))
	settle(roots)
	roots.True(readable(socket, 0))
	roots.Empty(roots.dev.neighbours.greeting)
}

func TestTheOverflowUserIsNobodysOwnInAUserNamespace(t *testing.T) {
	inside, outside := func() bool { return true }, func() bool { return false }
	stranger, self := &unix.Ucred{Uid: overflowUser}, &unix.Ucred{Uid: overflowUser, Pid: int32(os.Getpid())}
	require.ErrorIs(t, admitUser(stranger, overflowUser, inside), syscall.EPERM)
	require.NoError(t, admitUser(stranger, overflowUser, outside))
	require.NoError(t, admitUser(self, overflowUser, inside))
	require.NoError(t, admitUser(&unix.Ucred{Uid: 1000}, 1000, inside))
}

func TestSharedMemoryThatCannotBeReservedFailsTheDial(t *testing.T) {
	if os.Getenv(peerVariable) == "" {
		output, err := peerCommand(t, "small files").CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	a, b := newNode(t, Options{}), newNode(t, Options{})
	var limit unix.Rlimit
	a.NoError(unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	signal.Ignore(syscall.SIGXFSZ)
	before := holdings(t)
	a.NoError(unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: segmentSize / 2, Max: limit.Max}))
	_, err := a.pd.CreateAH(addressOf(b.dev.gid))
	a.NoError(unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))
	a.ErrorIs(err, syscall.EFBIG)
	a.ErrorContains(err, "bytes of shared memory")
	settle(a, b)
	a.Equal(before, holdings(t))
}

func TestOldPayloadIsNeverTakenForARecord(t *testing.T) {
	const size = 16 << 10
	a, b, qa, _ := newPair(t, joinByRing)
	out := &qa.(*qp).link.wire.(*ringWire).out
	// Every line of this payload starts with the stamp that its place will need one lap later.
	for line := uint32(1); line < size/lineSize; line++ {
		word(a.mem[line*lineSize-stampSize-shortHeader:]).Store(stampFor(out.position+line+ringLines, 0))
	}
	b.postRecv(0, size)
	a.post(qa, driver.SendWR{Op: driver.OpSend, SGEs: a.at(0, size)})
	b.expect(0, driver.StatusSuccess)
	for out.position < ringLines+size/lineSize {
		a.delivers(qa, b)
	}
}
