//go:build linux

package channel

import (
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// A deviceSpy notes what an endpoint gives its devices, real or soft. The zero value is ready.
type deviceSpy struct {
	mu       sync.Mutex
	posts    map[post]bool
	binds    map[bind]bool
	keys     map[uint64]uint32              // of regions, by address
	regions  [][]byte                       // oldest first
	rewrites map[uint32]func([]byte) []byte // by queue pair number
}

type post struct {
	op   driver.Op // OpRecv, or OpSend for all of a send queue
	addr uint64
}

type bind struct {
	window driver.Window
	key    uint32
}

// in returns config with the spy in it.
func (s *deviceSpy) in(config Config) Config {
	s.posts, s.binds, s.keys, s.rewrites = map[post]bool{}, map[bind]bool{}, map[uint64]uint32{}, map[uint32]func([]byte) []byte{}
	hooks.Of(&config).WrapPD = func(pd driver.PD) driver.PD { return watchedPD{pd, s} }
	return config
}

// takePost reports whether memory at addr was posted since it was last asked about.
func (s *deviceSpy) takePost(op driver.Op, addr uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer delete(s.posts, post{op, addr})
	return s.posts[post{op, addr}]
}

// distinctBinds counts the pairs of a memory window and a key that were bound.
func (s *deviceSpy) distinctBinds() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.binds)
}

// keyOf is the remote key of the region that starts where memory does.
func (s *deviceSpy) keyOf(t *testing.T, memory []byte) uint32 {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	require.Contains(t, s.keys, mem.Addr(memory))
	return s.keys[mem.Addr(memory)]
}

// rewriteNext replaces the bytes of a queue pair's next frame, which must be short, with no more of them.
func (s *deviceSpy) rewriteNext(qp uint32, rewrite func([]byte) []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rewrites[qp] = rewrite
}

func (s *deviceSpy) bytesOf(sge driver.SGE) []byte {
	for _, region := range slices.Backward(s.regions) {
		if offset := sge.Addr - mem.Addr(region); offset < uint64(len(region)) {
			return region[offset:][:sge.Length]
		}
	}
	panic("the request's memory was never registered")
}

type (
	watchedPD struct {
		driver.PD
		spy *deviceSpy
	}
	watchedSRQ struct {
		driver.SRQ
		spy *deviceSpy
	}
	watchedQP struct {
		driver.QP
		spy *deviceSpy
	}
)

func (pd watchedPD) Register(memory []byte, access driver.Access) (driver.MR, error) {
	region, err := pd.PD.Register(memory, access)
	if err == nil {
		pd.spy.mu.Lock()
		defer pd.spy.mu.Unlock()
		pd.spy.keys[mem.Addr(memory)] = region.RKey()
		pd.spy.regions = append(pd.spy.regions, memory)
	}
	return region, err
}

func (pd watchedPD) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	srq, err := pd.PD.CreateSRQ(config)
	return watchedSRQ{srq, pd.spy}, err
}

func (pd watchedPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	if srq, ok := config.SRQ.(watchedSRQ); ok {
		config.SRQ = srq.SRQ
	}
	qp, err := pd.PD.CreateQP(config)
	return watchedQP{qp, pd.spy}, err
}

func (s *deviceSpy) noteReceives(wrs []driver.RecvWR) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, wr := range wrs {
		s.posts[post{driver.OpRecv, wr.SGEs[0].Addr}] = true
	}
}

func (q watchedSRQ) PostRecv(wrs []driver.RecvWR) (int, error) {
	q.spy.noteReceives(wrs)
	return q.SRQ.PostRecv(wrs)
}

func (q watchedQP) PostRecv(wrs []driver.RecvWR) (int, error) {
	q.spy.noteReceives(wrs)
	return q.QP.PostRecv(wrs)
}

func (q watchedQP) PostSend(wrs []driver.SendWR) (int, error) {
	s := q.spy
	wrs = slices.Clone(wrs)
	s.mu.Lock()
	for i, wr := range wrs {
		for _, sge := range wr.SGEs {
			s.posts[post{driver.OpSend, sge.Addr}] = true
		}
		if wr.Op == driver.OpBind {
			s.binds[bind{wr.Window, wr.RKey}] = true
		}
		if rewrite := s.rewrites[q.Num()]; rewrite != nil && wr.Op == driver.OpSend {
			if wr.Flags&driver.Inline != 0 {
				wrs[i].Data = rewrite(wr.Data)
			} else {
				staged, sge := s.bytesOf(wr.SGEs[0]), wr.SGEs[0]
				sge.Length = uint32(copy(staged, rewrite(staged)))
				wrs[i].SGEs = []driver.SGE{sge}
			}
			delete(s.rewrites, q.Num())
		}
	}
	s.mu.Unlock()
	return q.QP.PostSend(wrs)
}
