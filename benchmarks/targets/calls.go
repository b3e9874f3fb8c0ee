package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// callSize is that of a request, and of its reply.
const callSize = 64

// A caller makes one call, whose request and reply carry a number. It is safe from many goroutines.
type caller func(ctx context.Context, number uint64) error

// A framework is one way to make calls, all over one connection.
type framework struct {
	name  string
	serve bench.Role
	dial  func(ctx context.Context, address string) (call caller, hangUp func() error, err error)
}

func checkReply(reply []byte, number uint64) error {
	if len(reply) != callSize || binary.LittleEndian.Uint64(reply) != number {
		return fmt.Errorf("call %d got the reply %.16x, of %d bytes", number, reply, len(reply))
	}
	return nil
}

func calls(f framework, callers int) *probe {
	return &probe{name: f.name, take: func(ctx context.Context, r *rig) (sample, error) {
		return withServer(ctx, f.name, func(address string) (s sample, err error) {
			call, closeClient, err := f.dial(ctx, address)
			if err != nil {
				return nil, err
			}
			if _, err = callFor(ctx, call, callers, r.duration(hostTime)/5); err == nil {
				s, err = callFor(ctx, call, callers, r.duration(hostTime))
			}
			return s, errors.Join(err, closeClient())
		})
	}}
}

func callFor(limited context.Context, call caller, callers int, duration time.Duration) (sample, error) {
	// The calls get no deadline, which every framework would send along and set a timer for.
	ctx, fail := context.WithCancelCause(context.WithoutCancel(limited))
	defer fail(nil)
	defer context.AfterFunc(limited, func() { fail(limited.Err()) })()
	var stop atomic.Bool
	var total atomic.Uint64
	var running sync.WaitGroup
	defer time.AfterFunc(duration, func() { stop.Store(true) }).Stop()
	began := time.Now()
	for id := range uint64(callers) {
		running.Go(func() {
			var done uint64
			for ; done == 0 || !stop.Load(); done++ {
				if err := call(ctx, id<<48|done); err != nil {
					fail(err)
					return
				}
			}
			total.Add(done)
		})
	}
	running.Wait()
	return rateSample(float64(total.Load())/time.Since(began).Seconds(), callSize), context.Cause(ctx)
}
