//go:build linux

package faulttest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// A recipe says what both ends of a mix do.
type recipe struct {
	Sizes []int    // of the messages, if there are any
	Loads []string // keys of loads
}

// These begin the messages of a mix that are not noise. A number follows.
const (
	wordWritten = "pages written " // the notice of a block list, with its seed
	wordReused  = "pages reused "  // the answer
	wordDone    = "done "          // with the count of messages
)

// A mix is one end of a connection on which both ends run checked traffic, each kind in a loop of its own.
// A failure at either end aborts the connection.
type mix struct {
	recipe
	c    *channel.Conn
	ctx  context.Context // its cause is the first failure
	fail context.CancelCauseFunc

	arena, local       buffer.Buffer // the first is granted to the peer
	remote, readOnly   channel.Remote
	written, reused    chan int
	peerDone           chan struct{}
	loops, attendants  sync.WaitGroup
	stopping           atomic.Bool
	sent               int
	counter, uncertain uint64 // the least that the peer's counter holds, and the additions that had no outcome

	progress signal
	mu       sync.Mutex
	rounds   map[string]int
}

// newMix trades grants with the peer's mix. The caller must call close, even after an error.
func newMix(ctx context.Context, c *channel.Conn, r recipe, readOnly buffer.Buffer) (m *mix, err error) {
	m = &mix{
		recipe: r, c: c, written: make(chan int, 1), reused: make(chan int, 1), peerDone: make(chan struct{}),
		progress: newSignal(), rounds: map[string]int{},
	}
	m.ctx, m.fail = context.WithCancelCause(ctx)
	for _, b := range []*buffer.Buffer{&m.arena, &m.local} {
		if *b, err = c.Alloc(ctx, arenaSize); err != nil {
			return m, err
		}
		clear(b.Bytes()[:scratchAt])
	}
	if m.remote, err = m.trade(m.arena, channel.AllowRead|channel.AllowWrite|channel.AllowAtomic); err == nil {
		m.readOnly, err = m.trade(readOnly, channel.AllowRead)
	}
	return m, err
}

func (m *mix) trade(b buffer.Buffer, rights channel.Rights) (channel.Remote, error) {
	grant, err := m.c.Grant(m.ctx, b, rights)
	if err != nil {
		return channel.Remote{}, err
	}
	if err := m.c.SendBytes(m.ctx, grant.Token()); err != nil {
		return channel.Remote{}, err
	}
	token, err := m.c.Recv(m.ctx)
	if err != nil {
		return channel.Remote{}, err
	}
	defer token.Release()
	return m.c.OpenGrant(m.ctx, token.Bytes())
}

func (m *mix) start() {
	m.attendants.Go(func() { m.report("receiving", m.receive()) })
	m.attendants.Go(func() { m.report("answering", m.answer()) })
	for _, name := range m.Loads {
		m.repeat(name, func(round int) error { return loads[name](m, round) })
	}
	if len(m.Sizes) > 0 {
		m.count("received messages", 0)
		m.repeat("sent messages", func(int) error {
			for _, size := range m.Sizes {
				if err := send(m.ctx, m.c, m.sent, size); err != nil {
					return err
				}
				m.sent++
			}
			return nil
		})
	}
}

// repeat runs a load until finish.
func (m *mix) repeat(name string, load func(round int) error) {
	m.count(name, 0)
	m.loops.Go(func() {
		for round := 0; !m.stopping.Load() && m.ctx.Err() == nil; round++ {
			if err := load(round); err != nil {
				m.report(fmt.Sprintf("%s, round %d", name, round), err)
				return
			}
			m.count(name, 1)
		}
	})
}

func (m *mix) count(name string, rounds int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.rounds[name] += rounds
	m.progress.raise()
}

func (m *mix) report(what string, err error) {
	if err != nil {
		m.fail(fmt.Errorf("%s: %w", what, err))
		m.c.Abort()
		m.progress.raise()
	}
}

func (m *mix) say(word string, n int) error { return m.c.SendBytes(m.ctx, sentence(word, n)) }

func sentence(word string, n int) []byte { return strconv.AppendInt([]byte(word), int64(n), 10) }

func parse(message []byte) (word string, n int) {
	for _, word := range []string{wordWritten, wordReused, wordDone} {
		if rest, ok := bytes.CutPrefix(message, []byte(word)); ok {
			if n, err := strconv.Atoi(string(rest)); err == nil {
				return word, n
			}
		}
	}
	return "", 0
}

// receive runs until the connection ends, which is a failure unless both ends are done.
func (m *mix) receive() error {
	for received := 0; ; {
		message, err := m.c.Recv(m.ctx)
		if err != nil {
			if m.stopping.Load() && closed(m.peerDone) {
				return nil
			}
			return err
		}
		switch word, n := parse(message.Bytes()); {
		case word == wordWritten:
			err = errors.Join(m.reusePages(n), pass(m.written, n))
		case word == wordReused:
			err = pass(m.reused, n)
		case word == wordDone && n == received && !closed(m.peerDone):
			close(m.peerDone)
		case len(m.Sizes) == 0 || message.Len() != m.Sizes[received%len(m.Sizes)] || !noise.Matches(message.Bytes(), received):
			err = fmt.Errorf("%w: %d of them, starting %.20q, where message %d was due", errWrongBytes, message.Len(), message.Bytes(), received)
		default:
			if received++; received%len(m.Sizes) == 0 {
				m.count("received messages", 1)
			}
		}
		if message.Release(); err != nil {
			return err
		}
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// pass hands on a notice or its answer, of which only one can be outstanding.
func pass(to chan<- int, seed int) error {
	select {
	case to <- seed:
		return nil
	default:
		return fmt.Errorf("a word about pages %d came out of turn", seed)
	}
}

// answer sends for receive, which must not wait for credit: the peer's might be doing so too.
func (m *mix) answer() error {
	for {
		select {
		case seed := <-m.written:
			if err := m.say(wordReused, seed); err != nil {
				return err
			}
		case <-m.peerDone:
			return nil
		case <-m.ctx.Done():
			return nil
		}
	}
}

func (m *mix) tally() map[string]int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.rounds)
}

// advance waits until every kind of traffic has ended this many more rounds.
func (m *mix) advance(t *testing.T, rounds int) {
	t.Helper()
	before := m.tally()
	m.progress.await(t, fmt.Sprint("all traffic has gone on from ", before), func() bool {
		require.NoError(t, context.Cause(m.ctx))
		for name, n := range m.tally() {
			if n < before[name]+rounds {
				return false
			}
		}
		return true
	})
}

func (m *mix) awaitPeer() error {
	select {
	case <-m.peerDone:
	case <-m.ctx.Done():
	}
	return context.Cause(m.ctx)
}

// finish ends this end's loops, and waits until every message of the peer's has come.
func (m *mix) finish() error {
	m.stopping.Store(true)
	m.loops.Wait()
	m.report("finishing", m.say(wordDone, m.sent))
	return m.awaitPeer()
}

func (m *mix) close() error {
	err := m.c.Close()
	m.fail(nil)
	m.loops.Wait()
	m.attendants.Wait()
	m.arena.Release()
	m.local.Release()
	return err
}
