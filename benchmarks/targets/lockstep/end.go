//go:build linux && amd64

package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

const (
	// receiptSize is that of the answer to a burst.
	receiptSize = 8
	// largestFrame is the longest message whose first bytes the modelled NIC carries.
	largestFrame = 64 << 10
	// leastWindow is the library's own at the start of a connection.
	leastWindow = 256 << 10
)

// An end is the client or the server.
type end struct {
	plan.Plan
	client bool
	conns  []*channel.Conn // in the same order at both ends
	number uint64          // of the next message
	marked uint64          // what number is once the message with the marker has passed
	// original is where the client wrote the marker.
	original uintptr
}

func (e *end) connect(ctx context.Context) error {
	// A sender must never wait for credit, since the receiver is frozen meanwhile.
	window := max(4*plan.Burst*e.Size, leastWindow)
	ep, err := channel.Open(&channel.Config{Transport: channel.Transport(e.Transport), Window: window})
	if err != nil {
		return err
	}
	meet := listen
	if e.client {
		meet = dial
	}
	next, err := meet(ep)
	for err == nil && len(e.conns) < e.Conns {
		var conn *channel.Conn
		conn, err = next(ctx)
		e.conns = append(e.conns, conn)
	}
	return err
}

type connSource func(context.Context) (*channel.Conn, error)

// listen tells the client its port. The client waits for a greeting on each connection before it
// dials the next, so that they are accepted in order.
func listen(ep *channel.Endpoint) (connSource, error) {
	listener, err := ep.Listen("127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	_, port, err := net.SplitHostPort(listener.Addr().String())
	if err == nil {
		_, err = syscall.Write(toPeer, []byte(port))
	}
	return func(ctx context.Context) (*channel.Conn, error) {
		conn, err := listener.Accept(ctx)
		if err != nil {
			return nil, err
		}
		return conn, conn.SendBytes(ctx, nil)
	}, err
}

func dial(ep *channel.Endpoint) (connSource, error) {
	port := make([]byte, len("65535"))
	n, err := syscall.Read(fromPeer, port)
	return func(ctx context.Context) (*channel.Conn, error) {
		conn, err := ep.Dial(ctx, "127.0.0.1:"+string(port[:n]))
		if err != nil {
			return nil, err
		}
		return conn, discard(ctx, conn)
	}, err
}

func discard(ctx context.Context, conn *channel.Conn) error {
	m, err := conn.Recv(ctx)
	if err == nil {
		m.Release()
	}
	return err
}

func (e *end) nextConn() *channel.Conn { return e.conns[e.number%uint64(len(e.conns))] }

func (e *end) send(ctx context.Context) error {
	conn := e.nextConn()
	b, err := conn.Alloc(ctx, e.Size)
	if err != nil {
		return err
	}
	message := b.Bytes()
	binary.LittleEndian.PutUint64(message, e.number)
	if e.number++; e.number == e.marked {
		plan.WriteMarker(message[plan.MarkerOffset:])
		e.original = uintptr(unsafe.Pointer(&message[plan.MarkerOffset]))
	}
	return conn.Send(ctx, b)
}

// receive returns message number, which the caller releases or sends.
func (e *end) receive(ctx context.Context, conn *channel.Conn, number uint64) (buffer.Buffer, error) {
	m, err := conn.Recv(ctx)
	if err != nil {
		return m, err
	}
	message := m.Bytes()
	if len(message) != e.Size || e.Size <= largestFrame && binary.LittleEndian.Uint64(message) != number {
		return m, fmt.Errorf("message %d has %d bytes, and starts with %.8x", number, len(message), message)
	}
	return m, nil
}
