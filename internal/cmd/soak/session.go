package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"
)

// A session is the dialling side of one connection. Its random belongs to the goroutine that sends.
type session struct {
	*worker
	random   *rand.Rand
	peer     peer
	conn     railed
	end      time.Time
	watchdog *time.Timer
}

// runSession uses one connection. A lasting one stays until the next pause.
func (w *worker) runSession(random *rand.Rand, lasting bool) {
	s := &session{worker: w, random: random, peer: pick(random, *w.peers.Load()...)}
	s.end = time.Now().Add(pick(random, 0, 0, 10*time.Millisecond, 100*time.Millisecond, 500*time.Millisecond))
	if lasting {
		s.end = s.end.Add(w.Duration)
	}
	s.watchdog = time.AfterFunc(w.Stall, func() {
		w.die(withStacks(fmt.Errorf("a connection to process %d made no progress for %v", s.peer.Worker, w.Stall)))
	})
	defer s.watchdog.Stop()
	w.pace(0)
	err := pick(random, s.tradeMessages, s.tradeMessages, s.useGrants, s.tradeBytes, s.tradeCalls)()
	w.nics.forget(s.conn)
	if w.judge(s.peer.Worker, err); err != nil {
		time.Sleep(10 * time.Millisecond) // until the supervisor names the peer's successor
	}
}

func (s *session) goesOn() bool { return s.running.Load() && time.Now().Before(s.end) }

func (s *session) progress(more counts) {
	s.watchdog.Reset(s.Stall)
	s.count(more)
}

// size is mostly small, with every boundary between the ways that a message travels, and up to 8 MiB.
func (s *session) size() int {
	switch n := s.random.IntN(1000); {
	case n < 2:
		return s.random.IntN(8 << 20)
	case n < 40:
		return s.random.IntN(1 << 19)
	case n < 100:
		return pick(s.random, 1, 256, 4096, 16<<10, 64<<10, 256<<10) + s.random.IntN(3) - 1
	}
	return s.random.IntN(1 << s.random.IntN(16))
}

// impatiently calls try, now and then with a context that ends early, and reports whether it did.
func (s *session) impatiently(random *rand.Rand, try func(context.Context) error) (cancelled bool, err error) {
	if random.IntN(16) != 0 {
		return false, try(context.Background())
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(random.IntN(1<<random.IntN(22))))
	defer cancel()
	if err = try(ctx); errors.Is(err, context.DeadlineExceeded) {
		s.count(counts{Cancellations: 1})
		return true, nil
	}
	return false, err
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func fork(random *rand.Rand) *rand.Rand { return rand.New(rand.NewPCG(random.Uint64(), 0)) }

// noise is what all data is cut from. Its length is no multiple of a page or a frame.
var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 1<<20+13)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
})

// fill writes the endless repetition of noise, from an offset in it.
func fill(data []byte, offset int) {
	for from := offset % len(noise()); len(data) > 0; from = 0 {
		data = data[copy(data, noise()[from:]):]
	}
}
