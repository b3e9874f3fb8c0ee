package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/qp"
)

// A notice is the only message, in big-endian order. The client's describes memory to read or
// write, and the server's, all zeros, says that it has done so.
type notice struct {
	Addr   uint64
	Key    uint32
	Length uint32
}

const noticeSize = 16

// A link is a connection, with one registered region and a receive always posted.
type link struct {
	*cm.Conn
	q           *qp.QP
	region      *buffer.Region
	inbox, data buffer.Buffer
	arrival     cq.Future
}

// newLink takes over c, which is not yet connected.
func newLink(c *cm.Conn, size int, use buffer.Use) (_ *link, err error) {
	l := &link{Conn: c}
	defer func() {
		if err != nil {
			l.close()
		}
	}()
	if l.q, err = c.NewQP(&qp.Config{SendDepth: 16, RecvDepth: 1}); err != nil {
		return nil, err
	}
	if l.region, err = buffer.Register(c.Device(), make([]byte, size+noticeSize), use); err != nil {
		return nil, err
	}
	if l.data, err = l.region.Buffer(0, size); err != nil {
		return nil, err
	}
	if l.inbox, err = l.region.Buffer(size, noticeSize); err != nil {
		return nil, err
	}
	l.arrival, err = l.q.Recv(l.inbox)
	return l, err
}

func (l *link) close() {
	_ = l.Close() // first, so that the device lets go of the memory
	if !l.arrival.IsZero() {
		l.arrival.Discard()
	}
	for _, b := range []buffer.Buffer{l.inbox, l.data} {
		if !b.IsZero() {
			b.Release()
		}
	}
	if l.region != nil {
		_ = l.region.Close()
	}
}

// send does not wait: the peer's answer shows that the notice arrived.
func (l *link) send(n notice) error {
	data, _ := binary.Append(nil, binary.BigEndian, n)
	f, err := l.q.SendInline(data)
	if err == nil {
		f.Discard()
	}
	return err
}

func (l *link) receive(ctx context.Context) (n notice, err error) {
	f := l.arrival
	l.arrival = cq.Future{}
	c, err := wait(ctx, f)
	if err != nil {
		return n, err
	}
	if _, err := binary.Decode(l.inbox.Bytes()[:c.Length], binary.BigEndian, &n); err != nil {
		return n, fmt.Errorf("the peer sent %d bytes in place of %d", c.Length, noticeSize)
	}
	l.arrival, err = l.q.Recv(l.inbox)
	return n, err
}

// wait consumes f even if ctx ends first.
func wait(ctx context.Context, f cq.Future) (cq.Completion, error) {
	c, err := f.Wait(ctx)
	if err != nil && err == ctx.Err() { //nolint:errorlint // Wait returns the context's error bare
		f.Discard()
	}
	return c, err
}
