//go:build linux

package cq_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/panjf2000/ants/v2"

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

// loopback returns a queue pair that is connected to itself.
func loopback(dev *device.Device, config *qp.Config) *qp.QP {
	q := must(qp.New(dev, config))
	check(q.Connect(q.Address()))
	return q
}

func ExampleFuture_Wait() {
	dev := must(device.Open(nil))
	defer dev.Close()
	q := loopback(dev, nil)
	received := must(q.Recv())

	// A deadline ends the wait, and not the request.
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	_, err := received.Wait(ctx)
	fmt.Println(errors.Is(err, context.DeadlineExceeded))

	must(q.SendInline(nil, qp.Imm(42))).Discard()
	fmt.Println(must(received.Wait(context.Background())).Imm)
	// Output:
	// true
	// 42
}

func ExampleFuture_Then() {
	workers := must(ants.NewPool(4))
	defer func() { check(workers.ReleaseTimeout(time.Minute)) }()
	dev := must(device.Open(nil))
	defer dev.Close()
	q := loopback(dev, nil)

	handled := make(chan struct{})
	must(q.Recv()).Then(workers, func(c cq.Completion, err error) {
		fmt.Println(c.Imm, err)
		close(handled)
	})
	must(q.SendInline(nil, qp.Imm(7))).Discard()
	<-handled
	// Output: 7 <nil>
}

func ExampleSet() {
	dev := must(device.Open(nil))
	defer dev.Close()
	shared := &qp.Config{SendCQ: must(cq.New(dev, nil))}
	quiet, busy := loopback(dev, shared), loopback(dev, shared)

	var receives cq.Set[string]
	receives.Add(must(quiet.Recv()), "quiet")
	receives.Add(must(busy.Recv()), "busy")
	must(busy.SendInline(nil)).Discard()

	label, _, err := receives.Next(context.Background())
	fmt.Println(label, err)
	// Output: busy <nil>
}
