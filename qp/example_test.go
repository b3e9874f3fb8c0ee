//go:build linux

package qp_test

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// connected returns both ends of a connection. Between two programs, the addresses would travel
// over a socket.
func connected(dev *device.Device) (client, server *qp.QP) {
	client, server = must(qp.New(dev, nil)), must(qp.New(dev, nil))
	check(client.Connect(server.Address()))
	check(server.Connect(client.Address()))
	return client, server
}

func Example() {
	ctx := context.Background()
	dev := must(device.Open(nil))
	defer dev.Close() // and everything that was made on it
	pool := must(buffer.NewPool(dev, nil))
	client, server := connected(dev)

	// The server offers some memory, and tells the client in a message.
	region := must(buffer.Register(dev, []byte("hello, world"), buffer.RemoteRead))
	must(server.SendInline(must(region.Remote().MarshalBinary()))).Discard()

	local := must(pool.Alloc(ctx, buffer.RemoteSize))
	defer local.Release()
	must(must(client.Recv(local)).Wait(ctx))
	var remote buffer.Remote
	check(remote.UnmarshalBinary(local.Bytes()))

	local.Truncate(5)
	c := must(must(client.Read(local, remote.Slice(7, 12))).Wait(ctx))
	fmt.Printf("read %d bytes: %s\n", c.Length, local.Bytes())
	// Output: read 5 bytes: world
}

func ExampleQP_Batch() {
	dev := must(device.Open(nil))
	defer dev.Close()
	client, _ := connected(dev)
	log := must(buffer.Register(dev, make([]byte, 4096), buffer.RemoteWrite|buffer.RemoteFlush))
	tail, record := log.Remote().Slice(0, 8), log.Remote().Slice(8, 14)

	// Publish a record only once it is all there.
	var published cq.Future
	check(client.Batch(func(b *qp.Batch) error {
		b.WriteInline([]byte("record"), record, qp.Unsignaled())
		b.Flush(record, qp.Visibility, qp.Unsignaled())
		published = b.AtomicWrite(tail, uint64(record.Len()))
		return nil
	}))
	must(published.Wait(context.Background()))
	fmt.Printf("%s\n", log.Bytes()[8:][:binary.NativeEndian.Uint64(log.Bytes())])
	// Output: record
}

func ExampleWindow() {
	ctx := context.Background()
	dev := must(device.Open(nil))
	defer dev.Close()
	client, server := connected(dev)
	slot := must(must(buffer.NewPool(dev, nil)).Alloc(ctx, 5))
	defer slot.Release()

	window := must(server.NewWindow())
	remote, bound, err := window.Bind(slot, buffer.RemoteWrite)
	check(err)
	must(bound.Wait(ctx))
	must(must(client.WriteInline([]byte("first"), remote)).Wait(ctx))

	must(must(window.Invalidate()).Wait(ctx))
	_, err = must(client.WriteInline([]byte("later"), remote)).Wait(ctx)
	fmt.Printf("%s, refused: %v\n", slot.Bytes(), err != nil)
	// Output: first, refused: true
}
