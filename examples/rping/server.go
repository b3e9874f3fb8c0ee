package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/qp"
)

func listen(ctx context.Context, m *cm.Manager, o options) error {
	listener, err := m.Listen(ctx, o.address)
	if err != nil {
		return err
	}
	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		c, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		if !o.persist {
			return errors.Join(listener.Close(), serve(ctx, c, o))
		}
		clients.Go(func() {
			if err := serve(ctx, c, o); err != nil && ctx.Err() == nil {
				log.Printf("rping: %v: %v", c.RemoteAddr(), err)
			}
		})
	}
}

// serve echoes pings until the client disconnects.
func serve(ctx context.Context, c *cm.Conn, o options) error {
	l, err := newLink(c, o.size, buffer.Local)
	if err != nil {
		return err
	}
	defer l.close()
	for err = l.Accept(ctx, nil); err == nil; {
		var length int
		if length, err = l.transfer(ctx, (*qp.QP).Read, 0); err == nil {
			data := text(l.data.Bytes()[:length])
			o.verbose.Printf("server ping data: %s", data)
			_, err = l.transfer(ctx, (*qp.QP).Write, min(len(data)+1, length))
		}
	}
	if errors.Is(l.Err(), cm.ErrDisconnected) {
		return nil
	}
	return err
}

type operation func(*qp.QP, buffer.Buffer, buffer.Remote, ...qp.Option) (cq.Future, error)

// transfer waits for a notice, reads or writes length bytes of the memory that it describes (all,
// if length is 0), and tells the client. It returns the number of bytes.
func (l *link) transfer(ctx context.Context, op operation, length int) (int, error) {
	n, err := l.receive(ctx)
	if err != nil {
		return 0, err
	}
	if int64(n.Length) > int64(l.data.Len()) {
		return 0, fmt.Errorf("the client's pings have %d bytes, and -S allows %d", n.Length, l.data.Len())
	}
	if length == 0 {
		length = int(n.Length)
	}
	local := l.data.Slice(0, length)
	defer local.Release()
	f, err := op(l.q, local, buffer.NewRemote(n.Addr, int(n.Length), n.Key, buffer.RemoteRead|buffer.RemoteWrite))
	if err != nil {
		return 0, err
	}
	if _, err := wait(ctx, f); err != nil {
		return 0, err
	}
	return length, l.send(notice{})
}
