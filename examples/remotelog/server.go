package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
)

const (
	helloTimeout = 30 * time.Second
	maxHello     = 1024
)

func serve(ctx context.Context, o *options, path string, listener net.Listener) (err error) {
	data, unmap, err := mapFile(path, o.size)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, unmap()) }()
	dev, err := openDevice(o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()

	use := buffer.RemoteRead | buffer.RemoteWrite | buffer.RemoteFlush
	if o.pmem {
		use |= buffer.Persistent
	}
	region, err := buffer.Register(dev, data, use)
	if err != nil {
		return err
	}
	descriptor, err := region.Remote().MarshalBinary()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	for ctx.Err() == nil {
		conn, err := listener.Accept()
		if err != nil && ctx.Err() == nil {
			return err
		} else if err != nil {
			break
		}
		if err := admit(ctx, dev, conn, descriptor); err != nil {
			fmt.Fprintf(os.Stderr, "remotelog: writer %v: %v\n", conn.RemoteAddr(), err)
		}
	}
	return nil
}

// admit lets one writer in until its socket closes. Closing the queue pair then shuts out whatever
// it still had on the way, before the next writer reads the tail.
func admit(ctx context.Context, dev *device.Device, conn net.Conn, descriptor []byte) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	q, err := qp.New(dev, nil)
	if err != nil {
		return err
	}
	defer q.Close()

	var writer hello
	silence := time.AfterFunc(helloTimeout, func() { conn.Close() })
	err = json.NewDecoder(io.LimitReader(conn, maxHello)).Decode(&writer)
	silence.Stop()
	if err != nil {
		return err
	}
	if err := q.Connect(writer.Address); err != nil {
		return err
	}
	if err := json.NewEncoder(conn).Encode(hello{q.Address(), descriptor}); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, conn) // however it ends, the writer is gone
	return nil
}
