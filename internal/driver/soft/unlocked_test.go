//go:build linux

package soft

import (
	"bytes"
	"runtime"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const lentBytes = 2 * copyBytes // so that the write reads the user's own memory

// beginPost does the part of PostSend that comes before its unlocked write.
func (p *rawPeer) beginPost() *socketWire {
	copy(p.mem, bytes.Repeat([]byte("a"), lentBytes))
	wrs := []driver.SendWR{{ID: 1, Op: driver.OpSend, Flags: driver.Signaled, SGEs: p.at(0, lentBytes)}}
	q := p.qp.(*qp)
	p.dev.mu.Lock()
	_, err := q.enqueueAll(wrs)
	w := q.sendPosted(wrs)
	w.unlockForWrite()
	p.NoError(err)
	return w
}

func someoneAwaitsAWrite() bool {
	stacks := make([]byte, 1<<20)
	stacks = stacks[:runtime.Stack(stacks, true)]
	return bytes.Contains(stacks, []byte("finishWrite")) || bytes.Contains(stacks, []byte("WaitGroup).Wait"))
}

func TestNothingOvertakesAnUnlockedWrite(t *testing.T) {
	modify := func(state driver.QPState) func(*rawPeer) error {
		return func(p *rawPeer) error { return p.qp.Modify(driver.QPAttr{State: state}, driver.AttrState) }
	}
	for name, overtake := range map[string]func(*rawPeer) error{
		"flush":        modify(driver.StateError),
		"reset":        modify(driver.StateReset),
		"closed link":  func(p *rawPeer) error { return p.stream.Close() },
		"deregistered": func(p *rawPeer) error { p.close(p.mr); return nil },
		"next post": func(p *rawPeer) error {
			_, err := p.qp.PostSend([]driver.SendWR{text(2, "later")})
			return err
		},
		"reply": func(p *rawPeer) error {
			p.write(sendFrame(p.qp.Num(), 0, nil)) // is refused, for want of a receive
			p.events()
			return nil
		},
		"early ack": func(p *rawPeer) error {
			p.write(frame(header{kind: kindAck, flags: flagReliable | flagHasAck, dest: p.qp.Num(), source: rawQP, ack: 1}, nil))
			p.expect(1, driver.StatusSuccess)
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := newNode(t, Options{NoListen: true}).newRawPeer()
			w := p.beginPost()
			var overtook atomic.Bool
			result := make(chan error)
			go func() {
				err := overtake(p)
				overtook.Store(true)
				result <- err
			}()
			for !overtook.Load() && !someoneAwaitsAWrite() {
				runtime.Gosched()
			}
			early := overtook.Load()
			w.writeUnlocked()
			p.NoError(<-result)
			p.False(early)

			got := make([]byte, prefixSize+shortHeader+lentBytes)
			_, err := unix.Read(p.fd, got)
			p.NoError(err)
			p.Equal(p.mem[:lentBytes], got[prefixSize+shortHeader:])
		})
	}
}

func TestOtherStreamsGoOnDuringAnUnlockedWrite(t *testing.T) {
	a, b, q, _ := newPair(t, joinByStream)
	w := a.newRawPeer().beginPost()
	defer w.writeUnlocked()
	b.postRecv(0, 64)
	a.post(q, text(2, "hello"))
	b.expectText("hello", a)
}

func TestUnlockedWriteKeepsWhatFindsNoRoom(t *testing.T) {
	p := newNode(t, Options{NoListen: true}).newRawPeer()
	w, want := p.beginPost(), prefixSize+shortHeader+lentBytes
	for n := 0; n >= 0; n, _ = unix.Write(w.fd, make([]byte, 4096)) {
		want += n
	}
	w.writeUnlocked()
	clear(p.mem[:lentBytes])

	var got []byte
	part := make([]byte, 4096)
	until(func() bool {
		n, _ := unix.Read(p.fd, part)
		got = append(got, part[:max(n, 0)]...)
		return len(got) == want
	}, p.node)
	p.Equal(lentBytes, len(got)-len(bytes.TrimRight(got, "a")))
}

func TestUnlockedWriteThatFailsEndsTheStream(t *testing.T) {
	p := newNode(t, Options{NoListen: true}).newRawPeer()
	w := p.beginPost()
	p.NoError(unix.Shutdown(p.fd, unix.SHUT_RD))
	w.writeUnlocked()
	p.expect(1, driver.StatusFlushed)
	p.ErrorIs(p.stream.Err(), unix.EPIPE)
}
