package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/channel"
)

// A grant starts with a counter. The client asks for one by its size, works on it, and says what it
// should then hold. The server checks that, and revokes it.
const counterSize = 8

func serveGrant(c *channel.Conn) error {
	size, err := recvJSON[int](c)
	if err != nil {
		return err
	}
	b, err := c.Alloc(context.Background(), size)
	if err != nil {
		return err
	}
	defer b.Release()
	fill(b.Bytes(), size)
	grant, err := c.Grant(context.Background(), b, channel.AllowRead|channel.AllowWrite|channel.AllowAtomic)
	if err != nil {
		return err
	}
	if err := sendJSON(c, grant.Token()); err != nil {
		return err
	}
	want, err := recvJSON[checksum](c)
	if err != nil {
		return err
	}
	return errors.Join(want.verify(checksumOf(nil, b.Bytes())), grant.Revoke())
}

func (s *session) useGrants() error {
	return s.converse(true, func(c *channel.Conn) error {
		err := s.useGrant(c)
		for err == nil && s.goesOn() {
			err = s.useGrant(c)
		}
		return err
	})
}

func (s *session) useGrant(c *channel.Conn) error {
	// Soft-RoCE pins each grant by itself, which has to fit an ordinary user's limit.
	model := make([]byte, counterSize+min(s.size(), 1<<20))
	fill(model, len(model))
	if err := sendJSON(c, len(model)); err != nil {
		return err
	}
	token, err := recvJSON[[]byte](c)
	if err != nil {
		return err
	}
	remote, err := c.OpenGrant(context.Background(), token)
	for n := 1 + s.random.IntN(8); n > 0 && err == nil; n-- {
		from := s.random.IntN(len(model))
		to := from + s.random.IntN(len(model)-from+1)
		s.pace(to - from)
		switch s.random.IntN(4) {
		case 0:
			err = s.add(c, remote, model)
		case 1:
			if err = s.moveBlocks(c, remote, model, n == 1); n == 1 {
				return err
			}
		default:
			err = s.transfer(c, remote.Slice(from, to), model[from:to])
		}
	}
	if err != nil {
		return err
	}
	return sendJSON(c, checksumOf(nil, model))
}

func (s *session) add(c *channel.Conn, remote channel.Remote, model []byte) error {
	delta, want := s.random.Uint64(), binary.NativeEndian.Uint64(model)
	binary.NativeEndian.PutUint64(model, want+delta)
	op := pick(s.random, channel.FetchAddOp(remote, delta), channel.CompareSwapOp(remote, want, want+delta))
	futures, err := c.Post(context.Background(), nil, op)
	if err != nil {
		return err
	}
	result, err := futures[0].Wait(context.Background())
	if errors.Is(err, channel.ErrOutcomeUnknown) {
		return settle(c, remote, model, want)
	} else if err != nil {
		return err
	}
	if result.Value != want {
		return fmt.Errorf("%w: an atomic operation found %#x, want %#x", errCorrupt, result.Value, want)
	}
	s.progress(counts{OneSided: 1, Bytes: counterSize})
	return nil
}

// settle finds out whether an atomic operation has taken the counter from before to what the model has.
func settle(c *channel.Conn, remote channel.Remote, model []byte, before uint64) error {
	for {
		future, err := c.FetchAdd(context.Background(), remote, 0)
		if err != nil {
			return err
		}
		switch result, err := future.Wait(context.Background()); {
		case errors.Is(err, channel.ErrOutcomeUnknown):
		case err != nil:
			return err
		case result.Value != before && result.Value != binary.NativeEndian.Uint64(model):
			return fmt.Errorf("%w: an atomic operation with an unknown outcome took %#x to %#x", errCorrupt, before, result.Value)
		default:
			binary.NativeEndian.PutUint64(model, result.Value)
			return nil
		}
	}
}

// transfer reads or writes a range. It may walk away from the operation, and release its memory.
func (s *session) transfer(c *channel.Conn, remote channel.Remote, model []byte) error {
	local, err := c.Alloc(context.Background(), len(model))
	if err != nil {
		return err
	}
	defer local.Release()
	post := c.ReadRemote
	if s.random.IntN(2) == 0 {
		fill(model, s.random.Int())
		copy(local.Bytes(), model)
		post = c.WriteRemote
	}
	future, err := post(context.Background(), local, remote)
	if err != nil {
		return err
	}
	cancelled, err := s.impatiently(s.random, func(ctx context.Context) error {
		_, err := future.Wait(ctx)
		return err
	})
	if cancelled {
		future.Discard()
		return nil
	} else if err != nil {
		return err
	}
	s.progress(counts{OneSided: 1, Bytes: int64(len(model))})
	return checksumOf(nil, model).verify(checksumOf(nil, local.Bytes()))
}
