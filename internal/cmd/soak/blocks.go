package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// A block pairs a range of a local buffer with one of a grant.
type block struct{ local, remote, size int }

// scatter chooses ranges of a grant that do not overlap, and packs them locally in another order.
func (s *session) scatter(grantSize int) (blocks []block, list *channel.BlockList, total int) {
	longest := 1 + grantSize>>s.random.IntN(10)
	for at := 0; at < grantSize; {
		size := min(1+s.random.IntN(longest), grantSize-at)
		if s.random.IntN(4) != 0 {
			blocks = append(blocks, block{remote: at, size: size})
		}
		at += size
	}
	s.random.Shuffle(len(blocks), func(i, j int) { blocks[i], blocks[j] = blocks[j], blocks[i] })
	list = new(channel.BlockList)
	for i := range blocks {
		b := &blocks[i]
		b.local, total = total, total+b.size
		list.Add(b.local, b.remote, b.size)
	}
	return blocks, list, total
}

// moveBlocks reads or writes a block list. If it is the last use of the grant, its notice tells the server what
// the grant should hold.
func (s *session) moveBlocks(c *channel.Conn, remote channel.Remote, model []byte, last bool) error {
	// Blocks have no order beside the operations that transfer has walked away from, but this one has.
	if err := s.add(c, remote, model); err != nil {
		return err
	}
	blocks, list, total := s.scatter(len(model))
	s.pace(total)
	local, err := c.Alloc(context.Background(), total)
	if err != nil {
		return err
	}
	defer local.Release()
	writes, start := s.random.IntN(2) == 0, c.ReadBlocks
	if writes {
		start = c.WriteBlocks
	}
	if s.random.IntN(4) == 0 {
		if err := s.cancelBlocks(local, func() (channel.Transfer, error) { return start(context.Background(), local, remote, list, nil) }); err != nil {
			return err
		}
	}

	fill(local.Bytes(), s.random.Int())
	for i := 0; writes && i < len(blocks); i++ {
		copy(model[blocks[i].remote:], local.Bytes()[blocks[i].local:][:blocks[i].size])
	}
	var notice []byte
	if last {
		if notice, err = json.Marshal(checksumOf(nil, model)); err != nil {
			return err
		}
	}
	transfer, err := start(context.Background(), local, remote, list, notice)
	if err != nil {
		return err
	}
	if _, err := transfer.Wait(context.Background()); err != nil {
		return err
	}
	s.progress(counts{BlockLists: 1, Bytes: int64(total)})
	for _, b := range blocks {
		if err := checksumOf(nil, model[b.remote:][:b.size]).verify(checksumOf(nil, local.Bytes()[b.local:][:b.size])); err != nil {
			return err
		}
	}
	return nil
}

// cancelBlocks starts a transfer and cancels it. A byte that landed later would spoil the next one.
func (s *session) cancelBlocks(local buffer.Buffer, start func() (channel.Transfer, error)) error {
	fill(local.Bytes(), s.random.Int())
	transfer, err := start()
	if err != nil {
		return err
	}
	cancelErr := transfer.Cancel(context.Background())
	if _, err = transfer.Wait(context.Background()); errors.Is(err, context.Canceled) {
		s.count(counts{Cancellations: 1})
		err = nil
	}
	return errors.Join(cancelErr, err)
}
