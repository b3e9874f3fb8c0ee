//go:build linux

package rpc_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

func BenchmarkCall(b *testing.B) {
	for _, transport := range []channel.Transport{channel.SHM, channel.TCP} {
		for _, callers := range []int{1, 64} {
			b.Run(fmt.Sprintf("%s/callers=%d", transport, callers), func(b *testing.B) {
				client := start(b, medium{transport: transport}, nil).client()
				_, err := client.Conn(b.Context())
				require.NoError(b, err)
				var started atomic.Int64
				var running sync.WaitGroup
				b.ReportAllocs()
				b.ResetTimer()
				for range callers {
					running.Go(func() {
						for started.Add(1) <= int64(b.N) {
							if err := echo64(b.Context(), client); err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				running.Wait()
			})
		}
	}
}

func echo64(ctx context.Context, client *rpc.Client) error {
	body, err := client.Alloc(ctx, 64)
	if err != nil {
		return err
	}
	reply, err := client.Call(ctx, "echo", rpc.Message{Body: body})
	if err == nil {
		reply.Body.Release()
	}
	return err
}

// BenchmarkOverload reports how many echoes of 8 MiB succeed, each with 200 ms to do so.
func BenchmarkOverload(b *testing.B) {
	for _, transport := range []channel.Transport{channel.SHM, channel.TCP} {
		for _, callers := range []int{4, 200} {
			b.Run(fmt.Sprintf("%s/callers=%d", transport, callers), func(b *testing.B) {
				client := start(b, medium{transport: transport}, nil).client()
				const length = 3 * time.Second
				var succeeded atomic.Int64
				for b.Loop() {
					var running sync.WaitGroup
					end := time.Now().Add(length)
					for range callers {
						running.Go(func() {
							for time.Now().Before(end) {
								ctx, cancel := context.WithTimeout(b.Context(), 200*time.Millisecond)
								if _, err := call(ctx, client, "echo", "", 8<<20); err == nil {
									succeeded.Add(1)
								}
								cancel()
							}
						})
					}
					running.Wait()
				}
				b.ReportMetric(float64(succeeded.Load())/b.Elapsed().Seconds(), "succeeded/s")
			})
		}
	}
}

// BenchmarkCallBesideBulk times a small call on a connection that also carries echoes of a size.
func BenchmarkCallBesideBulk(b *testing.B) {
	for _, transport := range []channel.Transport{channel.SHM, channel.TCP} {
		for _, size := range []int{0, 8 << 20, 64 << 20} {
			b.Run(fmt.Sprintf("%s/bulk=%dMiB", transport, size>>20), func(b *testing.B) {
				client := start(b, medium{transport: transport}, nil).client()
				ctx, cancel := context.WithCancel(b.Context())
				var running sync.WaitGroup
				defer running.Wait()
				defer cancel()
				running.Go(func() {
					for err := error(nil); size > 0 && err == nil; {
						_, err = call(ctx, client, "echo", "", size)
					}
				})
				for b.Loop() {
					require.NoError(b, echo64(b.Context(), client))
				}
			})
		}
	}
}
