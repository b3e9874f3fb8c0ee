//go:build linux

package rpc_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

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
