package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/device"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// localAddress is a free port on an IPv4 address of the first RoCE device.
func localAddress() string {
	dev := must(device.Open(&device.Config{NoFallback: true}))
	defer dev.Close()
	for _, entry := range must(dev.GIDs(1)) {
		if ip := entry.GID.Addr(); ip.Is4() {
			return netip.AddrPortFrom(ip, 0).String()
		}
	}
	panic("the device has no IPv4 address")
}

// The server describes some memory in its private data, and the client reads that memory.
func Example() {
	ctx := context.Background()
	m := must(cm.Open(nil))
	defer m.Close() // closes everything below
	listener := must(m.Listen(ctx, localAddress()))

	accepted := make(chan error)
	go func() {
		c := must(listener.Next(ctx))
		region := must(buffer.Register(c.Device(), []byte("hello"), buffer.RemoteRead))
		must(c.NewQP(nil))
		accepted <- c.Accept(ctx, must(region.Remote().MarshalBinary()))
	}()

	c := must(m.Resolve(ctx, listener.Addr().String()))
	q := must(c.NewQP(nil))
	check(c.Connect(ctx, nil))
	check(<-accepted)

	var remote buffer.Remote
	check(remote.UnmarshalBinary(c.PrivateData()))
	local := must(must(buffer.NewPool(c.Device(), nil)).Alloc(ctx, remote.Len()))
	defer local.Release()
	must(must(q.Read(local, remote)).Wait(ctx))
	fmt.Printf("%s\n", local.Bytes()) // hello
	check(c.Disconnect(ctx))
}

// The server turns down a client that speaks another version, and says why.
func ExampleConn_Reject() {
	ctx := context.Background()
	m := must(cm.Open(nil))
	defer m.Close()
	listener := must(m.Listen(ctx, localAddress()))

	rejected := make(chan error)
	go func() {
		c := must(listener.Next(ctx))
		rejected <- c.Reject(fmt.Appendf(nil, "version %d is too old", c.PrivateData()[0]))
	}()

	c := must(m.Resolve(ctx, listener.Addr().String()))
	must(c.NewQP(nil))
	if refusal, ok := errors.AsType[*cm.RejectError](c.Connect(ctx, []byte{1})); ok {
		fmt.Printf("%s\n", bytes.TrimRight(refusal.PrivateData, "\x00")) // version 1 is too old
	}
	check(<-rejected)
}
