//go:build linux

package buffer_test

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/device"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ExamplePool() {
	dev := must(device.Open(nil))
	defer dev.Close()
	pool := must(buffer.NewPool(dev, nil))

	b := must(pool.Alloc(context.Background(), 4096))
	b.Truncate(copy(b.Bytes(), "hello, world"))
	word := b.Slice(7, 12) // a second handle to the same memory
	b.Release()
	fmt.Printf("%s, %d in use\n", word.Bytes(), pool.Stats().Buffers)
	word.Release()
	fmt.Println(pool.Stats().Buffers, "in use")
	// Output:
	// world, 1 in use
	// 0 in use
}

func ExampleRing() {
	dev := must(device.Open(nil))
	defer dev.Close()
	ring := must(buffer.NewRing(dev, &buffer.RingConfig{Size: 64 << 10}))

	kept := must(ring.Alloc(context.Background(), 4))
	defer kept.Release()
	copy(kept.Bytes(), "kept")
	for range 1000 { // many times the ring's size goes past the buffer that is held
		b := must(ring.Alloc(context.Background(), 1500))
		clear(b.Bytes())
		b.Release()
	}
	fmt.Printf("%s, %d in use\n", kept.Bytes(), ring.Stats().Buffers)
	// Output:
	// kept, 1 in use
}

func ExampleRegister() {
	dev := must(device.Open(nil))
	defer dev.Close()
	region := must(buffer.Register(dev, make([]byte, 4096), buffer.RemoteRead|buffer.RemoteWrite))
	descriptor := must(region.Remote().MarshalBinary())

	// At the peer:
	var remote buffer.Remote
	fmt.Println(remote.UnmarshalBinary(descriptor), remote.Len(), remote.Use())
	fmt.Println(remote.Slice(4000, 5000).Err())
	// Output:
	// <nil> 4096 RemoteRead|RemoteWrite
	// range [4000:5000] is outside the remote memory of 4096 bytes
}
