//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// A victim is a service whose link has gone bad, with a client that is connected and has a call held.
type victim struct {
	*service
	client *rpc.Client
	fresh  *rpc.Client // it has yet to connect
}

func (v victim) callUntilFailure(ctx context.Context, size int) (err error) {
	for err == nil {
		_, err = call(ctx, v.client, "echo", "", size)
	}
	return err
}

func sendUntilFailure(ctx context.Context, v victim) error {
	stream, err := v.client.Open(ctx, "hold", nil)
	if err != nil {
		return err
	}
	defer stream.Close()
	for err == nil {
		var m rpc.Message
		if m.Body, err = v.client.Alloc(context.Background(), 1<<20); err == nil {
			err = stream.Send(m)
		}
	}
	return err
}

func withStream(use func(*rpc.ClientStream) error) func(context.Context, victim) error {
	return func(ctx context.Context, v victim) error {
		stream, err := v.client.Open(ctx, "hold", nil)
		if err != nil {
			return err
		}
		defer stream.Close()
		return use(stream)
	}
}

var boundedCalls = map[string]struct {
	call func(context.Context, victim) error
	// succeeds says that it may return nil, and lingers that Config.Linger is its bound.
	succeeds, lingers bool
}{
	"Call":        {call: func(ctx context.Context, v victim) error { return v.callUntilFailure(ctx, 8) }},
	"large Call":  {call: func(ctx context.Context, v victim) error { return v.callUntilFailure(ctx, 4<<20) }},
	"first Call":  {call: func(ctx context.Context, v victim) error { _, err := call(ctx, v.fresh, "hold", "", 8); return err }},
	"Conn":        {call: func(ctx context.Context, v victim) error { _, err := v.fresh.Conn(ctx); return err }, succeeds: true},
	"Session":     {call: func(ctx context.Context, v victim) error { _, err := v.fresh.Session(ctx); return err }, succeeds: true},
	"Stream.Send": {call: sendUntilFailure},
	"Stream.Recv": {call: withStream(func(s *rpc.ClientStream) error { _, err := s.Recv(); return err })},
	"Stream.Wait": {call: withStream(func(s *rpc.ClientStream) error { _, err := s.Wait(); return err })},
	"Shutdown":    {call: func(ctx context.Context, v victim) error { return v.Shutdown(ctx) }},
	"Client.Close while it connects": {succeeds: true, call: func(ctx context.Context, v victim) error {
		_, _ = v.fresh.Conn(ctx)
		return v.fresh.Close()
	}, lingers: true},
	"Client.Close": {call: func(_ context.Context, v victim) error { return v.client.Close() }, succeeds: true, lingers: true},
	"Server.Close": {call: func(_ context.Context, v victim) error { return v.Close() }, succeeds: true, lingers: true},
}

// Every other timeout is an hour, so a call that ignores its own bound hangs.
func TestEveryBoundedCallReturnsWhateverTheLinkDoes(t *testing.T) {
	for ailment, strike := range map[string]func(*verbenatest.Faults){
		"frozen":  (*verbenatest.Faults).StallLink,
		"cut off": (*verbenatest.Faults).CutLink,
		"slow":    func(f *verbenatest.Faults) { f.DelayCompletions(20 * time.Millisecond) },
	} {
		for _, transport := range []channel.Transport{channel.SHM, channel.TCP, channel.RDMA} {
			t.Run(ailment+"/"+string(transport), func(t *testing.T) {
				verbenatest.CheckLeaks(t)
				var faults verbenatest.Faults
				victims, holding := map[string]victim{}, map[string]<-chan error{}
				for name, c := range boundedCalls {
					config := faults.Apply(&channel.Config{Transport: transport, PeerTimeout: time.Hour, HandshakeTimeout: time.Hour, Linger: time.Hour})
					if c.lingers {
						config.Linger = 50 * time.Millisecond
					}
					s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0", nil)
					v := victim{s, s.client(), s.client()}
					victims[name], holding[name] = v, goCall(t.Context(), v.client, "hold", "", 8)
					await(t, s.held)
				}
				strike(&faults)
				results := map[string]chan error{}
				for name, c := range boundedCalls {
					result := make(chan error, 1)
					results[name] = result
					go func() { result <- c.call(briefly(t), victims[name]) }()
				}
				for name, c := range boundedCalls {
					t.Log(name) // in case it hangs
					err := await(t, results[name])
					assert.True(t, errors.Is(err, context.DeadlineExceeded) || c.succeeds && err == nil, "%s: %v", name, err)
				}
				ended, cancel := context.WithCancel(t.Context())
				cancel()
				for name, v := range victims {
					_, _ = v.callers.Shutdown(ended), v.home.Shutdown(ended) // they report the connections that they cut off
					require.Error(t, await(t, holding[name]))
				}
			})
		}
	}
}
