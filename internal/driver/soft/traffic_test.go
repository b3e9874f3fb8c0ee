//go:build linux

package soft

import (
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	trafficSlots = 32
	sendArea     = 4 << 20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// traffic sends and checks numbered, checksummed messages of varied size. There are fewer receives
// than sends in flight, so some are refused and sent again.
type traffic struct {
	*node
	qp                         driver.QP
	random                     *rand.Rand
	noise                      []byte
	toSend, toReceive, largest int
	sent, completed, received  int
}

func newTraffic(n *node, q driver.QP, toSend, toReceive, largest int) *traffic {
	tr := &traffic{node: n, qp: q, toSend: toSend, toReceive: toReceive, largest: largest}
	source := rand.NewChaCha8([32]byte{byte(toSend)})
	tr.random, tr.noise = rand.New(source), make([]byte, 2*largest)
	_, _ = source.Read(tr.noise)
	for slot := range trafficSlots * 3 / 4 {
		n.postRecv(slot*largest, largest)
	}
	return tr
}

// step handles the completions polled so far, sends what it may, and reports whether all is done.
func (tr *traffic) step() bool {
	le := binary.LittleEndian
	for _, wc := range tr.polled {
		if wc.Status != driver.StatusSuccess {
			tr.tb.Fatalf("%v after %d sent and %d received", wc.Status, tr.completed, tr.received)
		}
		if wc.Op != driver.WCRecv {
			tr.completed = int(wc.ID)
			continue
		}
		m := tr.mem[wc.ID:][:wc.Length]
		if le.Uint32(m) != crc32.Checksum(m[4:], castagnoli) || le.Uint32(m[4:]) != uint32(tr.received) {
			tr.tb.Fatalf("message %d, of %d bytes, is damaged or out of order", tr.received, len(m))
		}
		tr.received++
		tr.postRecv(int(wc.ID), tr.largest)
	}
	tr.polled = tr.polled[:0]

	var batch []driver.SendWR
	for tr.sent < tr.toSend && tr.sent-tr.completed < trafficSlots {
		size := 8 + tr.random.IntN(tr.largest-8)>>tr.random.IntN(12)
		offset := sendArea + tr.sent%trafficSlots*tr.largest
		m := tr.mem[offset:][:size]
		copy(m, tr.noise[tr.random.IntN(tr.largest):])
		le.PutUint32(m[4:], uint32(tr.sent))
		le.PutUint32(m, crc32.Checksum(m[4:], castagnoli))
		tr.sent++
		wr := driver.SendWR{ID: uint64(tr.sent), Op: driver.OpSend, SGEs: append(tr.at(offset, 5), tr.at(offset+5, size-5)...)}
		if size <= maxInline {
			wr.Flags, wr.Data = driver.Inline, m
		}
		if tr.sent%8 == 0 || tr.sent == tr.toSend {
			wr.Flags |= driver.Signaled
		}
		batch = append(batch, wr)
	}
	if batch != nil {
		tr.post(tr.qp, batch...)
	}
	return tr.completed == tr.toSend && tr.received == tr.toReceive
}

// sleepUntil never spins, so a lost wake-up fails it.
func (n *node) sleepUntil(done func() bool) {
	n.tb.Helper()
	for !done() {
		if n.poll() {
			continue
		}
		n.NoError(n.cq.Arm(false))
		if !n.poll() {
			n.True(readable(n.channel.FD(), patience), "a wake-up was lost")
			n.events()
		}
	}
}

func TestSleepersExchangeCheckedMessages(t *testing.T) {
	const messages, largest = 2000, 128 << 10
	onBothLinks(t, func(t *testing.T, join joiner) {
		a, b := newNode(t, Options{}), newNode(t, Options{})
		qa, qb := join(a, b)
		done := make(chan struct{})
		run := func(tr *traffic) {
			tr.sleepUntil(tr.step)
			tr.NoError(tr.cq.Arm(false)) // the last ack
		}
		far := newTraffic(b, qb, messages, messages, largest)
		go func() {
			defer close(done)
			run(far)
		}()
		defer func() { <-done }()
		run(newTraffic(a, qa, messages, messages, largest))
	})
}

// Sends that are refused again and again make several queue pairs go back over every other operation.
func TestEachRequestTakesEffectOnceDespiteRefusals(t *testing.T) {
	const pairs, rounds, sendSize, readSize = 4, 16, 70 << 10, 100 << 10
	const counter, source, inbox = 0, 1 << 20, 2 << 20
	onBothLinks(t, func(t *testing.T, join joiner) {
		a, b := newNode(t, Options{}), newNode(t, Options{})
		a.attr.MaxReadsOut, b.attr.MinRNRTimer = 2, 1
		bindable, err := a.pd.Register(a.mem[:64], driver.AccessWindowBind)
		a.own(bindable, err)
		b.mem[source+readSize-1] = 42
		var want int
		for pair := range pairs {
			q, _ := join(a, b)
			w, err := a.pd.AllocWindow()
			a.own(w, err)
			for round := range rounds {
				key := driver.NextKey(w.RKey())
				wrs := []driver.SendWR{
					{Op: driver.OpRead, SGEs: a.at(source+pair*readSize, readSize), RemoteAddr: b.addr(source), RKey: b.mr.RKey()},
					{Op: driver.OpSend, SGEs: a.at(inbox, sendSize)},
					{Op: driver.OpBind, Window: w, Region: bindable, RKey: key, RemoteAddr: a.addr(0), Length: 8},
					{Op: driver.OpFetchAdd, SGEs: a.at(64, 8), RemoteAddr: b.addr(counter), RKey: b.mr.RKey(), Operand: 1},
					{Op: driver.OpLocalInvalidate, RKey: key, ID: uint64(round), Flags: driver.Signaled | driver.Fence},
				}
				a.post(q, wrs...)
				want++
			}
		}
		next := make(map[uint32]uint64)
		for range want {
			b.postRecv(inbox, sendSize)
			b.expect(inbox, driver.StatusSuccess, a)
		}
		for range want {
			wc := a.next(b)
			a.Equal(driver.WC{ID: next[wc.QP], Op: driver.WCLocalInvalidate, QP: wc.QP}, wc)
			next[wc.QP]++
		}
		b.EqualValues(want, word(b.mem[counter:]).Load())
		for pair := range pairs {
			a.EqualValues(42, a.mem[source+(pair+1)*readSize-1])
		}
	})
}

// The test binary runs itself as a peer, which finds its part in this variable.
const peerVariable = "VERBENA_SOFT_TEST_PEER"

func peerCommand(t *testing.T, part string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(self, "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), peerVariable+"="+part, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// introduce swaps addresses over a pair of pipes, connects, and waits for the peer to do the same.
func introduce(n *node, in, out *os.File) driver.QP {
	type address struct {
		GID driver.GID
		QP  uint32
	}
	q := n.newQP(driver.RC)
	var peer address
	swap := func() {
		n.NoError(binary.Write(out, binary.LittleEndian, address{n.dev.gid, q.Num()}))
		n.NoError(binary.Read(in, binary.LittleEndian, &peer))
	}
	swap()
	n.connect(q, peer.GID, peer.QP)
	swap()
	return q
}

// startPeer runs the current test in a second process, and connects to it.
func startPeer(t *testing.T, n *node, part string) (*exec.Cmd, driver.QP) {
	cmd := peerCommand(t, part)
	peerIn, out, err := os.Pipe()
	n.NoError(err)
	defer out.Close()
	in, peerOut, err := os.Pipe()
	n.NoError(err)
	defer in.Close()
	cmd.ExtraFiles, cmd.Stdout, cmd.Stderr = []*os.File{peerIn, peerOut}, t.Output(), t.Output()
	n.NoError(cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	n.NoError(peerIn.Close())
	n.NoError(peerOut.Close())
	return cmd, introduce(n, in, out)
}

func joinParent(n *node) driver.QP { return introduce(n, os.NewFile(3, "in"), os.NewFile(4, "out")) }

func TestTwoProcessesExchangeCheckedMessages(t *testing.T) {
	const largest = 48 << 10
	n := newNode(t, Options{})
	if messages, err := strconv.Atoi(os.Getenv(peerVariable)); err == nil {
		n.sleepUntil(newTraffic(n, joinParent(n), messages, messages, largest).step)
		return
	}
	messages := 10_000
	if os.Getenv("VERBENA_TEST_LONG") == "1" {
		messages = 1_000_000
	}
	peer, q := startPeer(t, n, strconv.Itoa(messages))
	n.sleepUntil(newTraffic(n, q, messages, messages, largest).step)
	n.close(q)
	n.NoError(peer.Wait())
}

func TestKilledPeerFailsRequestsAndFreesTheLink(t *testing.T) {
	n := newNode(t, Options{})
	if os.Getenv(peerVariable) != "" {
		n.post(joinParent(n), text(1, "last words"))
		n.NoError(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
	n.postRecv(0, 64)
	before := holdings(t)
	peer, q := startPeer(t, n, "victim")
	n.post(q, text(2, "unanswered"))
	n.ErrorContains(peer.Wait(), "killed")
	n.sleepUntil(func() bool { return len(n.polled) == 2 })
	n.expectText("last words")
	n.expect(2, driver.StatusRetriesExceeded)
	settle(n)
	n.Equal(before, holdings(t))
}
