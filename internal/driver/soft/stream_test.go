//go:build linux

package soft

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

const rawQP = 0x1234

// A rawPeer writes by hand to a node's stream.
type rawPeer struct {
	*node
	stream *Stream
	qp     driver.QP
	fd     int
}

func (n *node) newRawPeer() *rawPeer {
	own, other := socketPair(n.tb)
	n.tb.Cleanup(func() { n.NoError(unix.Close(other)) })
	p := &rawPeer{node: n, stream: n.dev.NewStream(), qp: n.newQP(driver.RC), fd: other}
	n.connect(p.qp, p.stream.GID(), rawQP)
	n.NoError(p.stream.Start(own))
	return p
}

func packet(h header, payload []byte) []byte {
	b := make([]byte, headerSize(h.flags))
	h.encode(b)
	return append(b, payload...)
}

func frame(h header, payload []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(payload))), packet(h, payload)...)
}

func sendFrame(dest, psn uint32, payload []byte) []byte {
	h := header{kind: uint8(driver.OpSend), flags: flagFirst | flagReliable, dest: dest, source: rawQP, psn: psn, length: uint32(len(payload))}
	return frame(h, payload)
}

func (p *rawPeer) write(b []byte) {
	n, err := unix.Write(p.fd, b)
	p.NoError(err)
	p.Equal(len(b), n)
}

func TestStreamDeliversEverythingBeforeItEnds(t *testing.T) {
	const messages = 200
	n := newNode(t, Options{NoListen: true})
	p := n.newRawPeer()
	var all []byte
	for psn := range messages {
		n.postRecv(0, 64)
		all = append(all, sendFrame(p.qp.Num(), uint32(psn), []byte("x"))...)
	}
	p.write(all)
	n.NoError(unix.Shutdown(p.fd, unix.SHUT_RDWR))
	n.NoError(p.stream.Err())
	n.post(p.qp, text(1, "to a closed socket"))
	for range messages {
		n.expectText("x")
	}
	n.expect(1, driver.StatusFlushed)
	n.Equal(io.EOF, p.stream.Err())
}

func TestIdleStreamReportsItsEnd(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	p := n.newRawPeer()
	settle(n)
	n.NoError(unix.Shutdown(p.fd, unix.SHUT_WR))
	n.True(readable(n.channel.FD(), patience))
	n.events()
	n.Equal([]driver.EventType{driver.EventQPFatal, driver.EventLastWQEReached}, n.asyncEvents())
	n.Equal(driver.StateError, n.state(p.qp))
	n.Equal(io.EOF, p.stream.Err())
}

func TestStreamTakesFramesAByteAtATime(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	p := n.newRawPeer()
	want := randomGID().String() + string(make([]byte, 2<<10+100)) + "end"
	n.postRecv(0, len(want))
	for _, b := range sendFrame(p.qp.Num(), 0, []byte(want)) {
		p.write([]byte{b})
		n.events()
	}
	n.expectText(want)
}

func TestStreamReachesOnlyItsOwnQueuePairs(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	honest, other, datagrams := n.newRawPeer(), n.newRawPeer(), n.newQP(driver.UD)
	n.connect(datagrams, driver.GID{}, 0)
	n.postRecv(0, 64)
	other.write(sendFrame(honest.qp.Num(), 0, []byte("forged")))
	other.write(frame(header{kind: kindDatagram, dest: datagrams.Num()}, []byte("forged")))
	settle(n)
	honest.write(sendFrame(honest.qp.Num(), 0, []byte("real")))
	n.expectText("real")
}

func TestMalformedFrameEndsOnlyItsStream(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	honest := n.newRawPeer()
	for _, bad := range [][]byte{frame(header{kind: kindError + 1}, nil), append([]byte{0, 0, 0, 1}, make([]byte, 64)...)} {
		p := n.newRawPeer()
		p.write(bad)
		until(func() bool { return p.stream.Err() != nil }, n)
		n.ErrorIs(p.stream.Err(), errProtocol)
		n.Equal(driver.StateError, n.state(p.qp))
	}
	n.postRecv(0, 64)
	honest.write(sendFrame(honest.qp.Num(), 0, []byte("fine")))
	n.expectText("fine")
}

func TestStalledMessageGivesUpItsReceive(t *testing.T) {
	a, b, qa, _ := newPair(t, joinByStream)
	staller := b.newRawPeer()
	b.postRecv(0, 8192)
	staller.write(sendFrame(staller.qp.Num(), 0, make([]byte, 8192))[:4096])
	settle(b)
	b.Zero(b.srq.(*srq).queue.posted)
	b.Nil(staller.stream.wire.buffer)
	a.post(qa, text(1, "my turn"))
	b.expectText("my turn", a)
}

