//go:build linux

package handovertest

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// hang is how long a request may take before it counts as hung.
const hang = 45 * time.Second

// Run passes one Socket from each server to the next, while clients make requests without pause. Since a client
// dials only so often, each server lasts for a whole request of each. No request may fail.
func Run(t testing.TB, handovers int, start func(net.Listener) (stop func()), request func(address string) error) {
	socket := Listen(t)
	stop := start(socket.Inherit(t))
	defer func() { stop() }()
	var requesting sync.WaitGroup
	defer requesting.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var ended [8]chan struct{}
	for i := range ended {
		ended[i] = make(chan struct{}, 1)
		requesting.Go(func() {
			for ctx.Err() == nil {
				assert.NoError(t, request(socket.Address))
				select {
				case ended[i] <- struct{}{}:
				default:
				}
			}
		})
	}
	for range handovers {
		for _, requests := range ended {
			for range 3 { // the first may be old news, and the second may have begun with the last server
				select {
				case <-requests:
				case <-time.After(hang):
					require.FailNow(t, "a request hung")
				}
			}
		}
		stopOld := stop
		stop = start(socket.Inherit(t))
		stopOld()
	}
}
