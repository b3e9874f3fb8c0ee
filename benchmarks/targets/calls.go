package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// callSize is that of a request, and of its reply.
const callSize = 64

// A caller makes one call, whose request and reply carry a number. It is safe from many goroutines.
type caller func(ctx context.Context, number uint64) error

// A framework is one way to make calls.
type framework struct {
	name  string
	serve bench.Role
	dial  func(ctx context.Context, address string) (call caller, hangUp func() error, err error)

	replySize int // if it is not callSize
	maxCalls  int // if not 0, a caller stops after that many, even with time left
}

func checkReply(reply []byte, number uint64) error {
	if len(reply) != callSize || binary.LittleEndian.Uint64(reply) != number {
		return fmt.Errorf("call %d got the reply %.16x, of %d bytes", number, reply, len(reply))
	}
	return nil
}

func calls(f framework, callers int) *probe {
	return &probe{name: f.name, take: func(ctx context.Context, r *rig) (sample, error) {
		return withServer(ctx, f.name, func(address string) (sample, error) {
			call, closeClient, err := f.dial(ctx, address)
			if err != nil {
				return nil, err
			}
			stopProfile, err := startProfile("client.prof")
			if err != nil {
				return nil, errors.Join(err, closeClient())
			}
			var perSecond float64
			duration, most := r.duration(hostTime), cmp.Or(r.crowd(f.maxCalls), math.MaxInt)
			if _, err = callFor(ctx, call, callers, duration/5, most/5); err == nil {
				perSecond, err = callFor(ctx, call, callers, duration, most)
			}
			return rateSample(perSecond, cmp.Or(f.replySize, callSize)), errors.Join(err, stopProfile(), closeClient())
		})
	}}
}

// callFor has each caller call at least once, and until the time is up or it has made most calls.
func callFor(limited context.Context, call caller, callers int, duration time.Duration, most int) (perSecond float64, err error) {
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
			for ; done == 0 || done < uint64(most) && !stop.Load(); done++ {
				if err := call(ctx, id<<48|done); err != nil {
					fail(err)
					return
				}
			}
			total.Add(done)
		})
	}
	running.Wait()
	return float64(total.Load()) / time.Since(began).Seconds(), context.Cause(ctx)
}
