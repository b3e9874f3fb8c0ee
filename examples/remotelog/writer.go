package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/qp"
)

type writer struct {
	q             *qp.QP
	pool          *buffer.Pool
	head, records buffer.Remote // the tail, and what follows it
	placement     qp.Placement
	tail          int
}

func appendLines(ctx context.Context, o *options, in io.Reader, out io.Writer) (err error) {
	dev, err := openDevice(o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	var w writer
	if w.pool, err = buffer.NewPool(dev, nil); err != nil {
		return err
	}
	if w.q, err = qp.New(dev, &qp.Config{Classic: o.emulate}); err != nil {
		return err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", o.address)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := w.connect(ctx, conn); err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "remotelog: native operations: %+v\n", w.q.Native(w.records))

	lines := bufio.NewScanner(in)
	lines.Buffer(nil, maxPayload)
	for lines.Scan() {
		if err := w.append(ctx, lines.Bytes()); err != nil {
			return err
		}
		fmt.Fprintln(out, w.tail)
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("a line must be shorter than %d bytes", maxPayload)
	}
	return lines.Err()
}

func (w *writer) connect(ctx context.Context, conn net.Conn) error {
	var server hello
	var log buffer.Remote
	if err := json.NewEncoder(conn).Encode(hello{Address: w.q.Address()}); err != nil {
		return err
	}
	if err := json.NewDecoder(io.LimitReader(conn, maxHello)).Decode(&server); err != nil {
		return fmt.Errorf("read the server's address: %w", err)
	}
	if err := errors.Join(log.UnmarshalBinary(server.Log), w.q.Connect(server.Address)); err != nil {
		return err
	}
	w.head, w.records = log.Slice(0, tailSize), log.Slice(tailSize, log.Len())
	if log.Use()&buffer.Persistent != 0 {
		w.placement = qp.Persistence
	}

	tail, err := w.pool.Alloc(ctx, tailSize)
	if err != nil {
		return err
	}
	defer tail.Release()
	read, err := w.q.Read(tail, w.head)
	if err == nil {
		_, err = read.Wait(ctx)
		w.tail = int(binary.NativeEndian.Uint64(tail.Bytes()))
	}
	return err
}

// append returns once the record and the tail have both been flushed.
func (w *writer) append(ctx context.Context, payload []byte) error {
	record, err := w.pool.Alloc(ctx, lengthSize+len(payload))
	if err != nil {
		return err
	}
	defer record.Release()
	binary.NativeEndian.PutUint32(record.Bytes(), uint32(len(payload)))
	copy(record.Bytes()[lengthSize:], payload)

	end := w.tail + record.Len()
	place := w.records.Slice(w.tail, end)
	if err := place.Err(); err != nil {
		return fmt.Errorf("the log is full: %w", err)
	}
	var flushed cq.Future
	err = w.q.Batch(func(b *qp.Batch) error {
		b.Write(record, place, qp.Unsignaled())
		b.Flush(place, w.placement, qp.Unsignaled())
		b.AtomicWrite(w.head, uint64(end), qp.Unsignaled())
		flushed = b.Flush(w.head, w.placement)
		return nil
	})
	if err == nil {
		_, err = flushed.Wait(ctx)
		w.tail = end
	}
	return err
}
