//go:build linux

package faulttest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// The layout of a mix's arena and of its local buffer. The arena starts with a counter.
const (
	scratchAt, scratchSize = 4096, 40_000 // three of them
	weightsAt, weightsSize = 128 << 10, 64 << 10
	pagesAt, pageSize      = 256 << 10, 20 << 10
	pageCount              = 48
	arenaSize              = pagesAt + pageCount*pageSize

	// The read-only grant has this many pieces of weightsSize, whose seeds are their indices.
	weightPieces = 4
)

// loads has one round of each kind of one-sided traffic.
var loads = map[string]func(m *mix, round int) error{
	"ordered operations": (*mix).overwriteAndRead,
	"block lists":        (*mix).tradePages,
	"read-only grant":    (*mix).readWeights,
	"atomics":            (*mix).increment,
}

func (m *mix) wait(future cq.Future, err error) (cq.Completion, error) {
	if err != nil {
		return cq.Completion{}, err
	}
	result, err := future.Wait(m.ctx)
	if err != nil && errors.Is(err, m.ctx.Err()) {
		future.Discard()
	}
	return result, err
}

func expect(data []byte, seed int, what string) error {
	if !noise.Matches(data, seed) {
		return fmt.Errorf("%w in %s", errWrongBytes, what)
	}
	return nil
}

// overwriteAndRead posts two writes and a read of one range together. The read must find the second.
func (m *mix) overwriteAndRead(round int) error {
	const first, second, back = scratchAt, scratchAt + scratchSize, scratchAt + 2*scratchSize
	a, b, c := m.local.Slice(first, second), m.local.Slice(second, back), m.local.Slice(back, back+scratchSize)
	defer a.Release()
	defer b.Release()
	defer c.Release()
	noise.Fill(a.Bytes(), 2*round)
	noise.Fill(b.Bytes(), 2*round+1)
	target := m.remote.Slice(first, second)
	futures, err := m.c.Post(m.ctx, nil, channel.WriteOp(a, target), channel.WriteOp(b, target), channel.ReadOp(c, target))
	for _, future := range futures {
		_, failure := m.wait(future, nil)
		err = errors.Join(err, failure)
	}
	if err != nil {
		return err
	}
	return expect(c.Bytes(), 2*round+1, "a read after two writes")
}

func page(memory []byte, i int) []byte { return memory[pagesAt+i*pageSize:][:pageSize] }

// tradePages scatters pages over the peer's arena. At the notice the peer checks them and puts others there,
// which a byte that landed late would spoil. Those are then read back.
func (m *mix) tradePages(round int) error {
	seed, places := 2*pageCount*round, rand.New(rand.NewPCG(uint64(round), 0)).Perm(pageCount)
	var list channel.BlockList
	for i, place := range places {
		noise.Fill(page(m.local.Bytes(), i), seed+place)
		list.Add(pagesAt+i*pageSize, pagesAt+place*pageSize, pageSize)
	}
	transfer, err := m.c.WriteBlocks(m.ctx, m.local, m.remote, &list, sentence(wordWritten, seed))
	if _, err := m.wait(transfer.Future, err); err != nil {
		return err
	}
	select {
	case answered := <-m.reused:
		if answered != seed {
			return fmt.Errorf("the peer answered notice %d, where %d was due", answered, seed)
		}
	case <-m.ctx.Done():
		return context.Cause(m.ctx)
	}
	transfer, err = m.c.ReadBlocks(m.ctx, m.local, m.remote, &list, nil)
	_, err = m.wait(transfer.Future, err)
	for i := 0; i < pageCount && err == nil; i++ {
		err = expect(page(m.local.Bytes(), i), seed+pageCount+places[i], "a page that the peer had reused")
	}
	return err
}

func (m *mix) reusePages(seed int) error {
	for i := range pageCount {
		if err := expect(page(m.arena.Bytes(), i), seed+i, "a page whose notice has come"); err != nil {
			return err
		}
		noise.Fill(page(m.arena.Bytes(), i), seed+pageCount+i)
	}
	return nil
}

func (m *mix) readWeights(round int) error {
	piece, into := round%weightPieces, m.local.Slice(weightsAt, weightsAt+weightsSize)
	defer into.Release()
	if _, err := m.wait(m.c.ReadRemote(m.ctx, into, m.readOnly.Slice(piece*weightsSize, (piece+1)*weightsSize))); err != nil {
		return err
	}
	return expect(into.Bytes(), piece, "the read-only grant")
}

// increment adds 1 to the peer's counter until it learns an outcome. Each addition before that one has counted
// once or not at all.
func (m *mix) increment(int) error {
	for unknown := uint64(0); ; unknown++ {
		result, err := m.wait(m.c.FetchAdd(m.ctx, m.remote.Slice(0, 8), 1))
		switch {
		case errors.Is(err, channel.ErrOutcomeUnknown):
			continue
		case err != nil:
			return err
		case result.Value < m.counter || result.Value > m.counter+unknown:
			return fmt.Errorf("the counter went from %d to %d, with %d unknown outcomes between", m.counter, result.Value, unknown)
		}
		m.counter, m.uncertain = result.Value+1, m.uncertain+unknown
		return nil
	}
}

// echoBytes is a round of traffic on a stream to an echo server.
func echoBytes(stream net.Conn, round int) error {
	const size = 100_000
	written := async(func() error {
		_, err := stream.Write(noise.Bytes(round, size))
		return err
	})
	back := make([]byte, size)
	_, err := io.ReadFull(stream, back)
	if err = errors.Join(err, <-written); err != nil {
		return err
	}
	return expect(back, round, "a stream")
}
