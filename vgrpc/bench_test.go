//go:build linux

package vgrpc_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"

	"github.com/verbena-rdma/verbena/channel"
)

func BenchmarkUnary(b *testing.B) {
	token, message := strings.Repeat("t", 600), &request{Payload: payload(64)}
	for _, callers := range []int{1, 64} {
		b.Run(fmt.Sprintf("callers=%d", callers), func(b *testing.B) {
			client := testpb.NewTestServiceClient(connect(b, channel.Config{Transport: channel.SHM}, new(service).register))
			var started atomic.Int64
			var running sync.WaitGroup
			b.ReportAllocs()
			b.ResetTimer()
			for range callers {
				running.Go(func() {
					for started.Add(1) <= int64(b.N) && !b.Failed() {
						ctx, cancel := context.WithTimeout(b.Context(), time.Minute)
						if _, err := client.UnaryCall(metadata.AppendToOutgoingContext(ctx, "authorization", token), message); err != nil {
							b.Error(err)
						}
						cancel()
					}
				})
			}
			running.Wait()
		})
	}
}
