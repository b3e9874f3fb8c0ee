package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// A hello opens a connection of messages.
type hello struct {
	Worker int
	Grants bool
}

func sendJSON[T any](c *channel.Conn, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return c.SendBytes(context.Background(), data)
}

func recvJSON[T any](c *channel.Conn) (value T, err error) {
	m, err := c.Recv(context.Background())
	if err != nil {
		return value, err
	}
	defer m.Release()
	if err := json.Unmarshal(m.Bytes(), &value); err != nil {
		return value, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	return value, nil
}

// converse runs talk on a new connection, and closes it.
func (s *session) converse(grants bool, talk func(*channel.Conn) error) error {
	c, err := dial(s, func() (*channel.Conn, error) { return s.ep.Dial(context.Background(), s.peer.Messages) })
	if err != nil {
		return err
	}
	if err = sendJSON(c, hello{s.Worker, grants}); err == nil {
		err = talk(c)
	}
	return errors.Join(err, c.Close())
}

func serveMessages(c *channel.Conn) (peer int, err error) {
	h, err := recvJSON[hello](c)
	for err == nil {
		if h.Grants {
			err = serveGrant(c)
		} else {
			err = echo(c)
		}
	}
	return h.Worker, err
}

func echo(c *channel.Conn) error {
	m, err := c.Recv(context.Background())
	if err != nil {
		return err
	}
	var header [channel.MaxHeaderSize]byte
	return c.SendMessage(context.Background(), header[:copy(header[:], m.Header())], m)
}

// tradeMessages checks that exactly the messages that were accepted come back.
func (s *session) tradeMessages() error {
	return s.converse(false, func(c *channel.Conn) error {
		books, checked, random := new(ledger), make(chan error, 1), fork(s.random)
		go func() {
			err := s.receiveEchoes(c, random, books)
			if err != nil {
				_ = c.Close() // which stops the sender; converse gets the result
			}
			checked <- err
		}()
		err := s.sendSome(c, books)
		for err == nil && s.goesOn() {
			err = s.sendSome(c, books)
		}
		abrupt := err != nil || s.random.IntN(4) == 0
		if abrupt {
			err = errors.Join(err, c.Close())
		} else {
			err = c.CloseWrite()
		}
		recvErr := <-checked
		if abrupt && errors.Is(recvErr, net.ErrClosed) {
			return errors.Join(err, books.balance(false))
		}
		return errors.Join(err, recvErr, books.balance(recvErr == nil && !abrupt))
	})
}

func (s *session) sendSome(c *channel.Conn, books *ledger) error {
	const whole, copied, inParts, batch = 0, 1, 2, 3
	form, count := s.random.IntN(4), 1
	var header []byte
	switch form {
	case inParts:
		header = make([]byte, s.random.IntN(channel.MaxHeaderSize+1))
		fill(header, s.random.Int())
	case batch:
		count += s.random.IntN(32)
	}
	buffers, sums := make([]buffer.Buffer, count), make([]checksum, count)
	for i := range buffers {
		size := s.size()
		s.pace(size)
		b, err := c.Alloc(context.Background(), size)
		if err != nil {
			release(buffers[:i])
			return err
		}
		fill(b.Bytes(), s.random.Int())
		buffers[i], sums[i] = b, checksumOf(header, b.Bytes())
	}

	sent := 0
	_, err := s.impatiently(s.random, func(ctx context.Context) (err error) {
		switch b := buffers[0]; form {
		case whole:
			err = c.Send(ctx, b)
		case copied:
			defer b.Release()
			err = c.SendBytes(ctx, b.Bytes())
		case inParts:
			defer b.Release()
			cut := s.random.IntN(b.Len() + 1)
			err = c.SendMessage(ctx, header, b.Slice(0, cut), b.Slice(cut, b.Len()))
		case batch:
			sent, err = c.SendBatch(ctx, buffers)
		}
		if err == nil {
			sent = count
		}
		return err
	})
	return errors.Join(err, books.enter(sums[:sent], nil))
}

func release(buffers []buffer.Buffer) {
	for _, b := range buffers {
		b.Release()
	}
}

func (s *session) receiveEchoes(c *channel.Conn, random *rand.Rand, books *ledger) error {
	var batch [8]buffer.Buffer
	for {
		n := 0
		_, err := s.impatiently(random, func(ctx context.Context) (err error) {
			n, err = c.RecvBatch(ctx, batch[:1+random.IntN(len(batch))])
			return err
		})
		for _, m := range batch[:n] {
			err = cmp.Or(err, books.enter(nil, []checksum{checksumOf(m.Header(), m.Bytes())}))
			s.progress(counts{Messages: 1, Bytes: int64(m.Len())})
			m.Release()
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
