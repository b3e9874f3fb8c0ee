//go:build linux

package vgrpc_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

func callUntilFailure(ctx context.Context, conn grpc.ClientConnInterface, size int) (err error) {
	for err == nil {
		_, err = testpb.NewTestServiceClient(conn).UnaryCall(ctx, &request{Payload: payload(size)})
	}
	return err
}

// streamUntilFailure sends without receiving, so the stream fills up.
func streamUntilFailure(ctx context.Context, conn grpc.ClientConnInterface) error {
	stream, err := testpb.NewTestServiceClient(conn).FullDuplexCall(ctx)
	if err != nil {
		return err
	}
	for err == nil {
		err = stream.Send(&chunk{Payload: payload(1 << 20)})
	}
	for err = nil; err == nil; {
		_, err = stream.Recv()
	}
	return err
}

// Every other timeout is an hour, so a call that ignores its deadline hangs.
func TestEveryCallMeetsItsDeadlineWhateverTheLinkDoes(t *testing.T) {
	for ailment, strike := range map[string]func(*verbenatest.Faults){
		"frozen":  (*verbenatest.Faults).StallLink,
		"cut off": (*verbenatest.Faults).CutLink,
		"slow":    func(f *verbenatest.Faults) { f.DelayCompletions(20 * time.Millisecond) },
	} {
		for _, transport := range []channel.Transport{channel.SHM, channel.TCP, channel.RDMA} {
			t.Run(ailment+"/"+string(transport), func(t *testing.T) {
				verbenatest.CheckLeaks(t)
				var faults verbenatest.Faults
				config := faults.Apply(&channel.Config{Transport: transport, PeerTimeout: time.Hour, HandshakeTimeout: time.Hour, Linger: time.Hour})
				home, callers := verbenatest.Open(t, config), verbenatest.Open(t, config)
				_, address := serve(t, home, anyPort, nil, new(service).register)
				client, fresh := dial(t, callers, address, nil), dial(t, callers, address, nil)
				pinned, err := client.Pin(testContext(t))
				require.NoError(t, err)
				strike(&faults)
				ended, end := context.WithCancel(t.Context())
				end()
				defer faults.Heal()
				defer func() { _ = callers.Shutdown(ended) }() // it reports the connections that it cuts off

				ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
				defer cancel()
				results := map[string]chan error{}
				for name, call := range map[string]func() error{
					"Invoke":           func() error { return callUntilFailure(ctx, client, 8) },
					"large Invoke":     func() error { return callUntilFailure(ctx, client, 2<<20) },
					"first Invoke":     func() error { return callUntilFailure(ctx, fresh, 8) },
					"NewStream":        func() error { return streamUntilFailure(ctx, client) },
					"pinned Invoke":    func() error { return callUntilFailure(ctx, pinned, 8) },
					"pinned NewStream": func() error { return streamUntilFailure(ctx, pinned) },
					"Pin":              func() error { return pinAndCall(ctx, fresh) },
				} {
					result := make(chan error, 1)
					results[name] = result
					go func() { result <- call() }()
				}
				for name, result := range results {
					err := await(t, result)
					assert.Equal(t, codes.DeadlineExceeded, status.Code(err), "%s: %v", name, err)
				}
			})
		}
	}
}

func pinAndCall(ctx context.Context, client *vgrpc.Client) error {
	pinned, err := client.Pin(ctx)
	if err != nil {
		return err
	}
	return callUntilFailure(ctx, pinned, 8)
}