func TestCloseSendsTheLastAck(t *testing.T) {
	a, b, qa, qb := newPair(t, joinByStream)
	stream := b.dev.streams.byAlias[qb.(*qp).link.gid]
	b.postRecv(0, 64)
	a.post(qa, text(1, "acknowledged"))
	b.expectText("acknowledged")
	a.post(qa, text(2, "unread"))
	b.close(qb)
	b.NoError(stream.Close())
	b.NoError(stream.Close())
	b.ErrorIs(stream.Err(), net.ErrClosed)
	a.expect(1, driver.StatusSuccess)
	a.expect(2, driver.StatusFlushed)
}

func TestStartOwnsTheSocketEvenIfItFails(t *testing.T) {
	n := newNode(t, Options{NoListen: true})
	before, stream := holdings(t), n.dev.NewStream()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	n.NoError(err)
	n.ErrorContains(stream.Start(fds[0]), "not a stream socket")
	n.ErrorIs(stream.Start(fds[1]), syscall.EINVAL)
	n.Equal(before, holdings(t))
}

func TestIdleStreamsAreSmall(t *testing.T) {
	const pairs, most = 200, 2048
	a, b, qa, _ := newPair(t, joinByStream)
	a.delivers(qa, b)
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heap()
	for range pairs {
		fdA, fdB := socketPair(t)
		qa, qb := a.newQP(driver.RC), b.newQP(driver.RC)
		a.connect(qa, startStream(t, a.dev, fdA).GID(), qb.Num())
		b.connect(qb, startStream(t, b.dev, fdB).GID(), qa.Num())
		a.delivers(qa, b)
		b.delivers(qb, a)
	}
	each := (heap() - before) / (2 * pairs)
	t.Logf("%d bytes for each stream with its queue pair", each)
	a.Less(each, most)
}

func TestBusyStreamsTakeTurns(t *testing.T) {
	const streams, each = 100, 100
	n := newNode(t, Options{NoListen: true})
	for range 16 {
		n.postRecv(0, 64)
	}
	var peers []*rawPeer
	for range streams {
		peers = append(peers, n.newRawPeer())
	}
	for _, p := range peers {
		var all []byte
		for psn := range each {
			all = append(all, sendFrame(p.qp.Num(), uint32(psn), []byte("x"))...)
		}
		p.write(all)
	}
	n.dev.check() // two looks at epoll find them all
	n.dev.check()
	received := make(map[uint32]int)
	for range streams * each {
		wc := n.next()
		n.postRecv(0, 64)
		if received[wc.QP]++; received[wc.QP] == each {
			n.Len(received, streams, "one stream finished before another began")
		}
	}
}

func TestStreamKeepsWhatFindsNoRoom(t *testing.T) {
	const size = 2 << 10
	p := newNode(t, Options{NoListen: true}).newRawPeer()
	want := prefixSize + shortHeader + size
	for n := 0; n >= 0; n, _ = unix.Write(p.stream.wire.fd, make([]byte, 4096)) {
		want += n
	}
	copy(p.mem, bytes.Repeat([]byte("a"), size))
	p.post(p.qp, driver.SendWR{ID: 1, Op: driver.OpSend, Flags: driver.Signaled, SGEs: p.at(0, size)})
	clear(p.mem[:size])

	var got []byte
	part := make([]byte, 4096)
	until(func() bool {
		n, _ := unix.Read(p.fd, part)
		got = append(got, part[:max(n, 0)]...)
		return len(got) == want
	}, p.node)
	p.Equal(size, len(got)-len(bytes.TrimRight(got, "a")))
}

func TestWriteThatFailsEndsTheStream(t *testing.T) {
	p := newNode(t, Options{NoListen: true}).newRawPeer()
	p.NoError(unix.Shutdown(p.fd, unix.SHUT_RD))
	p.post(p.qp, text(1, "to a peer that does not read"))
	p.expect(1, driver.StatusFlushed)
	p.ErrorIs(p.stream.Err(), unix.EPIPE)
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

func TestChangeOfStateFirstTakesWhatSocketsHold(t *testing.T) {
	p := newNode(t, Options{NoListen: true}).newRawPeer()
	p.postRecv(0, 64)
	settle(p.node)
	p.write(sendFrame(p.qp.Num(), 0, []byte("hello")))
	p.NoError(p.qp.Modify(driver.QPAttr{State: driver.StateError}, driver.AttrState))
	p.Equal(1, p.cq.(*cq).count())
	p.expectText("hello")
}
